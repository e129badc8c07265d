"""Choosing the precision, and loading a model and its adapter."""

import copy
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from common.config.model import LoraConfig, ModelConfig
from common.errors import InputError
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


def load_model(model: ModelConfig, info: ModelInfo, dtype: torch.dtype) -> Any:
    """The original weights, on the CPU, with dropout off."""
    if getattr(info.config, "quantization_config", None) or "quantization_config" in model.options:
        raise InputError(f"model.name: '{model.name}' is quantised; name its full-precision original")
    options = {"revision": model.revision, "trust_remote_code": False, **copy.deepcopy(model.options)}
    if getattr(info.config.get_text_config(), "attn_logit_softcapping", None):
        options.setdefault("attn_implementation", "eager")  # SDPA would drop the cap without a word.
    logging.disable_progress_bar()
    try:
        return AutoModelForCausalLM.from_pretrained(model.name, **{**options, "dtype": dtype}).eval()
    except (OSError, ValueError, TypeError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(f"model.name: cannot load '{model.name}': {first_line(error)}") from None


def add_adapter(model: Any, lora: LoraConfig) -> Any:
    """Freeze the model and add float32 adapters in place. Returns peft's wrapper around it."""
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
    for name, module in model.named_modules():
        base = getattr(module, "base_layer", None)
        if base is not None and (base is head or not isinstance(base, torch.nn.Linear | Conv1D)):
            raise InputError(
                f"model.lora.target_modules: '{name}' cannot have an adapter; "
                "list linear layers other than the output layer, such as [q_proj, v_proj]"
            )
    return wrapper


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
