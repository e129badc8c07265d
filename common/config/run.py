"""Settings of the run as a whole, and of its sampling."""

from pathlib import Path
from typing import ClassVar

from pydantic import Field

from ..keys import DEFAULT_RUN
from .fields import HIGHEST_TEMPERATURE, LOWEST_TEMPERATURE, Location, Section

_TRUNCATES = (
    "the sampler would draw from another distribution than the one that the learner trains, "
    "which biases every importance weight; lower the temperature instead"
)


class RunConfig(Section):
    name: str = Field(DEFAULT_RUN, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")
    """The name under which workers find the run in Redis."""
    dir: Location
    """The run folder. Default: `runs/<name>` in the working folder."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the data order, new weights and the generators."""
    samples_per_step: int = Field(2, ge=0)
    """Groups of each step that are kept in `samples.jsonl`."""
    branch_from: Location | None = None
    """A checkpoint of another run, whose weights and optimiser this run starts from."""
    max_restarts: int = Field(5, ge=0)
    """Times that `rollstream run` restarts a crashed role within ten minutes, or with no step between."""
    worker_timeout_s: float = Field(30, ge=1)
    """Silence after which a worker counts as dead and its work goes to another."""
    lease_s: float = Field(15, ge=1)
    """Silence after which the learner counts as dead and another may take over."""
    max_failures: int = Field(16, ge=1)
    """The run stops when this many tasks in a row fail, or one reward fails in this many groups in a row."""
    max_stalled_steps: int | None = Field(20, ge=1)
    """The run stops when this many steps in a row have no gradient, or none that is finite. `null`: never."""

    @property
    def label(self) -> str:
        """What people call the run."""
        return Path(self.dir).name if self.name == DEFAULT_RUN else self.name


class SamplingConfig(Section):
    refused: ClassVar[dict[str, str]] = dict.fromkeys(
        ("top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"), _TRUNCATES
    )

    group_size: int = Field(8, ge=1, le=1024)
    """Completions per task."""
    max_new_tokens: int = Field(256, ge=1, le=262_144)
    """The longest completion, in tokens."""
    temperature: float = Field(1.0, ge=LOWEST_TEMPERATURE, le=HIGHEST_TEMPERATURE)
    """Divides the logits, in the sampler and in the learner alike."""
