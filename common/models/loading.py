"""Loading a language model. Learner and engine both do it here, so they compute the same function."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils import logging

from ..errors import InputError, first_line


def load_model(
    source: str | Path,
    config: Any,
    dtype: torch.dtype,
    *,
    strict: bool = False,
    images: bool = False,
    **options: Any,
) -> Any:
    """The model in `source`, on the CPU, with dropout off. `options` go to `from_pretrained`.

    Raises `ValueError` if a weight is missing, and with `strict` also if one is left over.
    With `images`, a multimodal checkpoint is loaded whole even if its text part has a class of its own.
    """
    logging.disable_progress_bar()
    options = _attention_options(config) | options | {"dtype": dtype, "output_loading_info": True}
    model, report = _auto_class(config, images).from_pretrained(source, **options)
    for problem in ("missing", "unexpected") if strict else ("missing",):
        if names := report[f"{problem}_keys"]:
            raise ValueError(f"it has {len(names)} {problem} tensors, such as {min(names)}")
    return _prepared(model)


def skeleton(
    config: Any,
    code_options: dict[str, Any],
    dtype: torch.dtype = torch.float32,
    *,
    images: bool = False,
    **kernels: Any,
) -> Any:
    """The same model on the meta device: all modules and shapes, but no weights."""
    auto = _auto_class(config, images)
    # A class of transformers' own would be handed `code_revision` as an argument.
    options = code_options if auto.__name__ in getattr(config, "auto_map", {}) else {}
    options = {"trust_remote_code": False, **_attention_options(config), **kernels, **options}
    try:
        with torch.device("meta"):
            return _prepared(auto.from_config(copy.deepcopy(config), dtype=dtype, **options))
    except (ValueError, ImportError) as error:
        raise InputError(f"model.name: cannot build '{config.name_or_path}': {first_line(error)}") from None


def fix_rotary_frequencies(model: Any, longest_sequence: int) -> None:
    """Make LongRoPE use one set of frequencies for the whole run, as vLLM does.

    transformers chooses them by the longest row of each batch, so a token's log-prob would depend on
    its neighbours, and on how long its completion turns out to be.
    """

    def with_last_position(forward: Any, states: Tensor, position_ids: Tensor, **options: Any) -> Any:
        positions = torch.nn.functional.pad(position_ids, (0, 1), value=longest_sequence - 1)
        return tuple(table[..., :-1, :] for table in forward(states, positions, **options))

    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope":
            module.forward = partial(with_last_position, module.forward)


def untie(config: Any) -> None:
    """Record that the output head has weights of its own."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def tower_names(model: Any) -> list[str]:
    """The modules that text never passes through: a vision or audio tower, and its projector."""
    if model.config.get_text_config() is model.config:
        return []
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    text = {module for part in parts if part is not None for module in part.modules()}
    return [name for name, module in model.named_modules() if text.isdisjoint(module.modules())]


def vision_names(model: Any) -> list[str]:
    """The modules that only images pass through."""
    return [name for name in tower_names(model) if "audio" not in name]


def trains_tower(model: Any) -> bool:
    weights = (weight for name in vision_names(model) for weight in model.get_submodule(name).parameters())
    return any(weight.requires_grad for weight in weights)


def _auto_class(config: Any, images: bool) -> Any:
    if images:
        return AutoModelForImageTextToText
    has_own_code = AutoModelForCausalLM.__name__ in getattr(config, "auto_map", {})
    if has_own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return AutoModelForImageTextToText
    raise InputError(
        f"model.name: '{config.name_or_path}' is a {config.model_type} model, "
        "which transformers cannot load as a causal language model"
    )


def _attention_options(config: Any) -> dict[str, Any]:
    # The default, SDPA, ignores a cap on the attention scores without any warning.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if is_capped else {}


def _prepared(model: Any) -> Any:
    """Freeze vision and audio towers: they get no gradient, but would get optimiser state and decay."""
    for name in tower_names(model):
        model.get_submodule(name).requires_grad_(False)
    return model.eval()
