"""Starting vLLM: its version, environment and arguments, and the processes that it leaves."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import structlog

from common.attention_shape import cache_values
from common.config.fields import suggestion
from common.errors import InputError, RunError

from ..gpu_claim import memory_share
from .interface import EngineStart
from .vllm_warnings import silence_harmless_warnings

_OLDEST, _NEWEST = (0, 32), (0, 35)
_CPU_COMPLETIONS, _GPU_COMPLETIONS = 128, 256
_CPU_BLOCK = 32  # a group shares its prompt in whole blocks, and this is the smallest fast one
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # left to itself, every replica pins the same cores
    # Every healthy start and end of vLLM's children gives these.
    "PYTHONWARNINGS": "ignore:resource_tracker:UserWarning,ignore:`torch.distributed.reduce_op:FutureWarning",
}


class VllmProcess:
    """vLLM's `AsyncLLM`, whose processes end when this one does, however that happens."""

    llm: Any = None
    device: str
    capacity: int

    def __init__(self) -> None:
        script = Path(__file__).with_name("reaper.py")
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", script], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    async def launch(self, start: EngineStart) -> None:
        assert self._reaper.stdin
        known = set(multiprocessing.active_children())
        building = asyncio.ensure_future(asyncio.to_thread(self._build, start))
        while not building.done():
            await asyncio.wait([building], timeout=0.05)
            for child in set(multiprocessing.active_children()) - known:
                known.add(child)
                if child.name.startswith("EngineCore"):
                    self._reaper.stdin.write(f"{child.pid}\n".encode())
        building.result()

    def end(self) -> None:
        try:
            if self.llm is not None:
                self.llm.shutdown(timeout=2)
                self.llm.shutdown = lambda: None  # its finaliser would try again, and fail, as Python exits
        finally:
            self._reaper.communicate()

    def _build(self, start: EngineStart) -> None:
        _check_vision_tower(start.folder)
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork would keep the reaper's pipe open
        silence_harmless_warnings()
        import vllm

        check_version(vllm.__version__)
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.platforms import current_platform
        from vllm.v1.engine.async_llm import AsyncLLM

        self.device = current_platform.device_type
        if not self.device:
            raise InputError(
                "generator.engine: this build of vLLM finds no device that it can use; "
                "set generator.engine=transformers, or run `make vllm-cpu`"
            )
        generator = start.settings.config.generator
        known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
        for key in generator.vllm:
            if key not in known:
                hint = suggestion(key, known, otherwise="see vLLM's list of engine arguments")
                raise InputError(f"generator.vllm: unknown key '{key}'; {hint}")
        on_cpu = self.device == "cpu"
        self.capacity = generator.max_completions or (_CPU_COMPLETIONS if on_cpu else _GPU_COMPLETIONS)
        try:
            arguments = engine_arguments(start, self.device, self.capacity)
            with _for_children(_cpu_environment(arguments) if on_cpu else {}):
                self.llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
        except (ValueError, TypeError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"vLLM refuses the model or generator.vllm: {cause:.600}") from error
        except Exception as error:
            raise RunError(f"vLLM did not start, and its log above says why: {error}") from error


def check_version(version: str) -> None:
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    supported = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    if release < _OLDEST:
        raise InputError(
            f"generator.engine: vLLM {version} is installed, and Rollstream needs {supported}; "
            "upgrade it, or set generator.engine=transformers"
        )
    if release > _NEWEST:
        structlog.get_logger().warning("vllm is newer than supported", version=version, supported=supported)


def _check_vision_tower(folder: Path) -> None:
    has_tower = "vision_config" in json.loads((folder / "config.json").read_bytes())
    if has_tower and not importlib.util.find_spec("torchvision"):
        raise InputError(
            "generator.engine: vLLM needs torchvision for a model with a vision tower, even to sample text; "
            "install a build of it that fits this torch or, unless the model has linear attention, "
            "set generator.engine=transformers"
        )


def engine_arguments(start: EngineStart, device: str, capacity: int) -> dict[str, Any]:
    """Our defaults, then the user's options, then what must be so."""
    settings = start.settings
    defaults: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "language_model_only": True,  # or a vision tower would want its processor's files, and memory
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    options = settings.config.generator.vllm
    if device == "cpu":  # on a GPU, vLLM compiles and uses CUDA graphs, whose storage a reload keeps
        defaults |= {"enforce_eager": True, "block_size": _CPU_BLOCK}
        if "gpu_memory_utilization" not in options:  # on a CPU, that is a share of the RAM
            defaults["kv_cache_memory_bytes"] = _cpu_cache_bytes(start, capacity)
    else:
        defaults["gpu_memory_utilization"] = memory_share()
    return {
        **defaults,
        **options,
        "model": str(start.folder),
        "dtype": settings.dtype,
        **settings.config.model.code_options,
        "max_model_len": settings.context_length,
        "max_num_seqs": capacity,
        "seed": start.seed % 2**32,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "worker_extension_cls": f"{__package__}.vllm_worker.WeightLoader",
    }


def _cpu_cache_bytes(start: EngineStart, capacity: int) -> int:
    """Room for every completion and one prompt per group, within a quarter of the free memory."""
    from transformers import AutoConfig

    settings = start.settings
    config = AutoConfig.from_pretrained(start.folder, **settings.config.model.code_options).get_text_config()
    per_token = cache_values(config) * (4 if settings.dtype == "float32" else 2)
    prompts = capacity // settings.config.sampling.group_size + 2
    tokens = prompts * settings.context_length + capacity * (
        settings.config.longest_completion + 2 * _CPU_BLOCK
    )
    return int(min(max(tokens * per_token, 2**27), psutil.virtual_memory().available // 4))


def _cpu_environment(arguments: dict[str, Any]) -> dict[str, str]:
    # Every healthy start warns of its NUMA policy, and that it has no Triton.
    variables = {"TORCH_CPP_LOG_LEVEL": "ERROR", "TORCH_LOGS": "-torch._library.triton"}
    if os.environ["VLLM_CPU_OMP_THREADS_BIND"] == "nobind":
        # The worker then stays in the core's process. Two processes would wait for each other by spinning,
        # and vLLM wants the second only to bind threads.
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if arguments["enforce_eager"]:
        variables["TORCH_COMPILE_DISABLE"] = "1"  # or the first request waits for a C++ compiler
    return variables


@contextlib.contextmanager
def _for_children(defaults: dict[str, str]) -> Iterator[None]:
    """These variables, and vLLM's additions to `LD_PRELOAD`, reach vLLM's children and no later ones."""
    before = {name: os.environ.get(name) for name in (*defaults, "LD_PRELOAD")}
    for name, default in defaults.items():
        os.environ.setdefault(name, default)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
