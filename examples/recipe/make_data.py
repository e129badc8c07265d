"""Write examples.jsonl again: the first of the quick start's training prompts, each with a worked reply."""

import json
from pathlib import Path

HERE = Path(__file__).parent
EXAMPLES = 96

with (HERE / "examples.jsonl").open("w", encoding="utf-8") as file:
    for line in (HERE.parent / "arithmetic" / "train.jsonl").read_text().splitlines()[:EXAMPLES]:
        row = json.loads(line)
        reply = row["prompt"].removeprefix("What is ").removesuffix("?") + f" = {row['answer']}"
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": reply}]
        file.write(json.dumps({"messages": turns}) + "\n")
