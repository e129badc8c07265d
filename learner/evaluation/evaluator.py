"""When the held-out sets are evaluated, and what is kept of the results."""

from collections.abc import Callable

import structlog

from common.caller import for_callbacks
from common.config.fields import suggestion
from common.errors import InputError
from common.messages import Prompt
from learner.algorithms import MINIMISED, REPORTING, parts_of
from learner.evaluation.early_stopping import EarlyStopping
from learner.evaluation.pass_rates import pass_rate_records
from learner.evaluation.round import Evaluation, evaluation_hash
from learner.evaluation.scores import change, held_out_scores, prompt_means
from learner.flow.ledger import Evaluated
from learner.flow.state import State
from learner.storage.files import step_name
from learner.storage.model_card import ModelCard
from learner.storage.run_folder import PASS_RATES, RunFolder
from learner.trainer import Trainer

log = structlog.get_logger()


def _goodness(result: Evaluated, key: str) -> float:
    """The metric, with the sign that makes higher better."""
    return -result.metrics[key] if key.endswith(MINIMISED) else result.metrics[key]


class Evaluator:
    """Only the main thread calls it."""

    def __init__(
        self,
        prompts: dict[str, list[Prompt]],
        state: State,
        trainer: Trainer,
        folder: RunFolder,
        before_each: Callable[[], None] = lambda: None,
    ) -> None:
        config = self._config = state.ledger.config
        self._prompts, self._state = prompts, state
        self._trainer, self._folder, self._before_each = trainer, folder, before_each
        self._unreported: dict[str, float] = {}
        self._objective = next(filter(None, (REPORTING[part].objective for part in parts_of(config))), "")
        self._hash = evaluation_hash(config, prompts)
        self._early_stopping = EarlyStopping(state, f"{self._hash} {config.evaluation.best_metric}")

    def before_training(self) -> dict[str, float]:
        """Metrics of version 0, for the first step's line."""
        ledger = self._state.ledger
        if not self._prompts or ledger.version > 0:
            return {}
        if not self._earlier("before"):
            self._evaluate_now("before")
        return ledger.evaluations["before"].metrics

    def after_training(self) -> dict[str, float]:
        state, ledger = self._state, self._state.ledger
        if not self._prompts or ledger.version == 0:
            return {}
        # An evaluation that began at the last step serves as the final one. An older one is finished first.
        if state.evaluation and state.evaluation.step != ledger.version:
            self._wait()
            self._finish("during")
        if not self._has_after():
            self._evaluate_now("after")
        return ledger.evaluations["after"].metrics

    def begin_if_due(self) -> None:
        every, version = self._config.evaluation.every, self._state.ledger.version
        is_due = self._prompts and every and version % every == 0
        if not is_due or self._state.next_batch() == [] or self._has_after():
            return
        self._unreported = self.collect()  # the last one may have ended during the step
        if self._state.evaluation:
            log.warning("evaluation skipped: the last one is still running", step=version)
            return
        self._begin()
        # The weights that are kept, or that the run ends with, must be those that were scored.
        # And a held-out loss is measured on the learner's weights, at the evaluation's end.
        config = self._config
        if (
            config.learner.keep_best_model
            or config.evaluation.early_stopping
            or config.algorithm.needs.examples
        ):
            self._wait()
            self._unreported = self._finish("during")

    def collect(self) -> dict[str, float]:
        """For a step's line: the metrics of one evaluation that has ended, if one has."""
        metrics, self._unreported = self._unreported, {}
        return metrics or self._finish("during")

    def _earlier(self, label: str) -> Evaluated | None:
        """The evaluation with this label, unless a resume has changed the sets or how they are scored."""
        found = self._state.ledger.evaluations.get(label)
        return found if found and found.settings_hash == self._hash else None

    def _has_after(self) -> bool:
        return (after := self._earlier("after")) is not None and after.step == self._state.ledger.version

    def _evaluate_now(self, label: str) -> None:
        evaluation = self._state.evaluation or self._begin()
        if not self._config.algorithm.needs.world_model:
            self._add_baselines(evaluation)
        self._wait()
        self._finish(label)

    def _add_baselines(self, evaluation: Evaluation) -> None:
        with self._state.changed:
            for choice in self._config.algorithm.needs.baselines:
                evaluation.add(choice)

    def _begin(self) -> Evaluation:
        state = self._state
        self._before_each()
        with state.changed:
            state.evaluation = evaluation = Evaluation(self._config, self._prompts, state.ledger.version)
            if self._config.algorithm.needs.world_model:  # only a search shows what that has learned
                self._add_baselines(evaluation)
            state.changed.notify_all()
        log.info("evaluating", step=evaluation.step, prompts=sum(map(len, self._prompts.values())))
        return evaluation

    def _wait(self) -> None:
        """Pause training until the evaluation ends, so that the current version samples all that is left."""
        state, evaluation = self._state, self._state.evaluation
        assert evaluation
        with state.changed:
            evaluation.take_all_generators()
            state.changed.notify_all()
        state.wait_for(lambda: evaluation.finished or None)

    def _finish(self, label: str) -> dict[str, float]:
        """End the evaluation and return its metrics, unless there is none or it still runs."""
        with self._state.changed:
            evaluation = self._state.evaluation
            if evaluation is None or not evaluation.finished:
                return {}
            self._state.evaluation = None
        result = self._result(evaluation, label)
        if self._config.learner.steps == 0:
            records = pass_rate_records(self._prompts, evaluation.done, self._trainer.algorithm)
            self._folder.write_lines(PASS_RATES, records)
        key = self._deciding_key(result)
        self._keep_if_best(result, key)
        if key and label != "after":
            self._early_stopping.note(result.step, _goodness(result, key))
            if self._state.stopped_early:  # so this one is the final one
                result = result.model_copy(update={"label": "after"})
        if result.label != "during":
            self._state.commit(result)
        baselines = (f"{choice}/reward" for choice in self._config.algorithm.needs.baselines)
        logged = "reward", "pass@1", self._objective, *baselines
        keys = [f"eval/{name}/{key}" for name in self._prompts for key in logged]
        shown = {key.removeprefix("eval/"): result.metrics[key] for key in keys if key in result.metrics}
        log.info("evaluated", step=result.step, **shown, **for_callbacks(result.metrics))
        return result.metrics

    def _result(self, evaluation: Evaluation, label: str) -> Evaluated:
        before = self._earlier("before")
        metrics: dict[str, float] = {}
        rewards, objectives = {}, {}
        for name, groups in evaluation.done.items():
            by_learner = self._trainer.score_held_out(groups)
            rewards[name] = prompt_means(groups, map(self._trainer.algorithm.total_rewards, groups))
            objectives[name] = prompt_means(groups, by_learner.objective)
            scores = held_out_scores(groups, rewards[name], self._config) | by_learner.metrics
            scores |= {"step": evaluation.step, "failed_prompts": evaluation.failed[name]}
            if before:
                scores |= change("reward_change", before.prompt_rewards.get(name, {}), rewards[name])
                scores |= change(
                    f"{self._objective}_change", before.prompt_objectives.get(name, {}), objectives[name]
                )
            metrics |= {f"eval/{name}/{key}": value for key, value in scores.items()}
        return Evaluated(
            label=label,
            step=evaluation.step,
            metrics=metrics,
            prompt_rewards=rewards,
            prompt_objectives=objectives,
            settings_hash=self._hash,
        )

    def _deciding_key(self, result: Evaluated) -> str:
        """The metric by which one set of weights is better than another. Empty if this result lacks it."""
        first, named = f"eval/{next(iter(self._prompts))}/", self._config.evaluation.best_metric
        keys = (
            [named, f"eval/{named}", first + named] if named else [first + "reward", first + self._objective]
        )
        key = next((key for key in keys if key in result.metrics), "")
        if named and not key:
            hint = suggestion(named, [each.removeprefix(first) for each in result.metrics])
            fault = f"evaluation.best_metric: the evaluation has no '{named}'; {hint}"
            if result.label == "before":
                raise InputError(fault)
            log.warning(fault)
        return key

    def _keep_if_best(self, result: Evaluated, key: str) -> None:
        """Training has waited for the evaluation, so the trainer still holds the weights that it scored."""
        if not self._config.learner.keep_best_model:
            return
        best, folder = self._earlier("best"), self._folder.models / "best"
        if not best and (former := self._state.ledger.evaluations.get("best")):
            aside = folder.with_name(f"best-{step_name(former.step)}")
            if folder.exists() and not aside.exists():
                folder.rename(aside)
        if key and (best is None or key not in best.metrics or _goodness(result, key) > _goodness(best, key)):
            shown = {"best": result} | ({"before": before} if (before := self._earlier("before")) else {})
            self._trainer.save_model(ModelCard(self._config, result.step, shown), folder)
            self._state.commit(result.model_copy(update={"label": "best"}))
