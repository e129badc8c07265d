"""The shapes example, with its data in a folder of the caller's."""

import json
import random
from pathlib import Path

from benchmarks.speed.trl.workloads import read_rows
from examples.shapes import make_data
from rollstream import Config, load_config

EXAMPLE = Path(make_data.__file__).with_name("config.yaml")


def shapes(folder: Path, *overrides: str) -> Config:
    """It also writes `shuffled-train.jsonl` and `shuffled-test.jsonl`, whose pictures have changed rows."""
    make_data.write(folder)
    for name in ("train.jsonl", "test.jsonl"):
        rows = read_rows(folder / name)
        pictures = random.Random(0).sample([row["image"] for row in rows], len(rows))
        lines = (json.dumps(row | {"image": path}) + "\n" for row, path in zip(rows, pictures, strict=True))
        (folder / f"shuffled-{name}").write_text("".join(lines))
    held_out = json.dumps({"test": f"{folder}/test.jsonl", "shuffled": f"{folder}/shuffled-test.jsonl"})
    return load_config(EXAMPLE, f"data.train={folder}/train.jsonl", f"data.eval={held_out}", *overrides)
