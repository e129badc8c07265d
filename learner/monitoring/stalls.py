"""Detects a run that has stopped learning, ends it, and gives the command that goes back to a checkpoint."""

import contextlib
import shlex
from pathlib import Path

from common.config import Config
from common.errors import RunError
from learner.flow.ledger import Ledger
from learner.monitoring.alerts import Alert
from learner.monitoring.history import History
from learner.storage.checkpoints import Checkpoints, DamagedCheckpoint, verify
from learner.storage.journal import Journal
from learner.trainer import StepResult, Trainer

_WARN_AFTER = 5
_NO_GRADIENT, _EXPLODED = 1e-12, 1e8
_MOST_GROWTH = 1000
"""The limit on the growth of the weights' norm. Diverged weights are often still finite."""


class Collapse(RunError):
    """Training has gone wrong in a way that an earlier step and a lower learning rate may mend."""

    def __init__(self, message: str, symptom: str) -> None:
        super().__init__(message)
        self.symptom = symptom


def spared_versions(ledger: Ledger, checkpoints: Checkpoints) -> list[int]:
    """The checkpoints that rotation must keep: the last known healthy one, and the last before a stall."""
    if not ledger.stalled_steps and ledger.config.learner.keep_checkpoints == 1:
        return []
    began = ledger.version - ledger.stalled_steps
    return _known_healthy(ledger, checkpoints)[-1:] + [v for v in checkpoints.versions() if v <= began][-1:]


def last_sound_version(ledger: Ledger) -> int:
    """The last one whose own samples gave a gradient. Stale groups give one even after the model diverges."""
    return ledger.version - ledger.stalled_steps - ledger.config.algorithm.max_staleness - 1


def _known_healthy(ledger: Ledger, checkpoints: Checkpoints) -> list[int]:
    return [version for version in checkpoints.versions() if version <= last_sound_version(ledger)]


class Stalls:
    """Only the main thread calls it. Create it before recovery, since it notes the starting weights' norm."""

    def __init__(self, config: Config, trainer: Trainer, checkpoints: Checkpoints) -> None:
        self._config, self._trainer, self._checkpoints = config, trainer, checkpoints
        self._loaded_norm = trainer.weight_norm()
        self._steps = 0
        history = History.read(Path(config.run.dir, "metrics.jsonl"))
        self._rewards: list[float] = []
        """The lowest and the highest total reward so far."""
        for line in [*history.first, *history.recent]:
            self._note_rewards(line)

    def check_resumed_weights(self, ledger: Ledger) -> None:
        """A run folder of an earlier release, or the checkpoint of a branch, may hold ruined weights."""
        if fault := self._fault_of_weights():
            healthy = next(filter(self._is_sound, reversed(self._checkpoints.versions())), None)
            raise RunError(
                f"The weights of step {ledger.version} are ruined: {fault}. {self._recovery_advice(healthy)}"
            )

    def check_new_weights(self, ledger: Ledger) -> None:
        """Call it before the step is journalled, so that ruined weights reach no file and no generator."""
        if fault := self._fault_of_weights():
            healthy = self._healthy_version(ledger)
            raise Collapse(
                f"Step {ledger.version + 1} ruined the weights: {fault}. They were neither published nor "
                f"saved, so with milder settings the run resumes from step {ledger.version}. "
                + self._recovery_advice(healthy),
                f"step {ledger.version + 1} ruined the weights, as {fault}",
            )

    def cause(self, result: StepResult, metrics: dict[str, float]) -> str:
        """Why this step has taught nothing. Empty if it has, or if there was nothing left to teach."""
        self._steps += 1
        self._note_rewards(metrics)
        if result.warming_up:
            return ""
        if not result.updates:
            return (
                "the gradient was not finite" if result.skipped_updates else "no token was left to train on"
            )
        norm = result.metrics["grad_norm"]
        if norm > _EXPLODED:
            return f"the gradient's norm was {norm:.2g}"
        # A KL or entropy term has a gradient too, but teaches nothing of the task.
        from_rewards_alone = self._config.algorithm.needs.differing_rewards
        if not any(map(any, result.advantages)) and (from_rewards_alone or norm <= _NO_GRADIENT):
            solved = bool(self._rewards) and self._rewards[0] < self._rewards[1] == metrics.get("reward_min")
            return "" if solved else "no group's rewards differed, so they gave no gradient"
        return "" if norm > _NO_GRADIENT else "the gradient was 0"

    def alert(self, ledger: Ledger) -> Alert | None:
        if ledger.stalled_steps < _WARN_AFTER:
            return None
        limit = self._config.run.max_stalled_steps
        guarded = self._config.guard and ledger.stalled_steps < ledger.version
        ending = "The guard rewinds it" if guarded else "It stops"
        end = f"{ending} after {limit} such steps (run.max_stalled_steps). " if limit else ""
        return Alert("stalled", f"the run {_symptom(ledger)}", end + self._advice(ledger))

    def check_limit(self, ledger: Ledger, *, at_end: bool = False) -> None:
        limit = self._config.run.max_stalled_steps
        # After a resume the cause may be fixed, but the groups that were already in flight cannot show that.
        had_a_chance = at_end or self._steps >= min(limit or 0, self._config.algorithm.max_staleness + 2)
        if limit and ledger.stalled_steps >= limit and had_a_chance:
            message = f"The run {_symptom(ledger)}. To let it go on, raise run.max_stalled_steps. "
            message += self._advice(ledger)
            if ledger.stalled_steps == ledger.version:  # no step has moved the weights, so none is to blame
                raise RunError(message)
            raise Collapse(
                message, f"{ledger.stalled_steps} steps in a row taught nothing, as {ledger.stall}"
            )

    def _note_rewards(self, metrics: dict[str, float]) -> None:
        if seen := self._rewards + [metrics[key] for key in ("reward_min", "reward_max") if key in metrics]:
            self._rewards = [min(seen), max(seen)]

    def _fault_of_weights(self) -> str | None:
        norm = self._trainer.weight_norm()
        if norm <= _MOST_GROWTH * max(self._loaded_norm, 1):
            return None
        return f"their norm is {norm:.3g}, where the model began with {self._loaded_norm:.3g}"

    def _is_sound(self, version: int) -> bool:
        with contextlib.suppress(DamagedCheckpoint):
            verify(path := self._checkpoints.path(version))
            self._trainer.load_state(path)
            return not self._fault_of_weights()
        return False

    def _healthy_version(self, ledger: Ledger) -> int | None:
        if ledger.stalled_steps:
            return max(_known_healthy(ledger, self._checkpoints), default=None)
        return max(self._checkpoints.versions(), default=None)

    def _advice(self, ledger: Ledger) -> str:
        if ledger.stalled_steps == ledger.version:
            return "No step has had a gradient yet: read some samples, and try `rollstream score`."
        return self._recovery_advice(self._healthy_version(ledger))

    def _recovery_advice(self, healthy: int | None) -> str:
        """A command that goes back, with a lower learning rate: the checkpoint's, or else a tenth."""
        folder, now = Path(self._config.run.dir), self._config.learner
        then = (healthy is not None and self._checkpoints.learner_settings(healthy)) or now
        rate = then.learning_rate if 0 < then.learning_rate < now.learning_rate else now.learning_rate / 10
        if (step := healthy or 0) in Journal(folder / "journal").versions():
            command = ["rollstream", "rewind", str(folder), "--to", str(step)]
        else:
            branch = "null" if healthy is None else self._checkpoints.path(healthy)
            command = ["rollstream", "run", str(folder / "config.yaml"), f"run.dir={folder}-from-{step}"]
            command.append(f"run.branch_from={branch}")
        command.append(f"learner.learning_rate={rate:g}")
        if then.weight_decay < now.weight_decay:
            command.append(f"learner.weight_decay={then.weight_decay:g}")
        goal = (
            "No checkpoint is known to be healthy. To start again"
            if healthy is None
            else f"To go back to step {healthy}"
        )
        return f"{goal}, run `{shlex.join(command)}`"


def _symptom(ledger: Ledger) -> str:
    return f"has learned nothing in its last {ledger.stalled_steps} steps: {ledger.stall}"
