"""Settings of the rewards."""

from pydantic import Field

from .fields import Function, Options, Section


class Gate(Section):
    reward: str
    """The reward that opens the gate."""
    at_least: float = 1.0
    """Below this raw value of that reward, the gated one is 0."""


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
    args: Options = Field(default_factory=dict)
    """Further keyword arguments of the function."""

    @property
    def label(self) -> str:
        return self.name or self.use.rpartition(":")[2]

    @property
    def weights(self) -> dict[str, float]:
        """Weight by the name that a value has in `Scores.rewards`. Other names are only reported."""
        if self.parts:
            return {f"{self.label}/{part}": self.weight * weight for part, weight in self.parts.items()}
        return {self.label: self.weight}
