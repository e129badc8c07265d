"""The hub commits that a run began with, so that a resume gets the same base, template, adapter and data."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from common.config import Config
from common.config.model import ModelConfig
from common.errors import InputError, first_line
from common.weights.format import ADAPTER_CONFIG

FILE = "hub_commits.json"


def commits_of(model: ModelConfig, known: dict[str, str] | None = None) -> dict[str, str]:
    """The `known` commits, plus the current ones of the model and its adapter if those are on the hub."""
    wanted = [(model.name, model.revision, "config.json", model.hub_options)]
    if model.lora and model.lora.adapter:
        wanted.append((model.lora.adapter, None, ADAPTER_CONFIG, {}))
    commits = dict(known or {})
    for name, revision, file, options in wanted:
        add_commit(commits, name, revision, file, **options)
    return commits


def add_commit(
    commits: dict[str, str], name: str, revision: str | None = None, file: str = "config.json", **options: Any
) -> None:
    """Add the model's current commit, if it is on the hub and has none yet."""
    if not Path(name).is_dir() and _key(name, revision) not in commits:
        # The hub's cache keeps each file under snapshots/<commit>/.
        parts = Path(str(cached_file(name, file, revision=revision, **options))).parts[::-1]
        commits[_key(name, revision)] = parts[parts.index("snapshots") - 1]


def recorded_commits(config: Config) -> dict[str, str]:
    """The commits stored in the run folder, or else in that of the run which it branches from."""
    branch = config.run.branch_from
    return read_commits(Path(config.run.dir)) or (read_commits(Path(branch).parent.parent) if branch else {})


def read_commits(run_dir: Path) -> dict[str, str]:
    path = run_dir / FILE
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from None


def pinned(name: str, revision: str | None, commits: dict[str, str]) -> str | None:
    """The revision to load."""
    return commits.get(_key(name, revision), revision)


def _key(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"
