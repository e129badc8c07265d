"""The curriculum's memory, its size in a checkpoint and its time per draw, on ten million rows.

    python -m benchmarks.large_curriculum [--rows 10000000]

Sampling that many groups would take months, so the rows' marks are drawn at random, which also compresses
worst. The queue of repeats is full.
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.large_data import write
from benchmarks.studies.report import print_table
from common.config import build_config
from common.messages import Prompt, decode, encode
from learner.curriculum.chooser import Chooser
from learner.curriculum.pools import MAX_QUEUED, Mark, Pools
from learner.data.training import TrainingData
from learner.policy.model_info import load_model_info

DRAWS = 2000
# The shares of rows that are new, active, fading, easy and hard.
STATES = {
    "1% judged": (0.99, 0.002, 0, 0.004, 0.004),
    "All judged, four in five retired": (0, 0.17, 0.03, 0.4, 0.4),
    "Every mark equally likely": (0.2,) * 5,
    "All easy": (0, 0, 0, 1, 0),
}


def random_pools(rows: int, shares: tuple[float, ...]) -> Pools:
    random, marks = np.random.default_rng(0), np.array(list(Mark), np.uint8)
    queue = {int(row): (1, 100_000) for row in random.choice(rows, min(rows, MAX_QUEUED), replace=False)}
    return Pools(marks=bytearray(random.choice(marks, rows, p=shares).tobytes()), queues={0: queue})


def ms_per_draw(prompts: Iterator[Prompt]) -> str:
    began = time.process_time()
    count = sum(1 for _ in islice(prompts, DRAWS))
    return f"{1000 * (time.process_time() - began) / count:.2f} ms"


def measure(pools: Pools, chooser: Chooser) -> list[str]:
    began = time.process_time()
    stored = encode(pools)
    writing_s = time.process_time() - began
    tracemalloc.start()
    pools = decode(stored, Pools)
    memory, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    sizes = [f"{size / 1e6:.1f} MB" for size in (memory, len(stored))]
    return [*sizes, f"{1000 * writing_s:.0f} ms", ms_per_draw(chooser.prompts(pools, 0))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "rows.jsonl"), arguments.rows)
        source = {"train": str(path), "epochs": None, "curriculum": {}}
        config = build_config({"model": arguments.model, "data": source, "rewards": "length"}, Path.cwd())
        data = TrainingData(config, load_model_info(config.model))
        rows = [["No curriculum", "", "", "", ms_per_draw(iter(data.next, None))]]
        for state, shares in STATES.items():
            rows.append([state, *measure(random_pools(data.rows, shares), Chooser(config, data))])
    print_table(["Rows", "Memory", "In a checkpoint", "Time to encode", "Time per draw"], rows)


if __name__ == "__main__":
    main()
