"""How many bytes vLLM's attention cache gets."""

import math
import re
from collections import Counter

import psutil

from actors.engines.gpu_claim import memory_share
from common.attention_shape import attention_layers, cache_values
from common.engine_memory import state_bytes, working_bytes
from common.errors import InputError
from common.gpus import SHARE
from common.images.tower_memory import tower_bytes
from common.weights.format import WEIGHTS_FILE

from ..interface import EngineStart
from .support import read_config
from .weights import tensor_shapes

CPU_BLOCK = 32
"""Tokens per KV cache block. A group shares its prompt in whole blocks; smaller ones are slow."""
_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2}


def cpu_cache_bytes(start: EngineStart, capacity: int) -> int:
    """Room for every completion and one prompt per group, within a quarter of the free memory."""
    settings, (per_token, state) = start.settings, _unit_bytes(start)
    prompts = capacity // settings.config.sampling.group_size + 2
    completion = settings.config.longest_completion + 2 * CPU_BLOCK
    wanted = (prompts * settings.context_length + capacity * completion) * per_token + capacity * state
    return int(min(max(wanted, 2**27), psutil.virtual_memory().available // 4))


def gpu_cache_bytes(start: EngineStart, card_bytes: int, capacity: int, batched_tokens: int) -> int:
    """What is left of the engine's share of one card, after an estimate of all else that vLLM keeps there."""
    options, config = start.settings.config.generator.vllm, read_config(start)
    width = _ELEMENT_BYTES[start.settings.dtype]
    split = options.get("tensor_parallel_size", 1)
    cards = split * options.get("pipeline_parallel_size", 1)
    parts: Counter[str] = Counter()  # the weights in each block, and in each tensor outside the blocks
    files = start.folder.glob("model*.safetensors") if start.frozen else [start.folder / WEIGHTS_FILE]
    for name, shape in (pair for file in files for pair in tensor_shapes(file).items()):
        parts[re.sub(r"(\.\d+)\..*", r"\1", name)] += math.prod(shape)
    offloaded = options.get("cpu_offload_gb", 0) * 2**30
    logit_rows = max(capacity, batched_tokens) if start.frozen else capacity  # a teacher scores every token
    others = (
        max(parts.total() * width / cards - offloaded, 0)
        + max(parts.values()) * width / split  # a swap builds each part anew beside the old one
        + working_bytes(config.get_text_config(), width, logit_rows, batched_tokens)
    )
    context = start.settings.context_length
    if start.settings.config.images.wanted:  # vLLM encodes as many tokens of images at once as it batches
        others += max(batched_tokens, context) * sum(tower_bytes(config, width, trained=False))
    one_completion = sum(
        layer.cached * min(context, (layer.window or context) + batched_tokens)
        for layer in attention_layers(config)
    )
    needed = others + one_completion * width / cards
    if needed > card_bytes * memory_share():
        raise InputError(
            f"vLLM needs about {needed / 2**30:.1f} GiB for this model and one completion of {context} "
            f"tokens, and its share of the GPU is {card_bytes * memory_share() / 2**30:.1f} GiB. Raise "
            f"{SHARE} or generator.vllm.tensor_parallel_size, or give the generator a GPU of its own. With "
            "generator.vllm.gpu_memory_utilization, vLLM measures its needs in place of this estimate."
        )
    return int(card_bytes * memory_share() - others)


def most_completions(start: EngineStart, cache_bytes: int) -> float:
    """With recurrent layers, vLLM does not start unless its cache has a state for every completion."""
    per_token, state = _unit_bytes(start)
    cards = start.settings.config.generator.vllm.get("tensor_parallel_size", 1)
    each = state + start.settings.context_length * per_token
    return max(int(cache_bytes * cards // each), 1) if state else math.inf


def _unit_bytes(start: EngineStart) -> tuple[int, int]:
    """The cache for one token, and for one completion's recurrent states, of which vLLM keeps two each."""
    config = read_config(start)
    return cache_values(config) * _ELEMENT_BYTES[start.settings.dtype], 2 * state_bytes(config)
