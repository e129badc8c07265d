"""Which settings differ on a resume, and which of them may not."""

import re
from typing import Any

from common.config import Config
from common.config.saved import leaves
from common.errors import InputError

# These decide the weights' shape, which prompt comes when, or who teaches the tasks in flight.
# A file may move: its content is checked.
_FIXED = re.compile(
    r"model\.(?!chat_template)|run\.(seed|branch_from)|images\.(processor|train_tower)|algorithm\.name"
    r"|algorithm\.\w+\.world_model\.(encoder|width|layers|heads)"
    r"|teacher\.(name|revision|options|hint_column)"
    r"|data\.(?!eval|epochs|curriculum|submitted|max_submitted|max_prompt_tokens|train\.\d+\.path)"
)


def changes(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before, after = (dict(leaves(each.model_dump(exclude={"run": {"dir"}}))) for each in (old, new))
    return {
        key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)
    }


def refuse_fixed_changes(old: Config, new: Config) -> None:
    fixed = [
        f"{key} (was {a!r}, now {b!r})" for key, (a, b) in changes(old, new).items() if _FIXED.match(key)
    ]
    is_decided = new.images.wanted or new.images.enabled is False  # or else it follows the run
    if is_decided and old.images.wanted != new.images.wanted:
        fixed.append(f"images.enabled (was {old.images.wanted}, now {new.images.wanted})")
    if fixed:
        raise InputError(
            f"{new.run.dir} holds a run that cannot be resumed with another {', '.join(fixed)}. "
            "Restore the setting, or choose another run.dir."
        )


def keeping_the_loss(old: Config, new: Config) -> Config:
    """A run that has trained with PPO, which was once the default, keeps it until another loss is named."""
    then, now = old.algorithm, new.algorithm
    if (then.loss, now.loss) != ("ppo", "auto") or now.complement_cap != then.complement_cap:
        return new
    return new.model_copy(update={"algorithm": now.model_copy(update={"loss": "ppo"})})
