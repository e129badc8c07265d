"""What each role will need, worked out from the model's config. No weights are read."""

import copy
import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from common.attention_shape import cache_values
from common.config import Config
from common.errors import InputError, first_line
from common.models.adapters import add_adapter
from learner.ledger import Ledger
from learner.model_info import ModelInfo
from learner.policy.head import logits_at_once
from learner.policy.loading import choose_dtype, refuse_quantised


def estimate_memory(config: Config, info: ModelInfo, prompt_tokens: int) -> dict[str, dict[str, int]]:
    """Bytes by role and part, for one rank and one generator, when prompts have this length."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size = 2 if choose_dtype(config.model, device) == "bfloat16" else 4
    frozen, trained = _count_parameters(config, info)
    weights = frozen or trained
    learner, text = config.learner, info.config.get_text_config()
    shards = learner.devices if learner.sharding == "fsdp" else 1
    sequence = prompt_tokens + config.longest_completion
    # The completions of a group share their prompt in a pass.
    group_tokens = prompt_tokens + config.sampling.group_size * config.sampling.max_new_tokens
    step_tokens = learner.groups_per_step * group_tokens
    pass_tokens = max(min(learner.micro_batch_tokens, step_tokens), sequence)
    has_reference = config.algorithm.needs_reference and not frozen
    # A whole model is cast for each pass, while an adapter's base is kept in the compute type.
    cast = 2 * trained if size == 2 else 0

    in_flight = max(Ledger(config=config).room(), learner.groups_per_step)
    completions = math.ceil(in_flight * config.sampling.group_size / max(config.generator.replicas, 1))
    completions = min(completions, config.generator.max_completions or completions)
    roles = {
        "learner": {
            "weights": (size * frozen + 4 * trained + cast) // shards,
            "gradients": 4 * trained // shards,
            "optimiser": 8 * trained // shards,
            "reference": (4 if shards > 1 else size) * weights // shards if has_reference else 0,
            "activations": _activations(text, config, pass_tokens, size, device),
            "host copy": size * (frozen + trained),
        },
        "generator": {
            "weights": size * weights,
            "KV cache": completions * sequence * cache_values(text) * size,
            "host copy": size * (frozen + trained),
        },
    }
    return {role: {part: n for part, n in parts.items() if n} for role, parts in roles.items()}


def _count_parameters(config: Config, info: ModelInfo) -> tuple[int, int]:
    """Frozen and trained."""
    refuse_quantised(config.model, info)
    # A class of transformers' own would be handed `code_revision` as an argument.
    has_code = "AutoModelForCausalLM" in getattr(info.config, "auto_map", {})
    options = config.model.code_options if has_code else {"trust_remote_code": False}
    with torch.device("meta"):
        try:
            model = AutoModelForCausalLM.from_config(copy.deepcopy(info.config), **options)
        except (ValueError, ImportError) as error:
            raise InputError(f"model.name: cannot build '{config.model.name}': {first_line(error)}") from None
        if config.model.lora:
            add_adapter(model, config.model.lora)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return sum(p.numel() for p in model.parameters()) - trained, trained


def _activations(text: Any, config: Config, tokens: int, size: int, device: torch.device) -> int:
    hidden, layers = text.hidden_size, text.num_hidden_layers
    inner = getattr(text, "intermediate_size", None) or 4 * hidden
    inner = max(inner) if isinstance(inner, list) else inner
    # Two norms in float32; the inputs of five projections, queries, keys and values; the gated MLP.
    layer = 4 * 4 * hidden + size * (9 * hidden + 4 * inner)
    kept = layer + layers * 4 * hidden if config.learner.gradient_checkpointing else layers * layer
    return int(tokens * kept + min(tokens * text.vocab_size, logits_at_once(device)) * (3 * size + 8))
