"""The images of samples, in the forms in which TRL gives them to a reward function."""

from typing import Any

from common.images.marks import with_parts
from common.images.pictures import decode

from .sample import Sample


def image_arguments(samples: list[Sample]) -> dict[str, list[Any]]:
    """For each sample, its Pillow `images`, and the first of them as `image`. Each is decoded once."""
    decoded = {data: decode(data) for data in {data for sample in samples for data in sample.images or ()}}
    images = [[decoded[data] for data in sample.images or ()] for sample in samples]
    return {"images": images, "image": [own[0] if own else None for own in images]}


def prompts_with_images(samples: list[Sample], images: list[list[Any]]) -> list[Any]:
    """A message with images has its content as parts. A prompt that is a text keeps `<image>`."""
    return [
        with_parts(sample.marked_prompt, ({"type": "image", "image": picture} for picture in own))
        if isinstance(sample.marked_prompt, list)
        else sample.prompt
        for sample, own in zip(samples, images, strict=True)
    ]
