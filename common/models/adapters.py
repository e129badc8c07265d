"""LoRA adapters, made by peft and run unmerged by both the learner and the transformers engine."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import structlog
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..config.model import ALL_LINEAR, PEFT_DEFAULT, LoraConfig
from ..errors import InputError, first_line
from ..weights.format import ADAPTER_FILE, ADAPTER_PREFIX
from .loading import tower_names, untie, vision_names

NAME = "default"
"""peft's name for a model's only adapter."""

# These subclass `nn.Linear`, but compute something else.
_NOT_LINEAR = re.compile("Router|Grouped")
# Options of a saved adapter under which its effect is not simply scale × B @ A.
_OTHER_METHODS = ("use_dora", "lora_bias", "trainable_token_indices", "layer_replication")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def add_adapter(model: Any, lora: LoraConfig, revision: str | None = None, *, on_tower: bool = False) -> Any:
    """Freeze the model and add the run's adapter in place, in float32. Returns peft's config of it.

    `revision` is that of a saved adapter on the hub. With `on_tower`, a new one covers the vision tower too.
    """
    saved = lora.adapter
    setting = "model.lora.adapter" if saved else "model.lora.target_modules"
    try:
        given = _saved_config(saved, revision) if saved else _new_config(model, lora, on_tower)
        wrapper = _attach(model, given)
        if saved and model.device.type != "meta":
            _load_saved(wrapper, saved, revision)
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{setting}: {first_line(error)}") from None
    config = wrapper.peft_config[NAME]
    # By full name, since peft takes a short one such as `down_proj` to mean a model's experts too.
    layers = adapted_layers(model).items()
    config.target_modules = {name for name, layer in layers if not is_on_parameter(layer)}
    config.exclude_modules = None
    return config


def config_file(config: Any) -> bytes:
    """The content of `adapter_config.json`."""
    return json.dumps(config.to_dict() | {"inference_mode": True}, default=sorted, indent=2).encode()


def load_adapter(model: Any, folder: Path) -> None:
    """Add an adapter that the learner published, with the weights that its folder holds now."""
    import peft  # Slow to import, and only LoRA needs it.

    _attach(model, peft.LoraConfig.from_pretrained(str(folder)))
    for weight, value in read_adapter(model, folder):
        weight.data.copy_(value)


def read_adapter(model: Any, folder: Path) -> list[tuple[Tensor, Tensor]]:
    """Each of the adapter's weights, paired with its value in the folder. Changes nothing."""
    weights, values = adapter_weights(model), load_file(folder / ADAPTER_FILE)
    if odd := {(n, w.shape) for n, w in weights.items()} ^ {(n, v.shape) for n, v in values.items()}:
        raise ValueError(f"the adapter's tensor {min(odd)[0]} is missing, unknown or of another shape")
    return [(weight, values[name]) for name, weight in weights.items()]


def adapter_weights(model: Any) -> dict[str, Tensor]:
    """The adapter's parameters, under the names that peft gives them in a file."""
    return {
        ADAPTER_PREFIX + re.sub(rf"(\.modules_to_save)?\.{NAME}(?=\.)", "", name): weight
        for name, weight in model.named_parameters()
        if belongs_to_adapter(name)
    }


def belongs_to_adapter(name: str) -> bool:
    return ".lora_" in name or ".modules_to_save." in name


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if "base_layer" in module._modules}


def is_on_parameter(layer: Any) -> bool:
    """Whether it adapts a bare parameter, such as a stack of experts, which has no output to add to."""
    return "parameter_name" in vars(layer)


def _new_config(model: Any, lora: LoraConfig, on_tower: bool) -> Any:
    import peft

    towers, head = set(tower_names(model)), model.get_output_embeddings()
    towers -= set(vision_names(model) if on_tower else ())
    targets = lora.target_modules
    if targets == ALL_LINEAR:
        # Mamba's kernels read the weight of `out_proj` directly, so peft refuses it there.
        skipped = ("out_proj",) if re.search("mamba|falcon_h1|nemotron_h", model.config.model_type) else ()
        linear = (name for name, each in model.named_modules() if _is_linear(each) and each is not head)
        targets = [n for n in linear if not (n in towers or n.endswith(skipped) or _is_router(model, n))]
    return peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        use_rslora=lora.use_rslora,
        target_modules=None if targets == PEFT_DEFAULT else targets,
        exclude_modules=sorted(towers) or None,
        target_parameters=lora.target_parameters or None,
        modules_to_save=list(lora.modules_to_save) or None,
        rank_pattern=dict(lora.rank_pattern),
        alpha_pattern=dict(lora.alpha_pattern),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )


def _saved_config(adapter: str, revision: str | None) -> Any:
    import peft

    config: Any = peft.PeftConfig.from_pretrained(adapter, revision=revision)
    if not isinstance(config, peft.LoraConfig):
        raise ValueError(f"'{adapter}' is a {config.peft_type.value} adapter, not LoRA")
    others = [option for option in _OTHER_METHODS if getattr(config, option)]
    others += ["bias"] * (config.bias != "none")
    others += ["init_lora_weights"] * (config.init_lora_weights not in _PLAIN_INITS)
    if others:
        raise ValueError(f"'{adapter}' sets {others[0]}, which is not plain LoRA; merge it into the model")
    if config.lora_dropout:
        structlog.get_logger().info("the adapter trains without its dropout, which sampling cannot repeat")
    config.lora_dropout, config.inference_mode, config.task_type = 0.0, False, "CAUSAL_LM"
    return config


def _load_saved(wrapper: Any, adapter: str, revision: str | None) -> None:
    """Load a saved adapter, or raise. peft would only warn of tensors that do not fit, and skip them."""
    # An adapter may have been made on the whole of a multimodal checkpoint, of which this is the text part.
    is_text_part = not any(".language_model." in name for name, _ in wrapper.named_modules())
    names = {r"^model\.language_model\.": "model."} if is_text_part else None
    options = {"is_trainable": True, "torch_device": "cpu", "revision": revision, "key_mapping": names}
    report = wrapper.load_adapter(adapter, NAME, **options)
    if odd := [*report.missing_keys, *report.unexpected_keys]:
        raise ValueError(f"'{adapter}' does not fit model.name: {len(odd)} tensors differ, such as {odd[0]}")


def _attach(model: Any, config: Any) -> Any:
    import peft

    head = model.get_output_embeddings()
    config.base_model_name_or_path = None  # or peft warns that a generator's folder has another name
    wrapper = peft.get_peft_model(model, config).eval()
    for name, layer in adapted_layers(model).items():
        if is_on_parameter(layer):
            continue
        if layer.base_layer is head or not _is_linear(layer.base_layer) or layer.lora_variant:
            raise ValueError(
                f"'{name}' cannot have an adapter; list linear layers other than the output layer, such as "
                "[q_proj, v_proj], and train others whole with model.lora.modules_to_save"
            )
        layer.add_product = partial(_add_product, layer.base_layer)
        layer.forward = partial(_forward, layer)
    for weight in adapter_weights(model).values():
        weight.data = weight.data.float()
    _untie_if_trained_apart(model, head)
    return wrapper


def _untie_if_trained_apart(model: Any, head: Any) -> None:
    """peft trains a copy of each module in `modules_to_save`, which ends a tie of head and embedding."""
    embedding = model.get_input_embeddings()
    was_tied = head.weight is getattr(embedding, "original_module", embedding).weight
    if was_tied and model.get_output_embeddings().weight is not embedding.weight:
        head.weight = nn.Parameter(head.weight.data, requires_grad=False)
        untie(model.config)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D) and not _NOT_LINEAR.search(type(module).__name__)


def _is_router(model: Any, name: str) -> bool:
    parent, _, last = name.rpartition(".")
    return "router" in name.split(".") or (last == "gate" and hasattr(model.get_submodule(parent), "experts"))


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    """Wx + scale × BAx, with the sum formed inside the matrix product, before it is rounded.

    peft adds BAx to a Wx that is already in bfloat16. Early in training BAx is far below the
    precision of that, so nearly all of it would be rounded away.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    low_rank = layer.lora_B[NAME](layer.lora_A[NAME](rows) * layer.scaling[NAME])
    outputs: Tensor = layer.add_product(low_rank, rows)
    if (bias := layer.base_layer.bias) is not None:
        outputs = outputs + bias.to(outputs.dtype)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _add_product(base: Any, term: Tensor, rows: Tensor) -> Tensor:
    return torch.addmm(term, rows, base.weight if isinstance(base, Conv1D) else base.weight.T)
