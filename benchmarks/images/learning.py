"""Does the model learn from the pictures? The shapes example, and a control with its pictures shuffled."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed.machine import describe
from benchmarks.speed.trl.sides import run_ours
from benchmarks.speed.trl.workloads import read_rows
from rollstream import load_config

from .shapes import shapes

_TRAINING = {"example": "train.jsonl", "control": "shuffled-train.jsonl"}


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, for both runs")
    parser.add_argument("--only", choices=_TRAINING)
    arguments = parser.parse_intermixed_args()
    folder = Path(tempfile.mkdtemp(prefix="rollstream-shapes-"))
    print(f"{describe()}\nLogs and metrics are in {folder}", flush=True)
    config = shapes(folder, *arguments.overrides)
    for name in [arguments.only] if arguments.only else _TRAINING:
        run = run_ours(load_config(config, f"data.train={folder / _TRAINING[name]}"), folder / name)
        run.delete_models()
        print(f"{name}: held-out accuracy with the right pictures, and with shuffled ones")
        for line in read_rows(run.folder / "metrics.jsonl"):
            if "eval/test/reward" in line:
                right, shuffled = line["eval/test/reward"], line["eval/shuffled/reward"]
                print(f"  weights of step {line['eval/test/version_min']:3.0f}: {right:.2f}  {shuffled:.2f}")


if __name__ == "__main__":
    main()
