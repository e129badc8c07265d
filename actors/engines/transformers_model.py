"""Loading the transformers engine's model, and new weights into it."""

import itertools
from typing import Any

import structlog
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from .interface import WEIGHTS_FILE, EngineStart

_PASSED_OPTIONS = ("attn_implementation", "experts_implementation")


def load_model(start: EngineStart, device: torch.device) -> Any:
    logging.disable_progress_bar()
    model = _from_folder(start)
    # `from_pretrained` can leave tensors mapped to the file, which is about to be rewritten.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.to(device, copy=True)
    return model.eval().requires_grad_(False)


def read_weights(start: EngineStart, model: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Pair each of the model's tensors with its new value. Changes nothing, and raises if one is missing."""
    # Tied tensors count once, under their first name.
    targets: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        targets.setdefault(id(tensor), (name, tensor))
    values = load_file(start.folder / WEIGHTS_FILE)
    if {name: value.shape for name, value in values.items()} != {n: t.shape for n, t in targets.values()}:
        # The checkpoint's layout is not the model's, and only transformers knows the conversion.
        values = _from_folder(start).state_dict()
    return [(tensor, values[name]) for name, tensor in targets.values()]


def _from_folder(start: EngineStart) -> Any:
    given = start.settings.config.model
    options = given.code_options | {
        key: given.options[key] for key in _PASSED_OPTIONS if key in given.options
    }
    if options.get("attn_implementation") not in (None, "eager", "sdpa"):
        kernel = options.pop("attn_implementation")
        structlog.get_logger().info("sampling with sdpa, which takes a mask", attn_implementation=kernel)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        start.folder,
        dtype=getattr(torch, start.settings.dtype),
        local_files_only=not options["trust_remote_code"],
        output_loading_info=True,
        **options,
    )
    model, report = loaded
    for problem in ("missing", "unexpected"):
        if names := sorted(report[f"{problem}_keys"]):
            raise ValueError(f"{len(names)} {problem} tensors, such as {names[0]}")
    return model
