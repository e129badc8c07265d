"""The learner's main loop: wait for a batch, train it, journal the step, publish the weights.

`trainer.py` has the training itself. Issuing tasks, receiving groups and publishing run in threads.
"""

from dataclasses import dataclass

import structlog

from common.messages import Scored
from learner.evaluation.evaluator import Evaluator
from learner.flow.state import State, Stopped
from learner.flow.steps import Steps
from learner.monitoring.records import StepRecorder
from learner.monitoring.stalls import Stalls
from learner.rewind.guard import Guard
from learner.storage.checkpoint_schedule import CheckpointSchedule
from learner.trainer import Trainer
from learner.weights.schedule import PublishingSchedule

log = structlog.get_logger()


@dataclass
class Loop:
    state: State
    trainer: Trainer
    steps: Steps
    publishing: PublishingSchedule
    evaluator: Evaluator
    checkpoints: CheckpointSchedule
    recorder: StepRecorder
    stalls: Stalls
    guard: Guard

    def run(self) -> None:
        ledger = self.state.ledger
        try:
            evaluated = self.evaluator.before_training()
            if ledger.version:  # the last learner may have died between its step and this
                self._do_what_is_due()
            self.recorder.start_clock()
            while batch := self.state.wait_for_batch():
                with self.recorder.timing_step():
                    self._step(batch, evaluated)
                self.stalls.check_limit(ledger)
                self.publishing.after_step()
                self._do_what_is_due()
                evaluated = {}
            self.stalls.check_limit(ledger, at_end=True)
            self.checkpoints.write()
            self.recorder.add_to_last_step(self.evaluator.after_training())
        except Stopped:
            self.checkpoints.write()
            raise

    def _step(self, groups: list[Scored], evaluated: dict[str, float]) -> None:
        ledger, evaluated = self.state.ledger, evaluated | self.evaluator.collect()
        without_signal = self._without_signal(groups)
        batch = [scored for scored in groups if scored.group.task.id not in without_signal]

        result = self.trainer.train(batch, ledger.version)
        self.stalls.check_new_weights(ledger)

        metrics = self.steps.commit(groups, batch, result, evaluated)  # it counts once the journal has it
        self.recorder.announce_step(batch, metrics)
        self.guard.check_step(metrics)

    def _do_what_is_due(self) -> None:
        self.checkpoints.write_if_due()
        self.evaluator.begin_if_due()

    def _without_signal(self, groups: list[Scored]) -> list[str]:
        """The ids of groups with no gradient. Dynamic sampling lets them in only once it gives up."""
        algorithm = self.trainer.algorithm
        if not algorithm.settings.dynamic_sampling:
            return []
        if ids := [scored.group.task.id for scored in groups if not algorithm.has_signal(scored)]:
            log.warning("dynamic sampling found too few groups with signal", found=len(groups) - len(ids))
        return ids
