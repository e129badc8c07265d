"""Importing vLLM: its environment, its version and its device."""

import os

import structlog

from common.errors import InputError

from .harmless_warnings import silence_harmless_warnings

_OLDEST, _NEWEST = (0, 32), (0, 35)
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # left to itself, every replica pins the same cores
    # Every healthy start and end of vLLM's children gives these.
    "PYTHONWARNINGS": "ignore:resource_tracker:UserWarning,ignore:`torch.distributed.reduce_op:FutureWarning",
}


def import_vllm() -> str:
    """Import vLLM, which reads its environment as it loads. Returns the device type that it will use."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    silence_harmless_warnings()
    import vllm

    check_version(vllm.__version__)
    from vllm.platforms import current_platform

    return str(current_platform.device_type)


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
