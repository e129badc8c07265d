"""The scorers that come with reasoning-gym's tasks."""

import functools
import json
from typing import Any, ClassVar, Self

from pydantic import Field

from common.config import Config
from common.errors import InputError, needs_extra

from ..scoring.sample import Sample
from .base import BuiltIn, final_answer


class ReasoningGym(BuiltIn):
    runs_in: ClassVar = "child"

    partial_credit: bool = True
    """Keep the scores between 0 and 1 that many tasks give. Otherwise they are 0."""
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings by task, on which some scorers depend. Default: those of the task's source in `data`."""

    def in_run(self, config: Config, label: str) -> Self:
        if "options" in self.model_fields_set:
            return self
        sources = [*config.data.eval.values(), *config.data.train]
        options = {source.reasoning_gym: source.options for source in sources if source.reasoning_gym}
        return self.model_copy(update={"options": options})

    def load(self) -> None:
        try:
            import reasoning_gym  # noqa: F401
        except ModuleNotFoundError:
            raise InputError(f"it {needs_extra('reasoning-gym')}") from None

    def score(self, sample: Sample) -> float | None:
        if not (task := sample.columns.get("reasoning_gym_task")):
            return None  # a row from another source in the mix
        scorer = _scorer(task, json.dumps(self.options.get(task, {})))
        entry = json.loads(sample.columns["reasoning_gym_entry"])
        if entry["answer"] is not None and scorer(entry["answer"], entry) < 1:
            entry = _with_tuples(entry)  # JSON made lists of them, and the ARC tasks' scorers can tell
        value = float(scorer(final_answer(sample), entry))
        return value if self.partial_credit else float(value >= 1)


@functools.cache
def _scorer(task: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(task, size=1, seed=0, **json.loads(options)).score_answer


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
