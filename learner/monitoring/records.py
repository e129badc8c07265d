"""What a step leaves in `metrics.jsonl`, `samples.jsonl` and the log."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import structlog

from common.caller import for_callbacks
from common.images.marks import with_tags
from common.images.pictures import preview
from common.messages import Scored
from common.segments import added_images
from learner.algorithms import REPORTING
from learner.algorithms.base import Algorithm
from learner.data.training import TrainingData
from learner.flow.ledger import Ledger
from learner.monitoring.episodes import episode_metrics, episode_record, episodes_of
from learner.monitoring.monitor import Monitor
from learner.monitoring.profiler import profiled
from learner.storage.run_folder import RunFolder
from learner.trainer import StepResult, Trainer
from learner.weights.publisher import Publisher

log = structlog.get_logger()

_EPISODE_PREVIEWS, _EPISODE_EDGE = 8, 224


@dataclass
class StepRecorder:
    """Only the main thread calls it."""

    ledger: Ledger
    folder: RunFolder
    monitor: Monitor
    trainer: Trainer
    publisher: Publisher
    data: TrainingData
    tokenizer: Any
    _last_step: float = 0
    _waited_s: float = 0

    def start_clock(self) -> None:
        self.trainer.policy.take_timings()  # a replay or an evaluation is no part of the next step
        self._last_step = time.monotonic()

    def timing_step(self) -> AbstractContextManager[None]:
        """The wait for a batch ends here. The block is profiled if the settings ask for it."""
        self._waited_s, ledger = time.monotonic() - self._last_step, self.ledger
        return profiled(ledger.config.monitoring.profile, ledger.version + 1, self.folder.path / "profiles")

    def samples(self, batch: list[Scored], result: StepResult) -> list[dict[str, Any]]:
        step, kept = self.ledger.version + 1, batch[: self.ledger.config.run.samples_per_step]
        pairs = zip(kept, result.advantages, strict=False)
        return [logged_group(step, *pair, self.trainer.algorithm, self.tokenizer) for pair in pairs]

    def write_step(
        self,
        groups: list[Scored],
        batch: list[Scored],
        result: StepResult,
        evaluated: dict[str, float],
        samples: list[dict[str, Any]],
    ) -> dict[str, float]:
        """Call it before the ledger has the step. `batch` is the part of `groups` that was trained."""
        ledger = self.ledger
        metrics = {
            "step": 0,  # keeps the first place, where readers of the file look for it
            # Before ours, so that a name given to `log_metric` cannot replace one of them.
            **self.trainer.algorithm.sample_metrics([*groups, *ledger.filtered]),
            **result.metrics,
            **progress_metrics(ledger, batch),
            **self.monitor.errors.counts,
            **{f"data/skipped/{reason}": count for reason, count in self.data.skipped.items()},
            **self._speed_metrics(_completion_tokens(batch)),
            **self.publisher.take_metrics(),
            **self.monitor.roster.metrics(),
            "epoch": self.data.epoch,
            "skipped_updates": ledger.skipped_updates + result.skipped_updates,
        } | {"step": ledger.version + 1, "time": time.time(), **evaluated}
        self.folder.append_step(metrics, samples)
        return metrics

    def announce_step(self, batch: list[Scored], metrics: dict[str, float]) -> None:
        config, tasks = self.ledger.config, [scored.group.task for scored in batch]
        self.monitor.record(metrics)
        log.debug("tasks trained", task_ids=[t.id for t in tasks], origins=[t.prompt.origin for t in tasks])
        objective = REPORTING[config.algorithm.name].objective
        names = {"reward": "reward", objective: objective.rpartition("/")[2]}
        names |= {"sample/staleness_max": "staleness", "step_time": "seconds"}
        shown = {name: metrics[key] for key, name in names.items() if key in metrics}
        shown |= for_callbacks(metrics)
        log.info("step", step=self.ledger.version, steps=config.planned_steps(self.data.rows), **shown)

    def add_to_last_step(self, metrics: dict[str, float]) -> None:
        if metrics:
            self.folder.amend_last_step(metrics)
            self.monitor.record({"step": self.ledger.version, **metrics})

    def _speed_metrics(self, tokens: int) -> dict[str, float]:
        """A step's time runs from the end of the last step, so it includes the wait for a batch."""
        policy, last, self._last_step = self.trainer.policy, self._last_step, time.monotonic()
        timings, step_s = policy.take_timings(), self._last_step - last
        needed_s = timings["flops"] / policy.matmul_rate
        return {
            "step_time": step_s,
            "perf/rollout_wait_s": self._waited_s,
            "perf/trained_tokens_per_s": tokens / step_s,
            **{f"perf/{name}": value for name, value in timings.items()},
            "perf/mfu_wall_clock": needed_s / step_s,
            "perf/mfu_fwd_bwd": needed_s / (timings["forward_s"] + timings["backward_s"] or step_s),
        }


def logged_group(
    step: int, scored: Scored, advantages: list[float], algorithm: Algorithm, tokenizer: Any
) -> dict[str, Any]:
    """A line of `samples.jsonl`."""
    task, completions = scored.group.task, scored.group.completions
    record = {
        "step": step,
        "task_id": task.id,
        "origin": task.prompt.origin,
        "prompt": task.prompt.content,
        "answer": task.prompt.answer,
        "completions": [
            tokenizer.decode(c.token_ids.tolist(), skip_special_tokens=True) for c in completions
        ],
        "lengths": [c.length for c in completions],
        "versions": [[version for version, _ in c.spans] for c in completions],
        "finish_reasons": [c.finish_reason for c in completions],
        "rewards": scored.scores.rewards,
        "total_rewards": algorithm.total_rewards(scored),
        "advantages": advantages,
    }
    if images := task.prompt.images:
        record["prompt"] = with_tags(task.prompt.content)
        record["images"] = [preview(image.data) | {"tokens": image.length} for image in images]
    if task.prompt.reference:
        record["reference"] = task.prompt.reference
    if episodes := episodes_of([scored]):
        record["completions"] = ["\n".join(turn.reply for turn in each.turns) for each in episodes]
        record["episodes"] = [episode_record(episode, tokenizer) for episode in episodes]
        for own, completion in zip(record["episodes"], completions, strict=False):
            if added := added_images(task.prompt.images, completion.segments)[:_EPISODE_PREVIEWS]:
                own["images"] = [
                    preview(image.data, _EPISODE_EDGE) | {"tokens": image.length} for image in added
                ]
    return record | ({"extras": scored.scores.extras} if scored.scores.extras else {})


def _completion_tokens(batch: Sequence[Scored]) -> int:
    return sum(completion.length for scored in batch for completion in scored.group.completions)


def progress_metrics(ledger: Ledger, batch: Sequence[Scored]) -> dict[str, float]:
    """Counts over the whole run, with this step's batch as trained."""
    completions = [completion for scored in batch for completion in scored.group.completions]
    return {
        "batch/groups": len(batch),
        "sample/batches_ahead": ledger.batches_ahead,
        "sample/spanning_ratio": sum(len(c.spans) > 1 for c in completions) / max(len(completions), 1),
        "ledger/issued": ledger.issued,
        "ledger/trained": ledger.trained + len(batch),
        "num_tokens": ledger.trained_tokens + _completion_tokens(batch),
        **episode_metrics(batch, ledger.config),
        **{f"ledger/dropped/{reason}": count for reason, count in ledger.dropped.items()},
    }
