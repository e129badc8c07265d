"""An estimate of the memory that a vision tower works in, from its config alone."""

from typing import Any


def tower_bytes(model_config: Any, value_bytes: int, *, trained: bool) -> tuple[float, float]:
    """For each token that an image has in the prompt: bytes while it is encoded, and bytes kept afterwards.

    A tower that is trained keeps each layer's input, and computes the rest again in the backward pass.
    """
    tower = model_config.vision_config
    width = getattr(tower, "embed_dim", None) or tower.hidden_size
    inner = getattr(tower, "intermediate_size", None) or 4 * width
    depth = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", 1)
    patches = _patches_per_token(model_config)
    working = patches * (4 * 4 * width + value_bytes * (4 * width + 3 * inner))
    depths = 1 + len(getattr(tower, "deepstack_visual_indexes", ()))
    features = 2 * value_bytes * depths * model_config.get_text_config().hidden_size
    return working * (1 + trained), features + trained * patches * (depth + 4) * 4 * width


def _patches_per_token(model_config: Any) -> float:
    tower = model_config.vision_config
    if tokens := getattr(model_config, "mm_tokens_per_image", None):
        return float((tower.image_size // tower.patch_size) ** 2 / tokens)
    names = ("scale_factor", "spatial_merge_size", "pooling_kernel_size")
    sides = (getattr(config, name, None) for config in (model_config, tower) for name in names)
    return float(next(filter(None, sides), 1) ** 2)
