"""Starting each role in this process. Redis is tried first, since importing torch takes seconds."""

import os
import sys
from functools import partial

from actors.worker import Member, Worker
from common.config import Config
from common.connection import Connection
from common.logs import configure_logs
from common.messages import Role
from learner.monitoring.phase import record_end
from rollstream.launch.container import warn_in_container
from rollstream.launch.imports import lasting_imports
from rollstream.launch.other_ranks import other_ranks
from rollstream.launch.threads import Threads


def run_worker(role: Role, redis_url: str, run_name: str, model: str = "") -> None:
    configure_logs(role)
    threads = Threads(role)
    warn_in_container()
    worker = Worker(Connection(redis_url), role, run_name, model)
    with lasting_imports():
        if role == "generator":
            from actors.engines import import_ahead
            from actors.generator import generate as work

            import_ahead()
        elif role == "teacher":  # It imports torch only once the run turns out to have a teacher.
            from actors.teacher import teach as work
        else:
            from actors.reward_worker import score_rollouts as work

    async def join(member: Member) -> None:
        threads.take_share(role == "generator" and member.settings.config.algorithm.takes_turns)
        await work(member)

    worker.serve(join)


def run_learner(config: Config, redis_url: str) -> None:
    # Slurm and MPI count all of a job's processes, generators too. accelerate would wait for them as ranks.
    for variable in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"):
        os.environ.pop(variable, None)
    threads = Threads("learner")
    connection = None
    if int(os.environ.get("RANK", 0)) == 0:
        warn_in_container()
        connection = Connection(redis_url)
    with other_ranks(
        1 if "RANK" in os.environ else config.learner.devices, partial(record_end, config, "failed")
    ):
        with lasting_imports():
            from learner.main import follow, learn

        threads.take_share(taking_turns=config.algorithm.takes_turns)
        if connection:
            learn(config, connection)
        else:
            follow(config)
            # Rank 0 may still be finishing the run, and would take a crash in torch's shutdown for a failure.
            sys.stdout.flush()
            os._exit(0)
