"""Settings of the teachers, whose log-probs the student is trained towards."""

import hashlib
import re
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .fields import LocationOrName, Options, Section, refuse_changes
from .generator import GeneratorConfig
from .model import ModelConfig

HINT_TEMPLATE = "{prompt}\n\nThis is an example of a good reply:\n{hint}\n\nNow write a reply of your own."


class Teacher(Section):
    name: LocationOrName | None = Field(None, min_length=1)
    """A hub id or a folder, with the student's vocabulary. Default: the student itself, given a hint."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    options: Options = Field(default_factory=dict)
    """`trust_remote_code`, `subfolder` or `attn_implementation`, as in `model.options`."""
    hint_column: str | None = Field(None, min_length=1)
    """A column that the teacher sees and the student does not, such as a worked solution."""
    hint_template: str | None = None
    """What the teacher reads in place of the last user message, with `{prompt}` and `{hint}` filled in.
    Default: the prompt, then the hint as an example of a good reply."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.name:
            refuse_changes(self, ["revision", "options"], "it has no name", "teacher")
        if not self.hint_column:
            refuse_changes(self, ["hint_template"], "it has no hint_column", "teacher")
        if self.hint_template is not None and not all(
            p in self.hint_template for p in ("{prompt}", "{hint}")
        ):
            raise ValueError("hint_template needs both {prompt} and {hint}")
        known = (
            {"trust_remote_code", *(self.model.hub_options | self.model.kernel_options)} if self.name else ()
        )
        if others := sorted(self.options.keys() - known):
            raise ValueError(f"options.{others[0]} is not supported: a teacher is loaded as it was saved")
        return self

    @property
    def teaches(self) -> bool:
        return bool(self.name or self.hint_column)

    @property
    def model(self) -> ModelConfig:
        return ModelConfig.model_construct(name=str(self.name), revision=self.revision, options=self.options)

    @property
    def id(self) -> str:
        """Names the model's queue. It is empty for the student, whom the learner runs."""
        if not self.name:
            return ""
        digest = hashlib.sha256(repr((self.name, self.revision, sorted(self.options.items()))).encode())
        return re.sub(r"[^\w.-]", "_", PurePosixPath(self.name).name)[:60] + "-" + digest.hexdigest()[:6]


class TeacherConfig(Teacher):
    weight: float = Field(1.0, ge=0)
    """The factor on the teacher's term. Under GRPO and GDPO, the term is added to the rewards' advantage."""
    replicas: int = Field(1, ge=0)
    """How many processes `rollstream run` starts for each teacher model."""
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """The inference engine. `auto` is vLLM if it is installed and can run the model."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The teachers' precision. `auto` is the student's."""
    vllm: Options = Field(default_factory=dict)
    """vLLM's engine arguments, as in `generator.vllm`."""

    @field_validator("vllm")
    @classmethod
    def _refuse_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return GeneratorConfig.refuse_options(options)

    @property
    def width(self) -> int:
        """The GPUs of one process."""
        return int(self.vllm.get("tensor_parallel_size", 1))
