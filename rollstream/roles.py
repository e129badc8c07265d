"""Starting each role in this process. Redis is tried first, since importing torch takes seconds."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

from actors.worker import Worker
from common.config import Config
from common.connection import Connection
from rollstream.children import ROLLSTREAM, end_with_parent


def run_generator(redis_url: str, run_name: str) -> None:
    worker = Worker(Connection(redis_url), "generator", run_name)
    from actors.engines import preload
    from actors.generator import generate

    preload()
    worker.serve(generate)


def run_reward_worker(redis_url: str, run_name: str) -> None:
    worker = Worker(Connection(redis_url), "reward", run_name)
    from actors.reward_worker import score_rollouts

    worker.serve(score_rollouts)


def run_learner(config: Config, redis_url: str) -> None:
    # Slurm and MPI count all of a job's processes, generators too. accelerate would wait for them as ranks.
    for variable in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"):
        os.environ.pop(variable, None)
    connection = None if int(os.environ.get("RANK", 0)) else Connection(redis_url)
    with _other_ranks(1 if "RANK" in os.environ else config.learner.devices):
        from learner.main import follow, learn

        if connection:
            learn(config, connection)
        else:
            follow(config)


@contextlib.contextmanager
def _other_ranks(count: int) -> Iterator[None]:
    """Become rank 0 of `count`, and start the others with this same command, as `torchrun` would."""
    ranks = []
    if count > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK="0", LOCAL_RANK="0")
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        command = [*ROLLSTREAM, *sys.argv[1:]]
        ranks = [
            subprocess.Popen(
                command, env={**os.environ, "RANK": rank, "LOCAL_RANK": rank}, preexec_fn=end_with_parent()
            )
            for rank in map(str, range(1, count))
        ]
    try:
        yield
    finally:
        for process in ranks:
            process.kill()
            process.wait()
