"""Bytes that one rank and one generator need, part by part."""

import math
from dataclasses import dataclass

from common.config import Config
from common.engine_memory import GPU_COMPLETIONS, working_bytes
from common.images.processor import PIXEL_CACHE_BYTES
from common.images.vision import FEATURE_CACHE_BYTES
from learner.flow.ledger import Ledger

from ..head import CHUNK
from ..packing import PATHS_PER_TOKEN
from .footprint import Footprint
from .machine import Machine

GIB = 2**30
HOST_COPY = "host copy"
"""The one part that is not on the device."""

_PROCESS = GIB // 2
"""An allowance for Python with torch and transformers."""
_CUDA = GIB
"""An allowance for CUDA's context and the libraries' workspaces."""


@dataclass(frozen=True)
class Needs:
    """Memory estimates for prompts of `prompt` tokens and completions of the maximum length."""

    config: Config
    model: Footprint
    machine: Machine
    prompt: int
    optimizer_bytes: float = 8
    """For each weight that is trained."""

    @property
    def length(self) -> int:
        """The tokens of one sequence."""
        return self.prompt + self.config.sampling.max_new_tokens

    @property
    def width(self) -> int:
        """The number of GPUs of one generator: its tensor-parallel size."""
        return int(self.config.generator.vllm.get("tensor_parallel_size", 1)) if self.machine.cards else 1

    def learner(self, budget: int, checkpointing: bool) -> dict[str, int]:
        model, size = self.model, self.model.size
        shards = self.machine.ranks if self.config.learner.sharding == "fsdp" else 1
        lora = self.config.model.lora is not None
        weights = ((size if lora else 4) * model.frozen + 4 * model.trained) / shards
        if shards > 1:
            # What lies outside the layers is whole all the time; of the layers, one and the next are.
            outside = model.frozen + model.trained - sum(model.layers)
            largest_layer = max(model.layers, default=0)
            weights += size * (outside + 2 * largest_layer)
            reducing = 0 if lora else (size + 4) * (outside + largest_layer)
            reference = 4 * (model.frozen + model.trained) / shards + size * outside
        else:
            weights += model.trace.kept.fixed
            reducing, reference = 0, 4 * (model.frozen + model.trained) - (4 - size) * model.linear
        parts = {
            "weights": weights,
            "gradients": 4 * model.trained / shards + reducing,
            "optimiser": self.optimizer_bytes * model.trained / shards,
            "reference": reference if self.config.algorithm.needs_reference_model and not lora else 0,
            "activations": self._activations(budget, checkpointing),
            "images": self._images(budget),
            "runtime": _CUDA if self.machine.cards else _PROCESS,
            HOST_COPY: size * (model.frozen + model.trained) + self.machine.ranks * self._image_caches,
        }
        return _whole(parts)

    def generator(self, completions: int) -> dict[str, int]:
        """Bytes by part on each of a generator's GPUs, with a KV cache for this many completions."""
        model = self.model
        sequence = self.prompt + self.config.longest_completion
        values = sum(layer.cached * min(sequence, layer.window or sequence) for layer in model.attention)
        weights = model.size * (model.frozen + model.trained)
        # vLLM encodes as many tokens of images at once as it batches.
        encoded = max(self._batched_tokens(), sequence) if self.machine.cards else self.prompt
        parts = {
            "weights": weights / self.width,
            "KV cache": completions * (model.size * values + model.state) / self.width,
            "images": encoded * model.sampling_tower,
            "runtime": self._engine_runtime() if self.machine.cards else _PROCESS,
            HOST_COPY: weights + self._image_caches,
        }
        return _whole(parts)

    @property
    def completions(self) -> int:
        """The most that one generator ever has to sample at once."""
        config = self.config
        deepest = Ledger(config=config, depth=config.algorithm.max_staleness)
        groups = max(deepest.room(), config.learner.groups_per_step)
        each = math.ceil(groups * config.sampling.group_size / max(self.machine.generators, 1))
        return min(each, config.generator.max_completions or GPU_COMPLETIONS)

    def _batched_tokens(self) -> int:
        generator, context = self.config.generator, self.prompt + self.config.longest_completion
        default = 16384 if self.machine.cards[-1].memory >= 70 * GIB else 8192  # vLLM's own
        most = (generator.max_completions or GPU_COMPLETIONS) * context
        return int(generator.vllm.get("max_num_batched_tokens") or min(default, most))

    def _engine_runtime(self) -> float:
        model, completions = self.model, self.config.generator.max_completions or GPU_COMPLETIONS
        context, batched = self.prompt + self.config.longest_completion, self._batched_tokens()
        # A swap builds each part anew beside the old one, and a window's cache holds a whole batch besides.
        swap = model.size * max([*model.layers, model.largest_weight]) / self.width
        spans = ((layer.cached, context - layer.window) for layer in model.attention if layer.window)
        windows = model.size * sum(cached * min(max(rest, 0), batched) for cached, rest in spans) / self.width
        return working_bytes(model.text_config, model.size, completions, batched) + swap + windows

    def _activations(self, budget: int, checkpointing: bool) -> float:
        trace, length = self.model.trace, self.length
        tokens = max(min(budget, self._step_tokens()), length)
        attention = [tokens * per_token for per_token in self._tree_attention()]
        # A layer's backward pass holds the gradients of its widest tensors.
        working = tokens * (2 * trace.widest + trace.layer.per_pair * length) + self._copied_paths(budget)
        if checkpointing:
            kept = trace.outside.at(tokens, length)
            working += trace.layer.at(tokens, length) + max(attention, default=0)
        else:
            kept = trace.kept.at(tokens, length) + sum(attention)
        if not self.model.trains_head:
            return kept + max(self._logits(tokens), working)
        # The head's gradient is made apart from the sum of earlier passes, and for tied weights it waits
        # there until the embedding's arrives.
        head, size = self.model.head, self.model.size
        cast = head * size if size < 4 else 0
        in_head = self._logits(tokens) + head * (4 + size) + cast
        return max(kept + max(in_head, working + 4 * head), 4 * (head + self.model.embedding))

    def _images(self, budget: int) -> float:
        """As if prompts were all image. The tower takes one image at a time."""
        working, kept = self.model.tower
        return self.prompt * working + max(min(budget, self._step_tokens()), self.length) * kept

    @property
    def _image_caches(self) -> int:
        return PIXEL_CACHE_BYTES + FEATURE_CACHE_BYTES if any(self.model.tower) else 0

    def _step_tokens(self) -> float:
        """The most that a step has for one pass."""
        config, group = self.config, self.config.sampling.group_size
        if config.algorithm.needs.search:  # a sequence for each action of each turn
            return math.inf
        if config.environment and config.environment.agent_name:  # each reply may have a context of its own
            group *= config.environment.max_turns
        shares_prompt = self.model.mode.packed and config.environment is None
        shared = (group - 1) * self.prompt if shares_prompt else 0
        return config.learner.groups_per_step * (group * self.length - shared)

    def _logits(self, tokens: float) -> float:
        logits, size = tokens * self.model.vocabulary, self.model.size
        if not self.model.mode.chunked:
            return logits * (size + 5 * 4)  # and float32 steps from there to the entropy
        chunk = CHUNK["other" if self.machine.cards else "cpu"]
        softmax = 3 * 4 * min(logits, chunk / 4) if self.machine.cards else 0
        return size * min(logits, 4 * chunk) + softmax  # two kept, the last, and the next

    @property
    def _has_kernel(self) -> bool:
        return bool(self.machine.cards) and self.model.size == 2

    def _tree_attention(self) -> list[float]:
        """What each layer's attention over a tree keeps per token. See `attention.py`."""
        if not self.model.mode.packed:
            return []
        sizes = []
        for (queries, shared, size), window, _ in self.model.attention:
            if self._has_kernel:  # queries, and up to two copies of keys and values
                sizes.append(2.0 * size * (queries + 2 * 2 * shared))
            else:  # in float32: queries, results, and each block's copy of what it sees, up to 1,024 tokens
                context = min(self.length, window or self.length)
                copies = min(1 + context / 128, 4) if context <= 1024 else 1 + 4 * 1024 / context
                copied_heads = queries if self.machine.cards else shared
                sizes.append(4.0 * size * (2 * queries + 2 * copies * copied_heads))
        return sizes

    def _copied_paths(self, budget: int) -> float:
        """The GPU's attention holds each sequence's whole path and its gradients, one layer at a time."""
        if not (self._has_kernel and self.model.mode.packed):
            return 0
        sequences = self.config.learner.groups_per_step * self.config.sampling.group_size
        paths = max(min(PATHS_PER_TOKEN * budget, sequences * self.length), self.length)
        every = (layer.heads for layer in self.model.attention)
        return paths * max((size * (12 * shared + 4 * queries) for queries, shared, size in every), default=0)


def on_device(parts: dict[str, int]) -> int:
    return sum(size for part, size in parts.items() if part != HOST_COPY)


def _whole(parts: dict[str, float]) -> dict[str, int]:
    return {part: int(size) for part, size in parts.items() if size}
