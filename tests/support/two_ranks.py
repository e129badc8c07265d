"""Running a module of the tests on two CPU ranks."""

import os
import subprocess
import sys
from pathlib import Path


def run_on_two_ranks(module, argument):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", module, argument],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
