"""vLLM's engine arguments."""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from actors.engines.gpu_claim import memory_share
from common.config.sampling import MAX_TOP_K
from common.engine_memory import GPU_COMPLETIONS, state_bytes

from ..interface import EngineStart
from . import LOAD_FORMAT
from .cache_size import CPU_BLOCK, cpu_cache_bytes, gpu_cache_bytes, most_completions
from .images import image_arguments
from .support import read_config

_CPU_COMPLETIONS = 128
_CACHE_SIZES = {"gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"}


class Card(NamedTuple):
    """What vLLM knows of the GPU before it starts."""

    memory: int | None
    """Bytes, or None where the driver does not tell, as with MIG or unified memory."""
    batched_tokens: int
    """Tokens per step, as vLLM chooses them for offline work on this card."""


def read_card() -> Card:
    """It asks NVML, so this process gets no CUDA context."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    batched_tokens = EngineArgs.get_batch_defaults(1)[0][UsageContext.LLM_CLASS]
    try:
        return Card(current_platform.get_device_total_memory(), batched_tokens)
    except Exception:  # each vendor's library has its own errors
        return Card(None, batched_tokens)


def engine_arguments(start: EngineStart, weights_file: Path, card: Card | None) -> dict[str, Any]:
    """Our defaults, overridden by the user's options, then the fixed ones. `card` is None on a CPU."""
    settings, generator = start.settings, start.settings.config.generator
    images = settings.config.images
    capacity = generator.max_completions or (GPU_COMPLETIONS if card else _CPU_COMPLETIONS)
    arguments: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "language_model_only": True,  # or a vision tower would want its processor's files, and memory
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        **(_gpu_defaults(start, card, capacity) if card else _cpu_defaults(start, capacity)),
        **(image_arguments(images) if images.wanted else {}),
        **generator.vllm,
    }
    if card and not generator.max_completions and (cache := arguments.get("kv_cache_memory_bytes")):
        capacity = int(min(capacity, most_completions(start, cache)))
    names = settings.files if images.wanted else ["config.json"]
    return {
        **arguments,
        "model": str(start.folder if arguments.get("enforce_eager") else _stable_copy(start.folder, names)),
        "load_format": LOAD_FORMAT,
        "model_loader_extra_config": {"file": str(weights_file)},
        "dtype": settings.dtype,
        **settings.config.model.code_options,
        "max_model_len": settings.context_length,
        "max_num_seqs": capacity,
        "seed": start.seed % 2**32,
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": MAX_TOP_K,
        "generation_config": "vllm",
        "worker_extension_cls": f"{__package__}.worker.WeightLoader",
    }


def _cpu_defaults(start: EngineStart, capacity: int) -> dict[str, Any]:
    defaults: dict[str, Any] = {"enforce_eager": True, "block_size": CPU_BLOCK}
    if state_bytes(read_config(start)):  # a CPU's scan cannot save the state at the end of a prefix
        defaults["enable_prefix_caching"] = False
    if "gpu_memory_utilization" not in start.settings.config.generator.vllm:  # there, a share of the RAM
        defaults["kv_cache_memory_bytes"] = cpu_cache_bytes(start, capacity)
    return defaults


def _gpu_defaults(start: EngineStart, card: Card, capacity: int) -> dict[str, Any]:
    """vLLM is left to compile and to use CUDA graphs, whose storage a reload keeps."""
    options, context = start.settings.config.generator.vllm, start.settings.context_length
    least = max(capacity, 0 if options.get("enable_chunked_prefill", True) else context)
    usual = min(max(card.batched_tokens, least), capacity * context)
    batched = options.get("max_num_batched_tokens") or usual
    defaults: dict[str, Any] = {"gpu_memory_utilization": memory_share(), "max_num_batched_tokens": batched}
    if card.memory and _CACHE_SIZES.isdisjoint(options):
        # vLLM would measure the card's free memory, which the other processes on it change meanwhile.
        defaults["kv_cache_memory_bytes"] = gpu_cache_bytes(start, card.memory, capacity, batched)
    return defaults


def _stable_copy(folder: Path, names: Iterable[str]) -> Path:
    """These files of the model, and its code, at a path that depends only on their contents.

    vLLM keys its compile cache on the model's path, and a generator's own folder is new at each start.
    """
    paths = sorted([*(folder / name for name in names), *folder.glob("*.py")])
    files = {path.name: path.read_bytes() for path in paths}
    user_cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    root = Path(os.environ.get("VLLM_CACHE_ROOT", user_cache / "vllm"), "rollstream").expanduser()
    copy = root / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    if not copy.is_dir():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as draft:
            for name, data in files.items():
                Path(draft, name).write_bytes(data)
            with suppress(OSError):  # another generator was first
                Path(draft).rename(copy)
    return copy
