"""A causal language model as a function from a micro-batch to its log-probs and entropies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from common.attention_shape import heads_of

from . import attention
from .head import Head
from .packing import MicroBatch


@dataclass(frozen=True)
class Route:
    """Which parts of the fast path a model takes."""

    packed: bool
    """Rows as a prefix tree, not padded."""
    chunked: bool
    """Our head, not the model's own logits."""


class Network(nn.Module):
    """All computation is inside `forward`, because a sharded model has whole weights only there."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.text_config = model.config.get_text_config()
        self.route = Route(packed=False, chunked=False)
        self.checkpointing = False
        self._head = Head.of(self.text_config)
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
        self._weights = _weights_per_token(self.layers, self.text_config)

    def take(self, route: Route) -> None:
        self.route = route
        self.text_config._attn_implementation = attention.NAME if route.packed else self._own_attention

    def forward(self, batch: MicroBatch, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if not self.route.chunked:
            logits = self.model(input_ids=batch.input_ids, use_cache=False).logits.flatten(0, 1)
            logs = (logits[batch.sources].float() / batch.temperatures[:, None]).log_softmax(-1)
            entropy = -(logs.exp() * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(-1)
            return logs[batch.owners, batch.targets], entropy[batch.owners]
        options: dict[str, Any] = {}
        if batch.tree:
            options["position_ids"] = batch.positions[None]
            options["tree_attention"] = attention.TreeAttention(batch.tree, batch.input_ids.device, dtype)
        hidden = self.model.base_model(input_ids=batch.input_ids, use_cache=False, **options)[0]
        hidden = hidden.flatten(0, 1).index_select(0, batch.sources)
        return self._head(hidden, self.model.get_output_embeddings(), batch, dtype)

    def flops(self, batch: MicroBatch, *, backward: bool) -> float:
        """The products that a pass needs. Padding, shared tokens and recomputation do not count."""
        config, head = self.text_config, self.model.get_output_embeddings().weight
        heads = heads_of(config)
        width = heads.queries * heads.size
        attended = sum(batch.attended(window) for window in _windows(config, len(self.layers)))
        frozen, trained = (len(batch.positions) * count for count in self._weights)
        # A backward pass costs one product for the inputs' gradient, and one for a trained weight's.
        products = frozen * (1 + backward) + (trained + 2 * width * attended) * (1 + 2 * backward)
        products += len(batch.sources) * head.numel() * (1 + backward * (1 + head.requires_grad))
        return 2.0 * float(products)

    def _run_layer(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)
        return forward(*arguments, **options)


def _weights_per_token(layers: list[Any], config: Any) -> tuple[float, float]:
    """How many frozen and how many trained weights a token is multiplied with."""
    counts = [0.0, 0.0]
    for name, weight in nn.ModuleList(layers).named_parameters():
        if weight.ndim == 3 and "experts" in name:
            counts[weight.requires_grad] += weight[0].numel() * getattr(config, "num_experts_per_tok", 1)
        elif weight.ndim > 1:
            counts[weight.requires_grad] += weight.numel()
    return counts[0], counts[1]


def _windows(config: Any, layers: int) -> list[int | None]:
    """The window of each layer that attends."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    windows = {"full_attention": None, "sliding_attention": window}
    return [windows[kind] for kind in kinds if kind in windows]
