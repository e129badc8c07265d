"""Two faults of vLLM's CPU kernels, each of which gives wrong log-probs and no error."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


def install() -> None:
    """The rotary kernel turns only the first head of a query whose heads have an axis of their own."""
    kernel = RotaryEmbedding.forward_cpu

    def rotate(layer: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        return (kernel if query.ndim == 2 else RotaryEmbedding.forward_native)(layer, positions, query, key)

    RotaryEmbedding.forward_cpu = rotate


def forget_expert_kernels(model: Any) -> None:
    """Call it before a reload. The experts' kernel packs their weights only as it is built."""
    for module in model.modules():
        if hasattr(method := getattr(module, "quant_method", None), "moe_kernel"):
            method.moe_kernel = None  # type: ignore[union-attr]
