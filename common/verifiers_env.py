"""A `verifiers` environment: the learner lists its tasks, and generators play them.

That library needs an older `openai` than ours, so this file runs under the Python of `environment.venv` and
imports nothing of Rollstream. As a script, it writes the tasks to a file as JSON Lines.
"""

import json
import os
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

MAX_TASKS = 1_000_000


def load(name: str, settings: dict[str, Any], folder: Path) -> Any:
    """`settings` are those of verifiers' `[env]` block. Raises `ValueError` if they or the name are wrong."""
    sys.path.insert(0, str(folder))
    try:
        from verifiers.v1.utils.loaders import load_environment, resolve_env_config
    except ImportError as error:
        raise ValueError(
            f"{sys.executable} cannot import verifiers 0.4 ({error}). Install it and '{name}' in a virtual "
            "environment of their own, and name that folder in environment.venv"
        ) from None
    try:
        taskset = {**settings.get("taskset", {}), "id": name}
        return load_environment(resolve_env_config({**settings, "taskset": taskset}))
    except (ModuleNotFoundError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"verifiers cannot load '{name}': {error}") from None


async def play(environment: Any, verifiers_task: str) -> dict[str, float]:
    """One episode's weighted rewards. With several agents, each reward is the mean over those in training."""
    from verifiers.v1.clients import ModelContext
    from verifiers.v1.configs.client import EvalClientConfig

    kind = type(environment.taskset).task_type()
    task = kind(kind.data_type().model_validate_json(verifiers_task), environment.config.taskset.task)
    client = EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with environment.serving():
        episode = await environment.run_slot(environment.slots(task)[0], ModelContext("policy", client))
    if not environment.complete(episode):
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise RuntimeError("\n".join(f"{error.type}: {error.message}" for error in errors))
    for agent in (trace.agent for trace in episode.traces):
        if not agent.trainable and agent.config.client.base_url == client.base_url:
            raise RuntimeError(
                f"the role '{agent.name}' must not be trained, so it cannot be played by the model in "
                f"training: give it a model and a client of its own, in environment.args.{agent.name}"
            )
    trained = [trace.rewards for trace in episode.traces if trace.agent.trainable]
    names = dict.fromkeys(name for rewards in trained for name in rewards)
    parts = {name: fmean(r[name].value if r.get(name) else 0.0 for r in trained) for name in names}
    return parts | {"score": sum(parts.values())}


def _write_tasks(file: str, name: str, settings: dict[str, Any], selection: dict[str, Any]) -> None:
    taskset = load(name, settings, Path.cwd()).taskset
    from verifiers.v1.configs.select import SelectConfig

    taskset = taskset.select(SelectConfig(**selection))
    if not taskset.bounded:
        raise ValueError(
            f"'{name}' has no last task: give the source a limit, as in verifiers: {{limit: 10000}}"
        )
    with Path(file).open("w") as rows:
        for count, task in enumerate(taskset, 1):
            if count > MAX_TASKS:
                raise ValueError(f"'{name}' has more than {MAX_TASKS:,} tasks: give the source a limit")
            label = task.data.prompt_text or task.data.name or f"task {task.data.idx}"
            print(json.dumps({"prompt": label, "verifiers_task": task.data.model_dump_json()}), file=rows)


if __name__ == "__main__":
    try:
        _write_tasks(**json.load(sys.stdin))
    except ValueError as error:
        sys.exit(str(error))
