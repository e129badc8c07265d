"""The table of tasks in flight, the back-pressure rule, and the events that change them.

A task takes a slot at `Issued` and frees it at `Stepped`, `Filtered` or `Dropped`. The ledger changes
only through `apply`, so replaying the journal's events rebuilds it exactly.
"""

from typing import Any

from pydantic import ConfigDict, Field

from common.config import Config
from common.messages import Group, Message, Prompt, Scored, Task

_RECEIPTS_KEPT = 1000


class Issued(Message):
    """The first tasks take the prompts at the head of `retries`, the next those of `submitted`."""

    tasks: list[Task]
    data_position: dict[str, Any]


class Arrived(Message):
    scored: Scored


class Filtered(Message):
    """Dynamic sampling dropped a group on arrival."""

    scored: Scored


class Dropped(Message):
    task_id: str
    reason: str


class Stepped(Message):
    trained: list[str]
    without_signal: list[str]
    """Groups that only filled the batch, once dynamic sampling had waited long enough."""
    skipped_updates: int = 0


class Submitted(Message):
    id: str
    prompts: list[Prompt]


class Configured(Message):
    config: Config


class Evaluated(Message):
    label: str
    """`before`, `after` or `best`."""
    step: int
    metrics: dict[str, float]
    prompt_rewards: dict[str, dict[str, float]]
    """By held-out set and prompt, so that two evaluations can be compared in pairs."""


Event = Issued | Arrived | Filtered | Dropped | Stepped | Submitted | Configured | Evaluated


class Ledger(Message):
    model_config = ConfigDict(frozen=False)

    config: Config
    version: int = 0
    waiting: dict[str, Group] = Field(default_factory=dict)
    """With the workers. A group has completions here only if it must be scored again."""
    ready: dict[str, Scored] = Field(default_factory=dict)
    filtered: list[Scored] = Field(default_factory=list)
    """Dropped by dynamic sampling since the last step."""
    retries: list[tuple[Prompt, int]] = Field(default_factory=list)
    """Prompts to issue again, each with its attempt."""
    submitted: list[Prompt] = Field(default_factory=list)
    receipts: list[str] = Field(default_factory=list)
    data_position: dict[str, Any] | None = None
    evaluations: dict[str, Evaluated] = Field(default_factory=dict)
    issued: int = 0
    trained: int = 0
    trained_tokens: int = 0
    dropped: dict[str, int] = Field(default_factory=dict)
    abandoned_prompts: int = 0
    """Prompts whose second task was dropped too."""
    skipped_updates: int = 0

    @property
    def in_flight(self) -> int:
        return len(self.waiting) + len(self.ready)

    def counts(self) -> dict[str, Any]:
        return {
            "issued": self.issued,
            "trained": self.trained,
            "dropped": dict(self.dropped),
            "in_flight": self.in_flight,
        }

    def longest_sequence(self) -> int:
        """Prompt and completion, among all that is still to be sampled."""
        tasks = [group.task for group in self.waiting.values()]
        prompts = [*(task.prompt for task in tasks), *(prompt for prompt, _ in self.retries), *self.submitted]
        completion = max([self.config.sampling.max_new_tokens, *(task.max_new_tokens for task in tasks)])
        return max((len(prompt.token_ids) for prompt in prompts), default=0) + completion

    def room(self, running_batch: int | None = None) -> int:
        """Tasks that may be issued now, while a step of `running_batch` groups runs, or none."""
        learner = self.config.learner
        steps = self.config.algorithm.max_staleness + 1
        if learner.steps is not None:
            steps = min(steps, learner.steps - self.version)
        limit = min(steps * learner.groups_per_step, learner.max_in_flight or steps * learner.groups_per_step)
        # A short batch uses up a whole step: a task put in one of its empty slots would be trained late.
        empty_slots = 0 if running_batch is None else learner.groups_per_step - running_batch
        return max(0, limit - self.in_flight - empty_slots)

    def next_batch(self, more_prompts: bool) -> list[Scored] | None:
        """The oldest groups, or None if the learner must wait. Empty when nothing is left to train."""
        size = self.config.learner.groups_per_step
        batch = sorted(self.ready.values(), key=lambda scored: scored.group.oldest_version)[:size]
        if len(batch) < size and (self.waiting or self.retries or self.submitted or more_prompts):
            return None
        taken = {scored.group.task.id for scored in batch}
        return None if self._too_late(self.version + 1, taken) else batch

    def _too_late(self, version: int, without: set[str]) -> list[str]:
        """Tasks that full batches from this version on, oldest first, could not train within the bound."""
        groups = [*self.waiting.values(), *(scored.group for scored in self.ready.values())]
        queue = sorted(
            (group.oldest_version, group.task.id) for group in groups if group.task.id not in without
        )
        late: list[str] = []
        for place, (oldest, task_id) in enumerate(queue):
            trained_at = version + (place - len(late)) // self.config.learner.groups_per_step
            if trained_at - oldest > self.config.algorithm.max_staleness:
                late.append(task_id)
        return late

    def apply(self, event: Event) -> None:
        match event:
            case Issued():
                del self.submitted[: max(0, len(event.tasks) - len(self.retries))]
                del self.retries[: len(event.tasks)]
                self.waiting.update({task.id: Group(task=task) for task in event.tasks})
                self.issued += len(event.tasks)
                self.data_position = event.data_position
            case Arrived():
                self.ready[self.waiting.pop(event.scored.group.task.id).task.id] = event.scored
            case Filtered():
                self._drop(event.scored.group.task.id, "no_signal")
                self.filtered.append(event.scored)
            case Dropped():
                task = self._drop(event.task_id, event.reason)
                if task.attempt == 0:
                    self.retries.append((task.prompt, 1))
                else:
                    self.abandoned_prompts += 1
            case Stepped():
                self._step(event)
            case Submitted():
                self.submitted += event.prompts
                self.receipts = [*self.receipts, event.id][-_RECEIPTS_KEPT:]
            case Configured():
                self._configure(event.config)
            case Evaluated():
                self.evaluations[event.label] = event

    def _drop(self, task_id: str, reason: str) -> Task:
        group = self.waiting.pop(task_id) if task_id in self.waiting else self.ready.pop(task_id).group
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        return group.task

    def _step(self, event: Stepped) -> None:
        for task_id in event.trained:
            self.trained_tokens += sum(len(c.token_ids) for c in self.ready.pop(task_id).group.completions)
            self.trained += 1
        for task_id in event.without_signal:
            self._drop(task_id, "no_signal")
        self.skipped_updates += event.skipped_updates
        self.filtered = []
        self.version += 1

    def _configure(self, config: Config) -> None:
        if config.scoring != self.config.scoring:
            self.waiting.update({task_id: scored.group for task_id, scored in self.ready.items()})
            self.ready = {}
        self.config = config
        for task_id in self._too_late(self.version, set()):
            task = self._drop(task_id, "settings_changed")
            self.retries.append((task.prompt, task.attempt))
