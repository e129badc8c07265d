"""Write train.jsonl and test.jsonl. The numbers are random, and no name is in both files."""

import json
import random
from pathlib import Path

NAMES = """
Aaron Ada Alan Alice Amy Andy Anna Ben Beth Bill Bob Carl Carol Chris Clara Dan Dave Diana Ed Ella Emma Eric
Eva Frank Fred Gary Grace Greg Hannah Harry Helen Henry Ian Iris Jack Jane Jim Joe John Julia Kate Ken Kim
Laura Leo Lily Linda Lisa Lucy Luke Maria Mark Mary Max Maya Mike Nancy Neil Nick Nina Omar Oscar Paul Peter
Rachel Ray Rita Rose Ruth Ryan Sam Sara Scott Simon Steve Sue Ted Tim Tom Victor Walter Will Zoe
""".split()  # noqa: SIM905
FIELDS = ("room", "phone", "locker", "desk")


def row(name: str, dice: random.Random) -> dict[str, object]:
    entry, asked = {field: str(dice.randrange(100, 1000)) for field in FIELDS}, dice.choice(FIELDS)
    return {"question": f"What is {name}'s {asked}?", "directory": {name: entry}, "answer": entry[asked]}


def main() -> None:
    dice = random.Random(0)
    names = dice.sample(NAMES, len(NAMES))
    for file, own, count in (("train.jsonl", names[24:], 200), ("test.jsonl", names[:24], 96)):
        rows = [json.dumps(row(own[number % len(own)], dice)) + "\n" for number in range(count)]
        Path(__file__).with_name(file).write_text("".join(rows))


if __name__ == "__main__":
    main()
