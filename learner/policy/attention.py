"""Attention over sequences packed as a prefix tree, so that a shared prompt is computed once.

It is registered with transformers, and its memory is linear in the tokens.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from .packing import Tree

NAME = "rollstream_tree"
_BLOCK_SIZES = (64, 512)
"""The fewest and most queries in one SDPA call. Short contexts get small blocks, which waste less."""
_LONG_CONTEXT = 1024
"""Past this many keys, a block keeps neither keys nor mask for the backward pass."""
_GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
"""The kernel always takes fewer key heads than query heads. torch 2.11 has no flag to allow it."""

Block = tuple[int, int, Tensor, Tensor | None]
"""Where some queries start and stop, the keys that any of them sees, and their mask if it is kept."""


class UnsupportedError(Exception):
    """The model asks for something that attention over a tree does not do."""


class TreeAttention:
    """One micro-batch's attention. What depends on the tree alone is made once, for all layers."""

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        self._tree, self._device = tree, device
        # A CPU attends to short blocks twice as fast in float32 as in bfloat16.
        self._dtype = torch.float32 if device.type == "cpu" else dtype
        self._tensor = partial(torch.as_tensor, device=device)
        self._ends, self._positions = self._tensor(tree.ends), self._tensor(tree.positions)
        self._blocks: dict[int | None, list[Block]] = {}
        self.windows: list[int | None] = []
        """The sliding window of each call so far."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """From (1, heads, tokens, size) to (1, tokens, heads, size)."""
        self.windows.append(window)
        fits = has_kernel(self._device, self._dtype) and kernel_takes(query.shape[-1], value.shape[-1])
        attend = self.by_kernel if fits else self.by_blocks
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        with torch.autocast(self._device.type, enabled=False):
            return attend(query.to(self._dtype), key, value, scale, window)[None].to(value.dtype)

    def by_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Each block of queries attends to itself and its ancestors. All are (tokens, heads, size)."""
        if window not in self._blocks:
            self._blocks[window] = self._cut(window)
        return self._attend(self._blocks[window], query, key, value, scale, window)

    def _attend(
        self, blocks: list[Block], query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        def attend(query: Tensor, key: Tensor, value: Tensor, start: int, seen: Tensor, mask: Any) -> Tensor:
            if mask is None:
                mask = self._mask(start, start + len(query), seen, window)
            inputs = (query, self._gather(key, seen), self._gather(value, seen))
            query, key, value = (tensor.transpose(0, 1)[None] for tensor in inputs)
            if query.is_cuda:  # Given a mask and fewer key heads, CUDA would build the whole score matrix.
                key, value = (
                    each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value)
                )
            output = scaled_dot_product_attention(
                query, key, value, mask, scale=scale, enable_gqa=not query.is_cuda
            )
            return output[0].transpose(0, 1)

        queries = query.split([stop - start for start, stop, _, _ in blocks])
        key, value = key.float(), value.float()
        outputs = [
            _call(attend, part, key, value, start, seen, mask, recompute=mask is None)
            for part, (start, _, seen, mask) in zip(queries, blocks, strict=True)
        ]
        return torch.cat(outputs)

    def by_kernel(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Flash attention: each sequence's new tokens attend to its whole path, aligned at the end."""
        seen, bounds = self._segments

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Any:
            key, value = self._gather(key.float(), seen), self._gather(value.float(), seen)
            reach = (-1 if window is None else window - 1, 0)
            return varlen_attn(
                query.contiguous(), key, value, *bounds, scale=scale, window_size=reach, **_GROUPED_QUERIES
            )

        return _call(attend, query, key, value, recompute=len(seen) > 2 * len(query))

    @cached_property
    def _segments(self) -> tuple[Tensor, tuple[Tensor, Tensor, int, int]]:
        added = [count for count in self._tree.added if count]
        paths = [path for path, count in zip(self._tree.paths, self._tree.added, strict=True) if count]
        lengths = [len(path) for path in paths]
        queries, keys = (self._tensor(np.cumsum([0, *sizes], dtype=np.int32)) for sizes in (added, lengths))
        return self._tensor(np.concatenate(paths)), (queries, keys, max(added), max(lengths))

    def _cut(self, window: int | None) -> list[Block]:
        ends, positions = self._tree.ends, self._tree.positions
        blocks, start = [], 0
        while start < len(ends):
            context = min(positions[start], window or positions[start])
            stop = min(start + int(np.clip(context // 3, *_BLOCK_SIZES)), len(ends))
            visible = ends[:stop] > start
            if window is not None:
                visible &= positions[:stop] > positions[start:stop].min() - window
            seen = self._tensor(np.flatnonzero(visible))
            mask = None if context > _LONG_CONTEXT else self._mask(start, stop, seen, window)
            blocks.append((start, stop, seen, mask))
            start = stop
        return blocks

    def _mask(self, start: int, stop: int, seen: Tensor, window: int | None) -> Tensor:
        queries = torch.arange(start, stop, device=self._device)[:, None]
        hidden = (seen > queries) | (self._ends[seen] <= queries)
        if window is not None:
            hidden |= self._positions[seen] <= self._positions[queries] - window
        return torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)

    def _gather(self, states: Tensor, seen: Tensor) -> Tensor:
        # The states come in float32, so that a shared token's many gradients add up without loss.
        return states.index_select(0, seen).to(self._dtype)


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def kernel_takes(key_size: int, value_size: int) -> bool:
    """Flash attention's limits on a head. Gemma 4's global layers and latent attention are beyond them."""
    return key_size == value_size and key_size <= 256 and key_size % 8 == 0


def _call(function: Callable[..., Tensor], *arguments: Any, recompute: bool) -> Tensor:
    if recompute and torch.is_grad_enabled():
        output: Tensor = checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
        return output
    return function(*arguments)


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    for name, meaning in (("softcap", "soft-capped"), ("s_aux", "sinks"), ("position_bias", "a bias")):
        if options.get(name) is not None:
            raise UnsupportedError(f"its attention is not plain: {meaning}")
    if attention_mask is not None or "tree_attention" not in options:
        raise UnsupportedError("its layers make their own mask, or do not pass arguments on")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return options["tree_attention"](query, key, value, scale, options.get("sliding_window")), None


AttentionInterface.register(NAME, _attention)
