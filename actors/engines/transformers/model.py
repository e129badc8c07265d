"""Loading the transformers engine's model, and new weights into it."""

import itertools
from typing import Any

import structlog
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from actors.engines.interface import EngineStart
from common.models import adapters, loading
from common.models.checkpoint_names import base_names
from common.models.merging import merge
from common.weights.format import ADAPTER_FOLDER, WEIGHTS_FILE

log = structlog.get_logger()


def load_model(start: EngineStart, device: torch.device) -> Any:
    """With LoRA, the adapter runs beside the base weights, unless `why_merged` gives a reason."""
    model = load_unmerged(start)
    for weight in adapters.adapter_weights(model).values():
        weight.data = weight.data.to(getattr(torch, start.settings.dtype))  # as the learner's autocast does
    if reason := why_merged(model):
        log.warning("the adapter is merged into the weights at each version, which is slower", reason=reason)
        model = _base(start)
    # `from_pretrained` can leave tensors mapped to the file, which is about to be rewritten.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.to(device, copy=True)
    model.requires_grad_(False)
    for tensor, value in read_weights(start, model) if reason else ():
        tensor.copy_(value)
    return model


def load_unmerged(start: EngineStart) -> Any:
    """The model in the generator's folder, on the CPU, with its adapter if it has one."""
    model = _base(start)
    if start.settings.adapter_config:
        adapters.load_adapter(model, start.folder / ADAPTER_FOLDER)
    return model


def why_merged(model: Any) -> str | None:
    if any(map(adapters.is_on_parameter, adapters.adapted_layers(model).values())):
        return "it adapts bare parameters, which peft would merge anew for every token"
    return None


def read_weights(start: EngineStart, model: Any) -> list[tuple[Tensor, Tensor]]:
    """Each tensor that training changes, with its new value. Changes nothing; raises if one is missing."""
    if adapters.adapter_weights(model):
        return adapters.read_adapter(model, start.folder / ADAPTER_FOLDER)
    state = model.state_dict(keep_vars=True)
    targets = {name: state[name] for name in base_names(model)}
    if start.settings.adapter_config:
        source = load_unmerged(start)
        values = dict(merge(source, base_names(source)))
    else:
        values = load_file(start.folder / WEIGHTS_FILE)
    if {name: value.shape for name, value in values.items()} != {n: t.shape for n, t in targets.items()}:
        assert not start.settings.adapter_config
        # The checkpoint's layout is not the model's, and only transformers knows the conversion.
        values = _base(start).state_dict()
    return [(tensor, values[name]) for name, tensor in targets.items()]


def _base(start: EngineStart) -> Any:
    settings = start.settings
    code_options, kernels = settings.config.model.code_options, settings.config.model.kernel_options
    if kernels.get("attn_implementation") not in (None, "eager", "sdpa"):
        kernel = kernels.pop("attn_implementation")
        log.debug("sampling with the model's own attention, which takes a mask", attn_implementation=kernel)
    where = code_options | {"local_files_only": not code_options["trust_remote_code"]}
    config = AutoConfig.from_pretrained(start.folder, **where)
    dtype = getattr(torch, settings.dtype)
    model = loading.load_model(
        start.folder,
        config,
        dtype,
        strict=not start.frozen,
        images=settings.config.images.wanted,
        **where,
        **kernels,
    )
    loading.fix_rotary_frequencies(model, settings.config.longest_sequence)
    return model
