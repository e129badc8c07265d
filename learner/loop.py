"""The learner's main loop: wait for a batch, train it, journal the step, publish the weights.

`trainer.py` has the training itself. Issuing tasks, receiving groups and publishing run in threads.
"""

from dataclasses import dataclass, field

import structlog

from common.messages import Scored
from learner.curriculum.review import review
from learner.data.training import TrainingData
from learner.evaluation.evaluator import Evaluator
from learner.flow.depth import Depth
from learner.flow.ledger import Stepped
from learner.flow.state import State, Stopped
from learner.monitoring.records import StepRecorder
from learner.monitoring.stalls import Stalls
from learner.rewind.guard import Guard
from learner.storage.checkpoint_schedule import CheckpointSchedule
from learner.trainer import Trainer
from learner.weights.probe import Prober
from learner.weights.publisher import Publisher

log = structlog.get_logger()


@dataclass
class Loop:
    state: State
    trainer: Trainer
    publisher: Publisher
    prober: Prober
    evaluator: Evaluator
    checkpoints: CheckpointSchedule
    recorder: StepRecorder
    stalls: Stalls
    guard: Guard
    data: TrainingData
    depth: Depth = field(default_factory=Depth)

    def __post_init__(self) -> None:
        config = self.state.ledger.config
        self._samples_in_training = not config.algorithm.needs.examples
        if config.samples and not self._samples_in_training:  # so generators need only the evaluated versions
            self.evaluator.before_sampling = self._publish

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
                if self._samples_in_training:
                    self._publish()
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

        samples = self.recorder.samples(batch, result)
        with self.state.changed:
            pools, of_pools = review(groups, ledger, self.trainer.algorithm, self.data)
            # The step counts once the journal has it. A restart cuts off metrics that got ahead of it.
            metrics = self.recorder.write_step(groups, batch, result, evaluated | of_pools, samples)
            self.state.commit(
                Stepped(
                    trained=[scored.group.task.id for scored in batch],
                    without_signal=without_signal,
                    skipped_updates=result.skipped_updates,
                    stall=self.stalls.cause(result, metrics),
                    depth=self.depth.after_step(ledger, self.state.wait, metrics),
                    outcome=result.outcome if ledger.code else {},
                    pools=pools,
                )
            )
            self.state.running_batch = None
        self.recorder.announce_step(batch, metrics)
        self.guard.check_step(metrics)

    def _publish(self) -> None:
        probe = self.prober.measure_if_wanted()
        self.publisher.publish(self.state.ledger.version, self.trainer.models(), probe)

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
