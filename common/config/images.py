"""Settings of images in prompts and observations."""

from typing import Literal, Self

from pydantic import Field, model_validator

from .fields import Options, Section, refuse_changes


class ImagesConfig(Section):
    enabled: bool | Literal["auto"] = "auto"
    """Whether the model is shown images. `auto`: if the data has some, or another setting here is given."""
    processor: Options = Field(default_factory=dict)
    """Settings of the model's processor, such as `max_pixels` or `do_image_splitting`."""
    train_tower: bool = False
    """Train the vision tower and its projector too. With LoRA, their linear layers get adapters."""
    max_pixels: int = Field(50_000_000, ge=1, le=80_000_000)
    """An image with more pixels than this, before the processor resizes it, is skipped with its row."""
    max_bytes: int = Field(10 * 2**20, ge=1, le=128 * 2**20)
    """The most bytes that the image files of one prompt, or of one episode, may have together."""
    max_count: int = Field(32, ge=1, le=1024)
    """The most images in one prompt, or in one episode."""
    fetch_urls: bool = False
    """Download images that are given as `http` or `https` addresses."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.enabled is False:
            others = [name for name in type(self).model_fields if name != "enabled"]
            refuse_changes(self, others, "images.enabled is false", "images")
        return self

    @property
    def wanted(self) -> bool:
        """Workers can rely on this, as the learner sets `enabled` once it finds images in the data."""
        return self.enabled is not False and self != _DEFAULTS


_DEFAULTS = ImagesConfig()
