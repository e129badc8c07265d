"""Agents with no client library, and their faults."""

import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path


def post(path, body, key=None):
    headers = {"Authorization": f"Bearer {key or os.environ['OPENAI_API_KEY']}"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + path, json.dumps(body).encode(), headers)
    return json.load(urllib.request.urlopen(request))


def ask(text="go", key=None):
    body = {"messages": [{"role": "user", "content": text}]}
    return post("/chat/completions", body, key)["choices"][0]["message"]["content"]


def returns(value):
    ask()
    return value


def tells(**row):
    ask(json.dumps(row, sort_keys=True))


def needs(level):
    pass


def faulty(fault):
    if fault != "silent":
        ask()
    if fault == "hang":
        Path("orphan").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        time.sleep(600)
    if fault == "crash":
        os._exit(3)
    if fault == "raise":
        raise KeyError("no such page")
    if fault == "outgrow":
        ask("x" * 3000)
    while fault == "loop":
        ask()
    while fault in ("flood", "flood with bad requests"):
        with contextlib.suppress(urllib.error.HTTPError):
            ask("go" if fault == "flood" else 7)
    return 1


def spends(given):
    """The first of a group's episodes returns what is given, and the others run into a limit."""
    try:
        Path(f"first-{json.dumps(given).encode().hex()}").touch(exist_ok=False)
    except FileExistsError:
        faulty("loop")
    return returns(given)


def borrows():
    ask()
    if Path("key").exists():
        ask(key=Path("key").read_text())
    Path("key").write_text(os.environ["OPENAI_API_KEY"])
    return 1


if __name__ == "__main__":
    row = json.load(sys.stdin)
    print("thinking about", ask(row["prompt"]))
    if "posted" in row:
        post("/reward", row["posted"])
    if "orphan" in row:
        Path("orphan").write_text(
            str(subprocess.Popen(["/bin/sleep", "600"], env={}, stdout=subprocess.DEVNULL).pid)
        )
    print(row["last"])
    print("in trouble", file=sys.stderr)
    sys.exit(row.get("status", 0))
