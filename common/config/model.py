"""Settings of the model."""

from typing import Any, Literal

from pydantic import Field

from .fields import Location, LocationOrName, Options, Section


class LoraConfig(Section):
    rank: int = Field(16, ge=1)
    """Rank of the adapter matrices."""
    alpha: float = Field(32, gt=0)
    """The adapter's product is scaled by `alpha / rank`."""
    target_modules: list[str] | Literal["all-linear"] = "all-linear"
    """Names of the linear layers that get an adapter."""


class ModelConfig(Section):
    name: LocationOrName = Field(min_length=1)
    """A hub id or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """What sampler and learner compute in. `auto` is bfloat16 where the learner's hardware has it."""
    chat_template: Location | None = None
    """A Jinja file to use in place of the model's chat template. The trained model keeps it."""
    options: Options = Field(default_factory=dict)
    """Further arguments of `from_pretrained`."""
    lora: LoraConfig | None = None
    """Train an adapter and leave the base frozen."""

    @property
    def code_options(self) -> dict[str, Any]:
        """Arguments of `from_pretrained` that say whether to run the model's own code, and which."""
        trusted = bool(self.options.get("trust_remote_code"))
        pinned = {"code_revision": self.revision} if trusted and self.revision else {}
        return {"trust_remote_code": trusted, **pinned}
