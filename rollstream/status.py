"""`rollstream status`."""

import json
from pathlib import Path
from typing import Any

from common.connection import Connection
from common.errors import InputError
from common.logs import printable


def read_status(run_dir: Path | None, redis_url: str, name: str) -> dict[str, Any]:
    if run_dir:
        try:
            return dict(json.loads((run_dir / "status.json").read_text()))
        except (OSError, ValueError):
            raise InputError(f"{run_dir} is not a run folder, or its learner has not started yet.") from None
    connection = Connection(redis_url)
    keys = connection.live_run(name)
    if keys is None or not (data := connection.call(lambda r: r.get(keys.status))):
        raise InputError(
            f"No run called '{name}' is live on Redis at {connection.address}. Give its folder instead."
        )
    return dict(json.loads(data))


def print_status(run_dir: Path | None, redis_url: str, name: str, as_json: bool) -> None:
    status = read_status(run_dir, redis_url, name)
    if as_json:
        print(json.dumps(status))
        return
    lines = [f"{status['name']}: {status['phase']}, step {status['step']}", f"ledger: {status['ledger']}"]
    lines += [f"{w['role']} {w['host']} pid {w['pid']} version {w['version']}" for w in status["workers"]]
    print(printable("\n".join([*lines, *status["warnings"].values()])))
