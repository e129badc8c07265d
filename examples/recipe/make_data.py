"""Write examples.jsonl and held_out.jsonl again: the quick start's prompts, each with a worked reply."""

import json
from pathlib import Path

HERE = Path(__file__).parent

for name, source, count in (("examples", "train", 96), ("held_out", "test", 100)):
    with (HERE / f"{name}.jsonl").open("w", encoding="utf-8") as file:
        for line in (HERE.parent / "arithmetic" / f"{source}.jsonl").read_text().splitlines()[:count]:
            row = json.loads(line)
            reply = row["prompt"].removeprefix("What is ").removesuffix("?") + f" = {row['answer']}"
            turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": reply}]
            file.write(json.dumps({"messages": turns, "answer": row["answer"]}) + "\n")
