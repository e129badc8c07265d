"""Which path the learner and the generators will take for a model, worked out without its weights."""

import importlib.util
from typing import Any

from actors.engines.interface import UnsupportedModel
from actors.engines.transformers.model import why_merged
from actors.engines.vllm import support
from common.config import Config
from common.models.adapters import adapter_weights
from common.models.layers import why_not_packable
from learner.policy.loading import skeleton
from learner.policy.model_info import ModelInfo
from learner.policy.selfcheck import expected_mode


def planned_paths(config: Config, info: ModelInfo) -> dict[str, str]:
    """A sentence for each role. Raises `InputError` if the chosen engine cannot run the model."""
    model = skeleton(config, info)
    paths = {"learner": _path(expected_mode(model)[1])}
    return paths | {"generator": _generator(config, info, model)} if config.samples else paths


def _generator(config: Config, info: ModelInfo, model: Any) -> str:
    engine, has_vllm = config.generator.engine, importlib.util.find_spec("vllm") is not None
    if engine == "vllm" and not has_vllm:
        return "vLLM, which is not installed here, so its path is unknown."
    instead, shapes = "", {name: weight.shape for name, weight in adapter_weights(model).items()}
    if engine != "transformers" and has_vllm:
        try:
            path, merged = support.planned_path(config, info.config, shapes)
            return path + _adapter(merged) if shapes else path
        except UnsupportedModel as error:
            if engine == "vllm":
                raise
            instead = f"{error.reason}, so "
    path = f"{instead}the transformers engine, on {_path(why_not_packable(model))}"
    return path + _adapter(why_merged(model)) if shapes else path


def _adapter(why_merged: str | None) -> str:
    return f" The adapter is merged, because {why_merged}." if why_merged else " The adapter runs unmerged."


def _path(reason: str | None) -> str:
    if reason:
        return f"the plain path, because {reason}."
    return "the fast path, unless a probe of the weights at the start shows that it is not exact."
