"""The part of the vLLM engine that runs inside vLLM's worker processes."""

from typing import Any

from safetensors.torch import load_file
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import current_platform

from common.allocator import keep_freed_memory

from .vllm_warnings import silence_harmless_warnings

silence_harmless_warnings()
if current_platform.is_cpu():
    keep_freed_memory()


class WeightLoader:
    """vLLM mixes this into its worker class."""

    def load_rollstream_weights(self: Any, path: str) -> None:
        weights = load_file(path)
        model_config = self.vllm_config.model_config
        text = model_config.hf_text_config
        if any(getattr(config, "tie_word_embeddings", False) for config in (model_config.hf_config, text)):
            # On a CPU a tied head keeps a packed copy, which stays as it was unless it is sent by name.
            modules = self.get_model().named_modules()
            for name, head in [(f"{n}.weight", m) for n, m in modules if isinstance(m, ParallelLMHead)]:
                if name not in weights:
                    weights[name] = _embedding(weights, (text.vocab_size, head.embedding_dim))
        # Sorted, a layer's tensors arrive together, and vLLM buffers one layer at a time.
        self.reload_weights(weights_iterator=((name, weights[name]) for name in sorted(weights)))


def _embedding(weights: dict[str, Any], shape: tuple[int, int]) -> Any:
    """Families name their token embedding differently, so it is found by its shape."""
    names = [name for name, tensor in weights.items() if tensor.shape == shape]
    if len(names) > 1:
        names = [name for name in names if any(word in name for word in ("token", "wte", "word"))]
    if len(names) != 1:
        raise ValueError("cannot tell which tensor is the embedding that the output head is tied to")
    return weights[names[0]]
