"""The part of the engine that runs in vLLM's worker processes, which import it before the model is built."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from common.allocator import keep_freed_memory

from . import lora_layers
from .arguments import LOAD_FORMAT
from .harmless_warnings import silence_harmless_warnings


class FileLoader(DefaultModelLoader):  # type: ignore[misc]
    """Loads the model from one file, which need not be in the folder of the model's config."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(dataclasses.replace(load_config, model_loader_extra_config={}))
        self._file = load_config.model_loader_extra_config["file"]

    def download_model(self, model_config: Any) -> None:
        """The file is local."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        return _in_order(load_file(self._file))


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
        self.reload_weights(weights_iterator=_in_order(weights))

    def load_rollstream_adapter(self: Any, name: str, number: int, folder: str) -> dict[str, int]:
        """Replace the adapter. Returns how many of its tensors each linear layer has taken."""
        self.add_lora(LoRARequest(name, number, folder, load_inplace=True))
        self.pin_lora(number)  # or vLLM might drop it, and read the file again while that is rewritten
        manager = self.get_model().lora_manager
        attached = {}
        for module, lora in manager.get_adapter(number).loras.items():
            if isinstance(manager.modules.get(module), BaseLinearLayerWithLoRA):
                tensors = [*lora.lora_a, *lora.lora_b] if lora.is_packed else [lora.lora_a, lora.lora_b]
                attached[module] = sum(tensor is not None for tensor in tensors)
        return attached


def _in_order(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Sorted, a layer's tensors arrive together, and vLLM buffers one layer at a time."""
    return ((name, weights[name]) for name in sorted(weights))


def _embedding(weights: dict[str, Any], shape: tuple[int, int]) -> Any:
    """Families name their token embedding differently, so it is found by its shape."""
    names = [name for name, tensor in weights.items() if tensor.shape == shape]
    if len(names) > 1:
        names = [name for name in names if any(word in name for word in ("token", "wte", "word"))]
    if len(names) != 1:
        raise ValueError("cannot tell which tensor is the embedding that the output head is tied to")
    return weights[names[0]]


silence_harmless_warnings()
if current_platform.is_cpu():
    keep_freed_memory()
register_model_loader(LOAD_FORMAT)(FileLoader)
lora_layers.install()
