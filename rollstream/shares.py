"""Sharing this machine's cores and GPUs among the roles, as environment variables."""

import math
import os
import shutil
import subprocess

import psutil

from actors.gpu_claim import ROOM_ALONE, SHARE, SHARE_BESIDE_LEARNER
from common.config import Config
from common.errors import InputError

_FEW_CORES = 4
"""Up to here one idle core is much of the machine, so both sides get them all."""


def count_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def find_gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return listing.stdout.split() if listing.returncode == 0 else []


def share(config: Config, cores: int, gpus: list[str]) -> list[dict[str, str]]:
    """Variables for the learner, then for each generator."""
    ranks, replicas = config.learner.devices, config.generator.replicas
    # On-policy, learner and generators take turns, so each side can have every core.
    taking_turns, few = config.algorithm.max_staleness == 0, cores <= _FEW_CORES and not gpus
    counts = [ranks, *[replicas] * replicas] if taking_turns or few else [ranks + replicas] * (1 + replicas)
    # A thread that spins while it waits takes its core from another role, or from the loop that feeds a GPU.
    sleeping = gpus or (few and not taking_turns)
    waiting = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY") or "PASSIVE"} if sleeping else {}
    shares = [
        {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // n)), **waiting}
        for n in counts
    ]
    if not gpus:
        return shares
    width = int(config.generator.vllm.get("tensor_parallel_size", 1))
    if max(ranks, width) > len(gpus):
        raise InputError(
            f"This machine has {len(gpus)} GPUs, fewer than learner.devices ({ranks}) or "
            f"generator.vllm.tensor_parallel_size ({width})."
        )
    shares[0]["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[:ranks])
    apart = len(gpus) - ranks >= width
    pool = gpus[ranks:] if apart else gpus
    blocks = [pool[start : start + width] for start in range(0, len(pool) - width + 1, width)]
    per_block = math.ceil(replicas / len(blocks))
    for index, variables in enumerate(shares[1:]):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(blocks[index % len(blocks)])
        if not apart or per_block > 1:
            memory = (ROOM_ALONE if apart else SHARE_BESIDE_LEARNER) / per_block
            variables[SHARE] = os.environ.get(SHARE) or f"{memory:.3f}"
    return shares
