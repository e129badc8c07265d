"""The live weights under the names of a checkpoint, for the generators and for `from_pretrained`."""

import copy
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D

from common.errors import InputError

from .loading import adapted_layers
from .ranks import whole


class Exporter:
    """Made before the model is sharded. Afterwards every rank must read whatever one of them reads."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        state = model.state_dict(keep_vars=True)
        embedding = model.get_input_embeddings()
        owners = {id(tensor): name for name, tensor in reversed(state.items())}
        owners |= {id(m.weight): f"{name}.weight" for name, m in model.named_modules() if m is embedding}
        ignored = model._keys_to_ignore_on_save or ()
        self._names = [
            name
            for name, tensor in state.items()
            if owners[id(tensor)] == name and ".lora_" not in name and name not in ignored
        ]
        self._adapted = {
            self._renamed(f"{name}.weight", module.base_layer.weight): module
            for name, module in adapted_layers(model).items()
        }

    def base(self) -> Iterator[tuple[str, Tensor]]:
        """Copies of everything but the adapter, with one name for tied weights."""
        state = self._model.state_dict(keep_vars=True)
        # A conversion may join or split the tensors of a layer, so it gets a whole layer at a time.
        for _, names in groupby(self._names, key=lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
            layer = {name.replace(".base_layer.", "."): self._copy(state[name]) for name in names}
            for name, tensor in revert_weight_conversion(self._model, layer).items():
                is_part = tensor.untyped_storage().nbytes() != tensor.nbytes
                yield name, (tensor.clone() if is_part else tensor).contiguous()

    def adapter(self) -> Iterator[tuple[str, Tensor]]:
        """Copies of A and B, such that B @ A has the layout of the weight that they adapt."""
        for name, module in self._adapted.items():
            for suffix, factor in zip(("lora_A", "lora_B"), _factors(module), strict=True):
                yield f"{name}.{suffix}", factor.clone(memory_format=torch.contiguous_format)

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.base():
            if module := self._adapted.get(name):
                a, b = _factors(module)
                tensor = (tensor.float() + module.scaling["default"] * (b @ a)).to(self._dtype)
            yield name, tensor

    def save(self, folder: Path, tensors: dict[str, Tensor], tokenizer: Any) -> None:
        """As `save_pretrained`, which would record the master weights' dtype and edit the live config."""
        folder.mkdir(parents=True, exist_ok=True)
        config = copy.deepcopy(self._model.config)
        config.dtype = config.get_text_config().dtype = self._dtype
        config.architectures = [type(self._model).__name__]
        if self._model.is_remote_code():
            custom_object_save(self._model, folder, config=config)
        config.save_pretrained(folder)
        # Its own `save_pretrained` refuses settings that many published models have.
        self._model.generation_config.to_json_file(folder / "generation_config.json")
        tokenizer.save_pretrained(folder)
        save_torch_state_dict(tensors, folder, metadata={"format": "pt"})

    def _copy(self, tensor: Tensor) -> Tensor:
        return whole(tensor).to(self._dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    def _renamed(self, name: str, weight: Tensor) -> str:
        converted = revert_weight_conversion(self._model, {name: weight})
        if len(converted) != 1 or not torch.equal(next(iter(converted.values())), weight):
            raise InputError(
                f"model.lora.target_modules: '{name}' has another layout in this model's checkpoints, "
                "so generators could not merge its adapter; list other layers"
            )
        return str(next(iter(converted)))


def _factors(module: Any) -> tuple[Tensor, Tensor]:
    a, b = whole(module.lora_A["default"].weight), whole(module.lora_B["default"].weight)
    return (b.T, a.T) if isinstance(module.base_layer, Conv1D) else (a, b)
