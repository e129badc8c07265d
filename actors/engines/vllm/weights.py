"""The three ways in which a version reaches vLLM: as a whole model, as an adapter, or merged."""

import json
from pathlib import Path
from typing import Any

import structlog
from safetensors import safe_open

from ..interface import WEIGHTS_FILE, EngineStart
from .support import LORA_RANKS, read_config, reason_to_merge

_LORA_SUFFIXES = (".lora_A.weight", ".lora_B.weight")


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: tuple(file.get_slice(name).get_shape()) for name in names}


class Weights:
    """The whole model is loaded again for each version."""

    lora_request: Any = None
    """What each request must carry."""

    def __init__(self, model_file: Path, rewritten_file: Path) -> None:
        self.model_file = model_file
        """The file that vLLM's model is loaded from."""
        self.arguments: dict[str, Any] = {}
        """Further engine arguments."""
        self._rewritten_file, self._shapes = rewritten_file, tensor_shapes(rewritten_file)

    def prepare(self) -> None:
        """What can be done for the next version while vLLM samples. If it fails, vLLM is as it was."""
        # vLLM only warns of a missing tensor, and fills part of a missing layer with rubbish.
        if changed := tensor_shapes(self._rewritten_file).items() ^ self._shapes.items():
            raise ValueError(f"the tensor {min(changed)[0]} is missing, new or of another shape")

    async def load(self, llm: Any) -> None:
        """Put the prepared version into vLLM, which is not sampling."""
        await llm.collective_rpc("load_rollstream_weights", args=(str(self.model_file),))


class Adapter(Weights):
    """The base stays, and only the adapter in vLLM's LoRA layers is replaced.

    Every version has the same LoRA id, so running requests go on with the new one.
    """

    def __init__(self, start: EngineStart, modules: set[str], rank: int) -> None:
        from vllm.lora.request import LoRARequest

        super().__init__(start.folder / WEIGHTS_FILE, _adapter_file(start))
        self.lora_request = LoRARequest("policy", 1, str(self._rewritten_file.parent))
        self.arguments = {
            "enable_lora": True,
            "max_loras": 1,
            "max_lora_rank": min(size for size in LORA_RANKS if size >= rank),
            # Other layers stay plain. Experts with a LoRA wrapper would get slower kernels.
            "lora_target_modules": sorted({module.rpartition(".")[2] for module in modules}),
        }

    async def load(self, llm: Any) -> None:
        request = self.lora_request
        arguments = (request.lora_name, request.lora_int_id, request.lora_path)
        attached: dict[str, int] = {}
        for layers in await llm.collective_rpc("load_rollstream_adapter", args=arguments):
            attached |= layers  # with pipeline parallelism, each worker has only some
        # vLLM passes over tensors whose names it does not know.
        if (count := sum(attached.values())) != len(self._shapes):
            raise ValueError(f"vLLM attached {count} of the adapter's {len(self._shapes)} tensors")


class MergedAdapter(Weights):
    """Each version is merged into a second file while vLLM samples, and then loaded as a whole model."""

    def __init__(self, start: EngineStart, reason: str) -> None:
        structlog.get_logger().info("the adapter is merged into the weights at each version", reason=reason)
        super().__init__(start.folder / "merged" / WEIGHTS_FILE, _adapter_file(start))
        self._start = start
        self.model_file.parent.mkdir(exist_ok=True)
        self.prepare()

    def prepare(self) -> None:
        from safetensors.torch import save_file

        from common.models.merging import merged_weights

        super().prepare()
        self.model_file.unlink(missing_ok=True)  # so that there is never room needed for two
        merged = merged_weights(self._start.folder, self._start.settings.config.model.code_options)
        save_file({name: tensor.contiguous() for name, tensor in merged}, self.model_file)


def choose_weights(start: EngineStart) -> Weights:
    if not (adapter := _adapter_file(start)).exists():
        return Weights(start.folder / WEIGHTS_FILE, start.folder / WEIGHTS_FILE)
    names = tensor_shapes(adapter).keys()
    if others := [name for name in names if not name.endswith(_LORA_SUFFIXES)]:
        return MergedAdapter(start, f"{others[0]} is not part of a linear layer's adapter")
    config = json.loads(adapter.with_name("adapter_config.json").read_bytes())
    rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    modules = {name.rsplit(".", 2)[0] for name in names}
    if reason := reason_to_merge(read_config(start), modules, rank):
        return MergedAdapter(start, reason)
    return Adapter(start, modules, rank)


def _adapter_file(start: EngineStart) -> Path:
    return start.folder / "adapter" / "adapter_model.safetensors"
