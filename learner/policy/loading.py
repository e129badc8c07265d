"""Choosing the precision, and loading the model that the run names."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.tensor import DTensor

from common.config import Config
from common.config.model import LoraConfig, ModelConfig
from common.errors import InputError, first_line
from common.models import adapters, loading
from learner.policy.model_info import ModelInfo
from learner.storage.hub_commits import pinned


def choose_dtype(model: ModelConfig, device: torch.device) -> Literal["bfloat16", "float32"]:
    """Emulated bfloat16 is slower than float32, so `auto` asks for the real instructions."""
    if model.dtype != "auto":
        return model.dtype
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return "bfloat16" if native else "float32"


def load_model(config: Config, info: ModelInfo, dtype: torch.dtype, *, weights: bool = True) -> Any:
    """The original model on the CPU, or without `weights` on the meta device."""
    given = config.model
    if getattr(info.config, "quantization_config", None) or "quantization_config" in given.options:
        raise InputError(f"model.name: '{given.name}' is quantised; name its full-precision original")
    revision = pinned(given.name, given.revision, info.commits)
    options = {"revision": revision, "trust_remote_code": False, **copy.deepcopy(given.options)}
    options.pop("dtype", None)
    images = info.images.processor is not None
    try:
        if weights:
            model = loading.load_model(given.name, info.config, dtype, images=images, **options)
        else:
            kernels = given.kernel_options
            model = loading.skeleton(info.config, given.code_options, dtype, images=images, **kernels)
    except (OSError, ValueError, TypeError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(f"model.name: cannot load '{given.name}': {first_line(error)}") from None
    loading.fix_rotary_frequencies(model, config.longest_sequence)
    for name in loading.vision_names(model) if config.images.train_tower else ():
        model.get_submodule(name).requires_grad_(True)
    return model


def add_adapter(model: Any, lora: LoraConfig, info: ModelInfo, on_tower: bool = False) -> bytes:
    """Add the run's adapter in place. Returns its `adapter_config.json`."""
    revision = pinned(lora.adapter, None, info.commits) if lora.adapter else None
    saved = adapters.config_file(adapters.add_adapter(model, lora, revision, on_tower=on_tower))
    if on_tower and not loading.trains_tower(model):
        raise InputError("images.train_tower would have no effect: model.lora adapts no layer of the tower")
    return saved


def skeleton(config: Config, info: ModelInfo) -> Any:
    """The model with the run's adapter, in float32 on the meta device."""
    model = load_model(config, info, torch.float32, weights=False)
    if config.model.lora:
        add_adapter(model, config.model.lora, info, config.images.train_tower)
    return model


def round_as_autocast_does(model: Any, dtype: torch.dtype) -> None:
    """Store a frozen model's linear layers in `dtype`. That halves its memory and changes no output."""
    embedding = model.get_input_embeddings().weight
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.weight is not embedding:
            module.to(dtype)


class StartingAdapter:
    """The adapter as it was before training. With it in place, the policy is its own reference model."""

    def __init__(self, parameters: dict[str, torch.nn.Parameter]) -> None:
        self._parameters = list(parameters.values())
        self._values = self._read()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        trained = self._read()
        self._write(self._values)
        try:
            yield
        finally:
            self._write(trained)

    def _shards(self) -> list[Tensor]:
        values = (parameter.detach() for parameter in self._parameters)
        return [value.to_local() if isinstance(value, DTensor) else value for value in values]

    def _read(self) -> list[Tensor]:
        return [shard.to("cpu", copy=True) for shard in self._shards()]

    def _write(self, values: list[Tensor]) -> None:
        for shard, value in zip(self._shards(), values, strict=True):
            shard.copy_(value)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
