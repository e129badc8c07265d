"""Makes a trained step count: writes its metrics, and journals it with all that follows from it."""

from dataclasses import dataclass, field

from common.messages import Scored
from learner.curriculum.review import review
from learner.data.training import TrainingData
from learner.flow.depth import Depth
from learner.flow.ledger import Stepped
from learner.flow.state import State
from learner.monitoring.records import StepRecorder
from learner.monitoring.stalls import Stalls
from learner.trainer import StepResult, Trainer


@dataclass
class Steps:
    """Only the main thread calls it."""

    state: State
    trainer: Trainer
    data: TrainingData
    recorder: StepRecorder
    stalls: Stalls
    depth: Depth = field(default_factory=Depth)

    def commit(
        self, groups: list[Scored], batch: list[Scored], result: StepResult, evaluated: dict[str, float]
    ) -> dict[str, float]:
        """Returns the step's metrics. `batch` is the part of `groups` that was trained."""
        state, ledger = self.state, self.state.ledger
        trained = [scored.group.task.id for scored in batch]
        left_out = {scored.group.task.id for scored in groups}.difference(trained)
        samples = self.recorder.samples(batch, result)
        with state.changed:
            pools, of_pools = review(groups, ledger, self.trainer.algorithm, self.data)
            # The step counts once the journal has it. A restart cuts off metrics that got ahead of it.
            metrics = self.recorder.write_step(groups, batch, result, evaluated | of_pools, samples)
            state.commit(
                Stepped(
                    trained=trained,
                    without_signal=sorted(left_out, key=int),
                    skipped_updates=result.skipped_updates,
                    stall=self.stalls.cause(result, metrics),
                    depth=self.depth.after_step(ledger, state.wait, metrics),
                    outcome=result.outcome if ledger.code else {},
                    pools=pools,
                )
            )
            state.running_batch = None
        return metrics
