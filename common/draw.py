"""How the curriculum chose a prompt. It travels with the prompt, and only the learner reads it."""

from pydantic import BaseModel, ConfigDict, Field


class Draw(BaseModel):
    model_config = ConfigDict(frozen=True)

    row: int = Field(ge=0)
    """Counted through all sources of `data.train`."""
    part: int = Field(0, ge=0)
    """The source, if sources have weights. Without weights they form one part."""
    chance: float = Field(1.0, gt=0, le=1)
    """The share of such rows that the pass draws. It is below 1 for a retired row."""
    repeat: int = Field(0, ge=0)
    """0 for a row that a pass has drawn, 1 for its first repeat, and so on."""
    passed_over: dict[str, int] = Field(default_factory=dict)
    """By pool, the retired rows that the pass left out just before this one."""
