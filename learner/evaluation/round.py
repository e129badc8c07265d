"""One pass over the held-out sets, through the same workers as training but outside the ledger."""

import hashlib
import json
import secrets
from collections import Counter, deque
from pathlib import Path
from typing import Any

from common.config import Config
from common.config.needs import ActionChoice
from common.messages import Group, Prompt, Scored, Task
from common.sampling import PLAIN, held_out_options


def _title(name: str | None, choice: ActionChoice) -> str:
    """The prefix of the metrics: the set's name for the model alone, and `name/choice` for a baseline."""
    return str(name) if choice == "prior" else f"{name}/{choice}"


def _sampling(config: Config, name: str) -> dict[str, Any]:
    own, shared, training = config.data.eval[name], config.evaluation, config.sampling
    temperature = next(
        t for t in (own.temperature, shared.temperature, training.temperature) if t is not None
    )
    options = held_out_options(config, name, greedy=temperature == 0)
    return {
        "group_size": own.group_size or shared.group_size,
        "max_new_tokens": own.max_new_tokens or training.max_new_tokens,
        "temperature": temperature,
        # Only what is set, because stored runs have a hash of this table from before there were options.
        **({} if options == PLAIN else {"options": options.model_dump(exclude_defaults=True)}),
    }


def evaluation_hash(config: Config, prompts: dict[str, list[Prompt]]) -> str:
    """Hash of the evaluation settings and prompts. Results are compared only when it matches."""
    rewards = [(Path(r.use).name, r.model_dump(include={"args", "gate"})) for r in config.rewards]
    correct = config.evaluation.correct_reward, config.evaluation.correct_at
    episodes = config.environment and (
        [Path(use).name for use in (config.environment.use or "", *config.environment.tools)],
        config.environment.model_dump(include={"args", "max_turns", "max_turn_tokens"}),
        *[Path(word).name for word in config.environment.agent_words],
    )
    sampling = {name: _sampling(config, name) for name in prompts}
    settings = (
        config.reward_weights,
        rewards,
        correct,
        episodes,
        sampling,
        config.algorithm.evaluation_settings,
    )
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for name in sorted(prompts):
        for prompt in prompts[name]:
            digest.update(prompt.identity(of_episode=True) + repr(prompt.reference).encode())
            if teaching := prompt.teaching:
                digest.update(
                    teaching.teacher.encode()
                    + (b"" if teaching.hinted is None else teaching.hinted.tobytes())
                )
    return digest.hexdigest()[:16]


class Evaluation:
    """The tasks of one evaluation. It keeps few in flight, so that training can go on beside it."""

    def __init__(self, config: Config, prompts: dict[str, list[Prompt]], step: int) -> None:
        self.step = step
        self.waiting: dict[str, Group] = {}
        self.done: dict[str, list[Scored]] = {}
        self.failed: Counter[str] = Counter()
        self._config, self._prompts = config, prompts
        self._budget = min(config.evaluation.max_in_flight, config.learner.groups_per_step)
        self._todo: deque[tuple[str, ActionChoice, Prompt, int]] = deque()
        """Each is a held-out set's name, how actions are chosen, a prompt and the attempt."""
        self.add("prior")

    def take_all_generators(self) -> None:
        """Raise the limit on tasks in flight, because training now waits for this evaluation."""
        self._budget = self._config.evaluation.max_in_flight

    def add(self, choice: ActionChoice) -> None:
        """Queue every prompt, to be played with this way of choosing actions."""
        for name, rows in self._prompts.items():
            self.done[_title(name, choice)] = []
            self._todo += ((name, choice, prompt, 0) for prompt in rows)

    @property
    def finished(self) -> bool:
        return not self._todo and not self.waiting

    def issue(self, version: int, rewinds: int = 0) -> list[Group]:
        groups = []
        while self._todo and len(self.waiting) < self._budget:
            name, choice, prompt, attempt = self._todo.popleft()
            task = Task(
                id=f"eval-{secrets.token_hex(8)}",
                prompt=prompt,
                version=version,
                rewinds=rewinds,
                **_sampling(self._config, name),
                held_out=name,
                attempt=attempt,
                action_choice=choice,
            )
            groups.append(self.waiting.setdefault(task.id, Group(task=task)))
        return groups

    def receive(self, scored: Scored) -> None:
        task = self.waiting.pop(scored.group.task.id).task
        self.done[_title(task.held_out, task.action_choice)].append(scored)

    def drop(self, task_id: str) -> None:
        task = self.waiting.pop(task_id).task
        if task.attempt == 0:
            self._todo.append((str(task.held_out), task.action_choice, task.prompt, 1))
        else:
            self.failed[_title(task.held_out, task.action_choice)] += 1
