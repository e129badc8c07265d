"""Settings of the curriculum."""

from typing import TYPE_CHECKING

from pydantic import Field

from .fields import Section, refuse_changes, suggestion

if TYPE_CHECKING:
    from .root import Config


class CurriculumConfig(Section):
    retry_easy: float = Field(0.05, ge=0.01, le=1)
    """The share of the always solved prompts that each pass over the data tries again."""
    retry_hard: float = Field(0.1, ge=0.01, le=1)
    """The same for the never solved prompts."""
    signal_target: float = Field(0.75, gt=0, lt=1)
    """While fewer of the data's groups than this share have signal, repeats make up the difference."""
    max_repeats: int = Field(8, ge=0)
    """How often a prompt with signal may be repeated each time that a pass draws it."""
    reward: str | None = Field(None, min_length=1)
    """Look for differences in this reward alone. Default: in what the algorithm trains on."""
    min_spread: float = Field(0.0, ge=0)
    """A group has signal only if its highest and lowest reward are further apart than this."""


def check_curriculum(config: "Config") -> None:
    if (curriculum := config.data.curriculum) is None:
        return
    needs, labels = config.algorithm.needs, [reward.label for reward in config.rewards]
    if not config.data.train:
        raise ValueError("data.curriculum chooses among the rows of data.train, and there are none")
    if not needs.rewards or needs.search:
        raise ValueError(
            "data.curriculum retires prompts whose rewards do not differ, but with these settings "
            f"{config.algorithm.name} learns from those as well"
        )
    if all(source.supervised for source in config.data.train):
        raise ValueError("data.curriculum chooses among sampled rows, and all of data.train is supervised")
    if any(source.supervised and source.weight is None for source in config.data.train):
        raise ValueError(
            "with data.curriculum, supervised examples would take the place of every retired prompt: "
            "give each source in data.train a weight"
        )
    if config.sampling.group_size == 1:
        raise ValueError("data.curriculum compares the completions of a group: raise sampling.group_size")
    if curriculum.reward and curriculum.reward.partition("/")[0] not in labels:
        hint = suggestion(curriculum.reward, labels)
        raise ValueError(f"data.curriculum.reward names '{curriculum.reward}', which is no reward; {hint}")
    if not curriculum.max_repeats:
        refuse_changes(curriculum, ["signal_target"], "max_repeats is 0", "data.curriculum")
        if config.epochs == 1 and all(source.weight is None for source in config.data.train):
            raise ValueError(
                "data.curriculum would have no effect, as one epoch without repeats draws each row once: "
                "raise data.curriculum.max_repeats or data.epochs"
            )
