"""Choosing the precision, and loading a model and its adapter."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from common.config.model import LoraConfig, ModelConfig
from common.errors import InputError, first_line
from learner.model_info import ModelInfo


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


def refuse_quantised(model: ModelConfig, info: ModelInfo) -> None:
    if getattr(info.config, "quantization_config", None) or "quantization_config" in model.options:
        raise InputError(f"model.name: '{model.name}' is quantised; name its full-precision original")


def load_model(model: ModelConfig, info: ModelInfo, dtype: torch.dtype) -> Any:
    """The original weights, on the CPU, with dropout off."""
    refuse_quantised(model, info)
    options = {"revision": model.revision, "trust_remote_code": False, **copy.deepcopy(model.options)}
    if getattr(info.config.get_text_config(), "attn_logit_softcapping", None):
        options.setdefault("attn_implementation", "eager")  # SDPA would drop the cap without a word.
    options |= {"dtype": dtype, "output_loading_info": True}
    logging.disable_progress_bar()
    try:
        outcome: Any = AutoModelForCausalLM.from_pretrained(model.name, **options)
    except (OSError, ValueError, TypeError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(f"model.name: cannot load '{model.name}': {first_line(error)}") from None
    loaded, report = outcome
    if missing := report["missing_keys"]:
        raise InputError(
            f"model.name: '{model.name}' lacks {len(missing)} of a language model's weights, "
            f"such as {min(missing)}; name a complete checkpoint of a causal language model"
        )
    return loaded.eval()


def round_as_autocast_does(model: Any, dtype: torch.dtype) -> None:
    """Halve a frozen model's memory, and still get bit for bit what the policy got before its first step."""
    embedding = model.get_input_embeddings().weight
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.weight is not embedding:
            module.to(dtype)


def add_adapter(model: Any, lora: LoraConfig) -> Any:
    """Freeze the model and add float32 adapters in place. Returns peft's settings, for saving."""
    import peft  # Slow to import, and only LoRA needs it.

    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=lora.target_modules,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    head = model.get_output_embeddings()
    try:
        wrapper = peft.get_peft_model(model, settings).eval()
    except ValueError as error:
        raise InputError(f"model.lora.target_modules: {first_line(error)}") from None
    for name, module in adapted_layers(model).items():
        module.cast_input_dtype_enabled = False  # Autocast would only cast it back.
        if module.base_layer is head or not isinstance(module.base_layer, torch.nn.Linear | Conv1D):
            raise InputError(
                f"model.lora.target_modules: '{name}' cannot have an adapter; "
                "list linear layers other than the output layer, such as [q_proj, v_proj]"
            )
    return wrapper.peft_config["default"]


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "base_layer")}


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """peft's own switch also freezes the adapter, and a sharded model would remember that."""
    layers = adapted_layers(model).values()
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
