"""Write train.jsonl and test.jsonl again. `rollstream init` makes the same files."""

from pathlib import Path

from rollstream.starter import arithmetic_files

for name, text in arithmetic_files().items():
    Path(__file__).with_name(name).write_text(text, encoding="utf-8")
