"""Sharing this machine's cores and GPUs among the roles, as environment variables."""

import math
import os
import subprocess

import psutil

from actors.engines.gpu_claim import BESIDE_LEARNER
from common.config import Config
from common.errors import InputError
from common.gpus import (
    HOST_GPUS,
    LOCAL_GENERATORS,
    ROOM_ALONE,
    SHARE,
    generator_blocks,
    listed_gpus,
    query_gpus,
)

_FEW_CORES = 4
"""With this many cores or fewer, learner and generators each use all of them, so that none is idle."""


def count_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def find_gpus() -> list[str]:
    if (visible := listed_gpus()) is not None:
        return visible
    try:
        return [row[0] for row in query_gpus("uuid")]
    except (OSError, subprocess.SubprocessError):
        return []


def engines(config: Config) -> list[str]:
    """The processes with an engine: an empty name for each generator, then each teacher's id."""
    teachers = [key for key in config.teachers for _ in range(config.teacher_settings.replicas)]
    return [""] * config.generator.replicas * config.samples + teachers


def share(config: Config, cores: int, gpus: list[str]) -> list[dict[str, str]]:
    """Variables for the learner, then for each of `engines`."""
    ranks, replicas = config.learner.devices, len(engines(config))
    taking_turns, few = config.algorithm.takes_turns, cores <= _FEW_CORES and not gpus
    counts = [ranks, *[replicas] * replicas] if taking_turns or few else [ranks + replicas] * (1 + replicas)
    # A thread that spins while it waits takes its core from another role, or from the loop that feeds a GPU.
    sleeping = gpus or (few and not taking_turns)
    waiting = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY") or "PASSIVE"} if sleeping else {}
    shares = [
        {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // n)), **waiting}
        for n in counts
    ]
    shares[0][LOCAL_GENERATORS] = str(replicas)
    if not gpus:
        return shares
    width = int(config.generator.vllm.get("tensor_parallel_size", 1))
    teachers, teacher_width = sum(map(bool, engines(config))), config.teacher_settings.width
    if max(ranks, width, teacher_width) > len(gpus):
        of_teacher = f", or teacher.vllm.tensor_parallel_size ({teacher_width})" * bool(teachers)
        raise InputError(
            f"This machine has {len(gpus)} GPUs, fewer than learner.devices ({ranks}) or "
            f"generator.vllm.tensor_parallel_size ({width}){of_teacher}."
        )
    generators = replicas - teachers
    # A teacher is often the largest model, so it gets GPUs of its own first, and the rest share the others.
    if apart := min(teachers, (len(gpus) - max(ranks, width)) // teacher_width) * teacher_width:
        _place(shares[1 + generators :], gpus[-apart:], 0, teacher_width)
        gpus, shares[0][LOCAL_GENERATORS] = gpus[:-apart], str(generators)
        _place(shares[1 : 1 + generators], gpus, ranks, width)
    elif teachers and teacher_width != width:
        raise InputError(
            f"No GPU of these {len(gpus)} is left for a teacher alone. To share the generator's, give "
            "teacher.vllm and generator.vllm the same tensor_parallel_size."
        )
    else:  # The memory plan counts a teacher that shares GPUs as one more generator.
        _place(shares[1:], gpus, ranks, width)
    shares[0] |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus[:ranks]), HOST_GPUS: ",".join(gpus)}
    return shares


def _place(shares: list[dict[str, str]], gpus: list[str], ranks: int, width: int) -> None:
    """Put engines on the GPUs that follow the learner's, or on those too if there are none."""
    blocks, shared = generator_blocks(gpus, ranks, width)
    per_block = math.ceil(len(shares) / len(blocks))
    for index, variables in enumerate(shares):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(blocks[index % len(blocks)])
        if shared:  # The share comes with the run's settings, from the learner's memory plan.
            variables[BESIDE_LEARNER] = "1"
        elif per_block > 1:
            variables[SHARE] = os.environ.get(SHARE) or f"{ROOM_ALONE / per_block:.3f}"
