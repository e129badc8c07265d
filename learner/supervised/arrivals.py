"""Answers the tasks that need no worker: an example arrives as a group of one, with its own reply."""

import heapq

from common.messages import Completion, Group, Scored, Scores, Task
from learner.flow.ledger import Arrived
from learner.flow.state import State


def answer_of(task: Task, scoring: str) -> Scored:
    segments = task.prompt.example
    length = sum(len(segment.token_ids) for segment in segments)
    completion = Completion(segments=segments, spans=[(task.version, length)], finish_reason="stop")
    group = Group(task=task.model_copy(update={"group_size": 1}), completions=[completion])
    return Scored(group=group, scores=Scores(), scoring=scoring)


class ExampleArrivals:
    def __init__(self, state: State) -> None:
        self._state, self._config = state, state.ledger.config
        self._scoring = self._config.scoring

    def answer(self) -> None:
        """Answer what is due, or wait a moment."""
        state = self._state
        with state.changed:
            if due := self._due():
                state.commit(*(Arrived(scored=answer_of(task, self._scoring)) for task in due))
            elif state.evaluation and state.evaluation.waiting and not self._config.samples:
                for group in list(state.evaluation.waiting.values()):
                    state.evaluation.receive(answer_of(group.task, self._scoring))
                state.changed.notify_all()
            else:
                state.changed.wait(0.2)

    def _due(self) -> list[Task]:
        """The examples of the next batch. Later ones wait, or they would overtake the prompts that are being
        sampled, and steps would have examples alone or none."""
        ledger = self._state.ledger
        if not any(group.task.is_example for group in ledger.waiting.values()):
            return []
        groups = [*ledger.waiting.values(), *(scored.group for scored in ledger.ready.values())]
        count = self._config.learner.groups_per_step + (self._state.running_batch or 0)
        first = heapq.nsmallest(count, groups, key=lambda group: (group.oldest_version, int(group.task.id)))
        return [group.task for group in first if group.task.is_example and group.task.id in ledger.waiting]
