"""A causal language model as a function from a micro-batch to its log-probs and entropies."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from common.images.inputs import ImageInputs, ImageTable
from common.images.processor import Processor
from common.images.vision import Vision
from common.models.loading import trains_tower, vision_names

from . import attention
from .flops import FlopCounter
from .head import Head, only_kept
from .images import ImageAttention
from .packing import MicroBatch


class ForwardMode(NamedTuple):
    """Which parts of the fast path a model takes."""

    packed: bool
    """Sequences are packed as a prefix tree, instead of padded."""
    chunked: bool
    """Log-probs come from the chunked head in `head.py`, instead of the model's full logits."""


FAST, PADDED, OWN_LOGITS = ForwardMode(True, True), ForwardMode(False, True), ForwardMode(False, False)


class Network(nn.Module):
    """All computation is inside `forward`, because a sharded model has whole weights only there."""

    def __init__(self, model: Any, processor: Processor | None = None) -> None:
        super().__init__()
        self.model = model
        self.text_config = model.config.get_text_config()
        self.mode = OWN_LOGITS
        self.checkpointing = False
        self._head = Head(self.text_config)
        self._own_attention = self.text_config._attn_implementation
        names = model._no_split_modules or ()
        self.layers = [
            module
            for module in model.get_decoder().modules()
            if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in names
        ]
        # The checkpointing of transformers works only in training mode, which would turn dropout on.
        for layer in self.layers:
            layer.forward = partial(self._run_layer, layer.forward)
        self.flops = FlopCounter(model, self.layers)
        self.vision = Vision(model, processor, caches=not trains_tower(model)) if processor else None
        # A tower has many patches for each token of the prompt, so it is always checkpointed.
        for layer in map(model.get_submodule, vision_names(model) if processor else ()):
            if isinstance(layer, GradientCheckpointingLayer) and any(
                p.requires_grad for p in layer.parameters()
            ):
                layer.forward = partial(_recomputed, layer.forward)

    def set_mode(self, mode: ForwardMode) -> None:
        self.mode = mode
        self.text_config._attn_implementation = attention.NAME if mode.packed else self._own_attention

    def forward(
        self, batch: MicroBatch, dtype: torch.dtype, table: ImageTable | None = None
    ) -> tuple[Tensor, Tensor]:
        """`table` has the images that the batch's negative ids stand for."""
        images = table.inputs(batch.input_ids, batch.tree.paths if batch.tree else None) if table else None
        if not self.mode.chunked:
            logits = _call(self.model, batch, images).logits.flatten(0, 1)
            logs = only_kept(logits[batch.sources].float() / batch.temperatures[:, None], batch).log_softmax(
                -1
            )
            entropy = -(logs.exp() * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(-1)
            return logs[batch.owners, batch.targets], entropy[batch.owners]
        options: dict[str, Any] = {}
        if batch.tree:
            options["position_ids"] = batch.positions[None]
            given = batch.tree, batch.input_ids.device, dtype
            options["tree_attention"] = (
                ImageAttention(*given, images)
                if images and images.vision.both_ways
                else attention.TreeAttention(*given)
            )
        hidden = _call(self.model.base_model, batch, images, **options)[0]
        hidden = hidden.flatten(0, 1).index_select(0, batch.sources)
        return self._head(hidden, self.model.get_output_embeddings(), batch, dtype)

    def _run_layer(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self.checkpointing:
            return _recomputed(forward, *arguments, **options)
        return forward(*arguments, **options)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if torch.is_grad_enabled():
        return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)
    return forward(*arguments, **options)


def _call(module: Any, batch: MicroBatch, images: ImageInputs | None, **options: Any) -> Any:
    if images:
        return images.call(module, own_masks=not batch.tree, use_cache=False, **options)
    return module(input_ids=batch.input_ids, use_cache=False, **options)
