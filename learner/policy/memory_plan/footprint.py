"""The sizes of a model that decide its memory, from its config alone."""

from typing import Any

import structlog
import torch

from common.attention_shape import attention_layers
from common.config import Config
from common.engine_memory import state_bytes
from common.errors import first_line
from common.images.tower_memory import tower_bytes
from common.models.loading import trains_tower
from learner.policy.model_info import ModelInfo

from ..loading import skeleton
from ..network import ForwardMode, Network
from ..selfcheck import expected_mode
from .trace import Growth, Trace, trace

log = structlog.get_logger()


class Footprint:
    """Counts are of parameters, unless they say otherwise. Measuring them spoils the skeleton `model`."""

    def __init__(
        self, model: Any, dtype: torch.dtype, sharded: bool, mode: ForwardMode | None, images: bool = False
    ) -> None:
        for weight in model.parameters():  # They get the types that they have during a pass.
            weight.data = weight.data.to(torch.float32 if weight.requires_grad and not sharded else dtype)
        self.text_config, layers = model.config.get_text_config(), Network(model).layers
        self.mode = mode or expected_mode(model)[0]
        self.size = dtype.itemsize
        """Bytes of one value in the type that the model computes in."""
        self.frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
        self.trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.layers: list[int] = [sum(weight.numel() for weight in layer.parameters()) for layer in layers]
        self.largest_weight: int = max(weight.numel() for weight in model.parameters())
        head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
        linear = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
        self.linear = sum(weight.numel() for weight in linear if weight is not embedding)
        """In linear layers, except a tied head. A reference model stores these in the compute dtype."""
        self.embedding: int = embedding.numel()
        self.vocabulary: int = head.shape[0]
        self.head: int = head.numel()
        self.trains_head: bool = head.requires_grad
        self.attention = attention_layers(self.text_config)
        self.state = state_bytes(self.text_config)
        """Bytes that one sequence keeps in the recurrent layers."""
        self.tower = (
            tower_bytes(model.config, self.size, trained=trains_tower(model)) if images else (0.0, 0.0)
        )
        """For each token of an image: bytes while it is encoded, and bytes that are kept for the pass."""
        self.sampling_tower = sum(tower_bytes(model.config, self.size, trained=False)) if images else 0.0
        """Both together, in a generator."""
        self.trace = _guess(model, layers, dtype)
        if not model.is_remote_code():  # It might put a fake tensor in a cache that the real model reads.
            try:
                self.trace = trace(model, layers, dtype, packed=self.mode.packed)
            except Exception as error:  # Fake tensors fail where code reads their values, or calls a kernel.
                log.debug("activations are estimated by formula", reason=first_line(error))


_measured: dict[tuple[Any, ...], Footprint] = {}


def footprint(
    config: Config, info: ModelInfo, dtype: torch.dtype, *, sharded: bool, mode: ForwardMode | None = None
) -> Footprint:
    """Measure the model, once for each set of arguments. `mode` defaults to `expected_mode`."""
    if mode and (expected := footprint(config, info, dtype, sharded=sharded)).mode == mode:
        return expected
    model = config.model.model_dump_json(exclude={"name"})
    images = info.images.processor is not None, config.images.train_tower
    key = (model, info.config.to_json_string(), dtype, sharded, mode, images)
    if key not in _measured:
        with torch.random.fork_rng(devices=[]):
            _measured[key] = Footprint(skeleton(config, info), dtype, sharded, mode, images[0])
    return _measured[key]


def _guess(model: Any, layers: list[Any], dtype: torch.dtype) -> Trace:
    """Estimate the activations as those of a Llama whose MLP has four times the hidden size."""
    hidden, size = model.get_output_embeddings().weight.shape[1], dtype.itemsize
    count = len(layers) or getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    layer = hidden * (4 * 4 + size * (9 + 4 * 4))
    cast = sum(size * w.numel() for each in layers for w in each.parameters() if w.dtype != dtype)
    return Trace(
        Growth(cast, count * layer), Growth(0, layer), Growth(0, count * 4 * hidden), 4 * hidden * size
    )
