"""Settings of the rewards."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from .fields import Function, Location, Options, Section


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Gate(Section):
    reward: str
    """The reward that opens the gate."""
    at_least: float = 1.0
    """Below this raw value of that reward, a positive value of the gated one becomes 0. A penalty stays."""


class RewardConfig(Section):
    use: Function
    """A built-in reward, `file.py:function` or `package.module:function`."""
    name: str | None = None
    """The name in metrics and samples. Default: the function's."""
    weight: float = 1.0
    """Its weight among the rewards. At 0 it is only reported."""
    parts: dict[str, float] = Field(default_factory=dict)
    """For a function that returns parts: weights of those that are trained on in place of its score."""
    gate: Gate | None = None
    """Pay this reward only where another is high enough."""
    sources: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = Field(
        default_factory=list
    )
    """Score only rows whose `data_source` column, source path or held-out set is listed. Default: all."""
    args: Options = Field(default_factory=dict)
    """Options of a built-in reward, or further keyword arguments of the function or its factory."""
    costs_money: bool | None = None
    """Whether `rollstream check` calls it only with `--paid`. Default: only for `judge`."""
    timeout_s: float | None = Field(None, gt=0, le=86_400)
    """Seconds that one call may take. Default: 60, but 10 for `math` and 600 for `judge`."""
    memory_gb: float = Field(4.0, gt=0)
    """Memory that the function's process may take on top of what it held once loaded."""
    concurrency: int | None = Field(None, ge=1, le=4096)
    """Calls at once in each worker. Default: 1 for a plain function (each is a process), 64 for `async`."""
    folder: Location | None = None
    """Where its imports and the paths in a built-in's options are looked for. Default: the config's."""

    @model_validator(mode="before")
    @classmethod
    def _default_folder(cls, values: Any, info: ValidationInfo) -> Any:
        base = (info.context or {}).get("base")
        if base and isinstance(values, dict) and (values.get("args") or ":" in str(values.get("use"))):
            return {"folder": str(base), **values}
        return values

    @property
    def label(self) -> str:
        return self.name or self.use.rpartition(":")[2]

    @property
    def is_paid(self) -> bool:
        return self.use == "judge" if self.costs_money is None else self.costs_money

    @property
    def weights(self) -> dict[str, float]:
        """Weight by the name that a value has in `Scores.rewards`. Other names are only reported."""
        if self.parts:
            return {f"{self.label}/{part}": self.weight * weight for part, weight in self.parts.items()}
        return {self.label: self.weight}
