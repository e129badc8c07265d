"""Images for vLLM. It gets the pixels from our processor, so they are the learner's whatever is installed."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from common.config.images import ImagesConfig
from common.images.message import PlacedImage, digest_of
from common.images.processor import Processor
from common.messages import TokenIds

from ..interface import UnsupportedModel

_TILES = ("idefics3", "smolvlm")
_GRIDS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_GEMMAS = ("gemma3", "gemma4")


def needs_torchvision(model_config: Any) -> bool:
    """vLLM's code for most multimodal families imports it."""
    is_missing = importlib.util.find_spec("torchvision") is None
    return is_missing and hasattr(model_config, "vision_config") and model_config.model_type != "idefics3"


def check_images(model_config: Any, settings: ImagesConfig, device: str) -> None:
    """Raise `UnsupportedModel` unless vLLM computes this model's images as the learner does."""
    kind = model_config.model_type
    if kind not in (*_TILES, *_GRIDS, *_GEMMAS):
        raise UnsupportedModel(f"Rollstream cannot hand vLLM the images of a {kind} model")
    both_ways = kind == "gemma3" or getattr(model_config.text_config, "use_bidirectional_attention", None)
    if both_ways and device == "cpu":
        raise UnsupportedModel(
            "vLLM's CPU build cannot let an image's tokens attend both ways, as Gemma's do"
        )
    tile = settings.processor.get("max_image_size")
    if kind in _TILES and tile and tile != {"longest_edge": model_config.vision_config.image_size}:
        raise UnsupportedModel("vLLM takes SmolVLM's tiles only at full size, not at another max_image_size")
    if kind in _TILES and _rounds_places_apart(model_config.vision_config):
        raise UnsupportedModel(
            "vLLM gives some of this vision tower's patches other positions than transformers"
        )


def _rounds_places_apart(tower: Any) -> bool:
    """SmolVLM's k-th of n patches lies at k × (1 / n) in transformers, and at k / n in vLLM."""
    side = tower.image_size // tower.patch_size
    steps, borders = torch.arange(side), torch.arange(1 / side, 1.0, 1 / side)
    places = (steps * (1.0 / torch.tensor(side)), steps / side)
    return not torch.equal(*(torch.bucketize(each, borders, right=True) for each in places))


def image_arguments(settings: ImagesConfig) -> dict[str, Any]:
    """vLLM loads the tokenizer and the processor, but only to size its cache of features."""
    return {
        "skip_tokenizer_init": False,
        "language_model_only": False,
        "limit_mm_per_prompt": {"image": settings.max_count, "video": 0, "audio": 0},
        "mm_processor_cache_gb": 0,
        "mm_device_do_normalize": False,  # or Qwen-VL's pixels would be normalised twice
    }


class ImagePrompt:
    """The images of one request. vLLM knows each by its digest, and so encodes it once for a whole group."""

    def __init__(
        self, processor: Processor, model_config: Any, prompt: TokenIds, images: Sequence[PlacedImage]
    ) -> None:
        """Raises `ValueError` for images that do not fit the prompt."""
        from vllm.multimodal.inputs import PlaceholderRange

        processor.check(prompt, images)
        kind, dtype = model_config.hf_config.model_type, model_config.dtype
        self._items = [_item(kind, processor.pixels(image.data).tensors, dtype) for image in images]
        self._digests = [digest_of(image.data) for image in images]
        masks = (np.equal(prompt[image.start : image.stop], processor.placeholder) for image in images)
        self._places = [
            PlaceholderRange(image.start, image.length, None if mask.all() else torch.from_numpy(mask))
            for image, mask in zip(images, masks, strict=True)
        ]

    def engine_input(self, token_ids: list[int], cache_salt: str, tower: int) -> Any:
        """`tower` changes with the vision tower's weights, so that older features are not used again."""
        from vllm.inputs.engine import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems

        return mm_input(
            token_ids,
            MultiModalKwargsItems({"image": self._items}),
            {"image": [f"{digest}-{tower}" for digest in self._digests]},
            {"image": self._places},
            cache_salt=cache_salt,
        )


def _item(kind: str, tensors: dict[str, Any], dtype: torch.dtype) -> Any:
    """One image's tensors, under the names and in the shapes that vLLM's code for the family expects."""
    from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems

    pixels = tensors["pixel_values"].to(dtype)
    if kind in _TILES:
        joined = {"pixel_values": pixels[0], "pixel_attention_mask": tensors["pixel_attention_mask"][0]}
        stacked = {"num_patches": torch.tensor([len(pixels[0])])}
    elif kind in _GRIDS:
        joined, stacked = {"pixel_values": pixels}, {"image_grid_thw": tensors["image_grid_thw"]}
    elif kind == "gemma3":
        joined, stacked = {"pixel_values": pixels}, {"num_patches": torch.tensor([len(pixels)])}
    else:
        joined, stacked = {}, {"pixel_values": pixels, "pixel_position_ids": tensors["image_position_ids"]}
    fields = {
        name: MultiModalFieldConfig.flat_from_sizes("image", torch.tensor([len(value)]))
        for name, value in joined.items()
    } | {name: MultiModalFieldConfig.batched("image", keep_on_cpu=bool(joined)) for name in stacked}
    return MultiModalKwargsItems.from_hf_inputs(joined | stacked, fields)["image"][0]
