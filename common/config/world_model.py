"""Settings of the learned world model in which a tree search looks ahead."""

from typing import Self

from pydantic import Field, model_validator

from .fields import LocationOrName, Section


class WorldModelConfig(Section):
    encoder: LocationOrName = Field("sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    """The frozen text encoder: a folder or hub id that transformers' `AutoModel` loads."""
    width: int = Field(128, ge=8, le=2048, multiple_of=2)
    """The size of a latent, and of the transformer."""
    layers: int = Field(2, ge=1, le=24)
    """The transformer's layers."""
    heads: int = Field(4, ge=1)
    """Attention heads in each layer."""
    prior_weight: float = Field(0.5, ge=0, le=1)
    """The language model's share of the prior at the root. The rest is the world model's policy."""
    noise: float = Field(0.25, ge=0, le=1)
    """In training, the share of Dirichlet noise in the prior at the root."""
    warmup_steps: int = Field(20, ge=0)
    """In this many first steps, only the world model is trained."""
    updates_per_step: int = Field(10, ge=1)
    """The world model's optimiser updates in each step."""
    batch_size: int = Field(64, ge=1, le=4096)
    """Turns from the replay buffer in each update."""
    learning_rate: float = Field(3e-4, gt=0, le=1)
    """AdamW's, which stays constant."""
    buffer_turns: int = Field(50_000, ge=1)
    """Beyond this many turns, or five times as many texts, the replay buffer drops its oldest episodes."""
    target_turns: int = Field(5, ge=1)
    """A value's target is the rewards of this many turns, plus the predicted value after them."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self
