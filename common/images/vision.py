"""A model's vision tower, and what its language model does differently at an image."""

import inspect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models.layers import FULL, SLIDING
from .cache import Cache
from .message import digest_of
from .processor import DECODING_THREADS, Pixels, Processor

FEATURE_CACHE_BYTES = 2**30


class Encoded(NamedTuple):
    features: Tensor
    """[placeholders, depths, hidden size]. Depth 0 replaces the token's embedding. Qwen3-VL adds each further
    one to the output of one of its first layers ("DeepStack")."""
    grid: Tensor | None
    """The image's patches in time, height and width, for multimodal rotary positions."""


class Vision:
    def __init__(self, model: Any, processor: Processor, *, caches: bool) -> None:
        """With `caches`, call `forget` whenever the tower's weights change."""
        self.model, self.processor = model, processor
        self.both_ways = _both_ways(model.config)
        """The kinds of attention layer in which an image's tokens see those after them too."""
        self.has_axes = hasattr(model.base_model, "get_rope_index")
        """Whether positions have the axes time, height and width."""
        self._inputs = inspect.signature(model.base_model.get_image_features).parameters
        if model.config.model_type in ("idefics3", "smolvlm"):
            _place_patches_in_float32(model.base_model.vision_model.embeddings)
        self._cache = Cache[Encoded](FEATURE_CACHE_BYTES) if caches else None

    def encode(self, files: Sequence[bytes], device: torch.device) -> list[Encoded]:
        """Each image goes through the tower alone, so that its features do not depend on its batch."""
        digests = list(map(digest_of, files))
        found = [self._cache and self._cache.get(digest) for digest in digests]
        if missing := [index for index, encoded in enumerate(found) if not encoded]:
            with ThreadPoolExecutor(DECODING_THREADS) as pool:
                prepared = pool.map(self.processor.pixels, [files[index] for index in missing])
                for index, pixels in zip(missing, prepared, strict=True):
                    found[index] = encoded = self._run_tower(pixels, device)
                    if self._cache:  # on the host, so that it takes no room from a GPU's passes
                        kept = encoded._replace(features=encoded.features.cpu())
                        self._cache.put(digests[index], kept, kept.features.nbytes)
        return [each._replace(features=each.features.to(device)) for each in found if each]

    def share_features(self, other: "Vision") -> None:
        """For two models with the same frozen tower, such as the policy and its reference."""
        self._cache = other._cache

    def forget(self) -> None:
        if self._cache:
            self._cache.clear()

    def positions(self, token_ids: Tensor, is_image: Tensor, grids: list[Tensor]) -> Tensor:
        """The model's own positions of one sequence, [axes, tokens], on the CPU."""
        positions, _ = self.model.base_model.get_rope_index(
            token_ids[None], mm_token_type_ids=is_image[None].int(), image_grid_thw=torch.cat(grids)
        )
        own: Tensor = positions[:, 0]
        return own

    def _run_tower(self, pixels: Pixels, device: torch.device) -> Encoded:
        inputs = {name: value.to(device) for name, value in pixels.tensors.items() if name in self._inputs}
        # Under FSDP the weights are in the compute dtype only while they are gathered.
        inputs["pixel_values"] = inputs["pixel_values"].to(self.model.get_input_embeddings().weight.dtype)
        output = self.model.base_model.get_image_features(**inputs, return_dict=True)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([_rows(depth) for depth in depths], dim=1)
        if len(features) != pixels.placeholders:
            raise ValueError(
                f"the vision tower makes {len(features)} features of an image, and the processor "
                f"{pixels.placeholders} tokens"
            )
        return Encoded(features, pixels.tensors.get("image_grid_thw"))


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def _place_patches_in_float32(embeddings: Any) -> None:
    """SmolVLM finds a patch's position in the dtype of the pixels. bfloat16 would move some by a whole row.

    The learner's pixels are float32 in full training and the sampler's are not, so the two would disagree.
    """
    embeddings.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"pixel_values": named["pixel_values"].float()}),
        with_kwargs=True,
    )
    embeddings.patch_embedding.register_forward_pre_hook(lambda layer, given: given[0].to(layer.weight.dtype))


def _both_ways(config: Any) -> tuple[str, ...]:
    if config.model_type == "gemma3":
        return FULL, SLIDING
    is_gemma_4 = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    return (SLIDING,) if is_gemma_4 else ()
