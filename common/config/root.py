"""The whole config, and the checks that span its sections."""

import hashlib
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from ..keys import DEFAULT_RUN
from .algorithm import AlgorithmConfig
from .algorithm_checks import check_algorithm
from .curriculum import check_curriculum
from .data import DataConfig, HeldOutSet, Rows, Source
from .environment import REWARD, EnvironmentConfig, check_environment, with_implied_settings
from .evaluation import EvaluationConfig
from .fields import Section, refuse_changes
from .generator import GeneratorConfig
from .guard import GuardConfig
from .images import ImagesConfig
from .learner import ADAMW, LearnerConfig
from .model import ModelConfig
from .monitoring import MonitoringConfig
from .rewards import RewardConfig
from .run import RunConfig
from .sampling import SamplingConfig, check_sampling
from .teacher import Teacher, TeacherConfig
from .teaching_checks import check_teaching
from .weights import WeightsConfig


class Config(Section):
    run: RunConfig
    model: ModelConfig
    data: DataConfig
    images: ImagesConfig = ImagesConfig()
    rewards: list[RewardConfig] = Field(default_factory=list)
    environment: EnvironmentConfig | None = None
    sampling: SamplingConfig = SamplingConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    teacher: TeacherConfig | None = None
    learner: LearnerConfig = LearnerConfig()
    guard: GuardConfig | None = None
    generator: GeneratorConfig = GeneratorConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    weights: WeightsConfig = WeightsConfig()
    monitoring: MonitoringConfig = MonitoringConfig()

    @model_validator(mode="before")
    @classmethod
    def _default_run_dir(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(run := values.get("run", {}), dict):
            default = Path.cwd() / "runs" / str(run.get("name", DEFAULT_RUN))
            return {**values, "run": {"dir": str(default), **run}}
        return values

    @model_validator(mode="before")
    @classmethod
    def _implied_by_the_environment(cls, values: Any) -> Any:
        return with_implied_settings(values)

    @model_validator(mode="after")
    def _check(self) -> Self:
        labels = [reward.label for reward in self.rewards]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"two rewards are called '{twice[0]}'; give one of them another name")
        if not (self.data.train or self.data.submitted or self.learner.steps == 0):
            raise ValueError("there is nothing to train on: set data.train, or data.submitted")
        if self.learner.keep_best_model and not self.data.eval:
            raise ValueError("learner.keep_best_model needs a held-out set: set data.eval")
        if self.evaluation.early_stopping and not (self.data.eval and self.evaluation.every):
            raise ValueError("evaluation.early_stopping needs scores: set data.eval and evaluation.every")
        if not (self.evaluation.early_stopping or self.learner.keep_best_model or self.learner.steps == 0):
            reason = "set evaluation.early_stopping or learner.keep_best_model"
            refuse_changes(self.evaluation, ["best_metric"], reason, "evaluation")
        if self.learner.warmup_ratio and self.planned_steps(1) is None:
            raise ValueError("learner.warmup_ratio needs a run with an end: set learner.steps")
        correct = self.evaluation.correct_reward
        if correct is not None and correct.partition("/")[0] not in labels:
            raise ValueError(f"evaluation.correct_reward names '{correct}', which is not among the rewards")
        check_environment(self.environment, self.data, self.algorithm.name, [r.use for r in self.rewards])
        held_out = {f"data.eval.{name}": own for name, own in self.data.eval.items()}
        check_sampling(self.sampling, {"evaluation": self.evaluation, **held_out}, self.algorithm)
        check_teaching(self)
        if self.learner.steps != 0:
            check_algorithm(self.algorithm, self.sampling, self.learner, self.rewards)
            check_curriculum(self)
        return self

    @property
    def scoring(self) -> str:
        """A digest of the settings that decide a group's scores."""
        jepo = self.algorithm.jepo
        deciding = (
            # Without `sources`, the digest is that of runs from before the setting existed.
            [(reward.use, reward.label, reward.args, *reward.sources) for reward in self.rewards],
            jepo.marker,
            jepo.split,
        )
        return hashlib.sha256(repr(deciding).encode()).hexdigest()[:16]

    @property
    def samples(self) -> bool:
        """Whether the run samples at all. Training on examples does only for rewards on held-out sets."""
        return not self.algorithm.needs.examples or bool(self.data.eval and self.rewards)

    @property
    def roles(self) -> list[str]:
        """The kinds of worker that the run needs."""
        return ["generator", "reward"] * self.samples + ["teacher"] * bool(self.teachers)

    def is_supervised(self, source: Rows | None) -> bool:
        """Whether a source's rows are examples. None stands for submitted rows."""
        if isinstance(source, HeldOutSet) and self.environment:
            return not self.samples
        return self.algorithm.needs.examples or (isinstance(source, Source) and source.supervised)

    def teacher_of(self, source: Rows | None) -> Teacher | None:
        teacher = (source and source.teacher) or self.teacher
        is_sampled = not (self.algorithm.needs.examples or self.is_supervised(source))
        return teacher if teacher and teacher.teaches and is_sampled else None

    @property
    def all_teachers(self) -> list[Teacher]:
        """Of each source that has one."""
        sources = [*self.data.train, *self.data.eval.values(), *[None] * self.data.submitted]
        return [teacher for source in sources if (teacher := self.teacher_of(source))]

    @property
    def teachers(self) -> dict[str, Teacher]:
        """The models that the teacher role runs, by their ids."""
        return {teacher.id: teacher for teacher in self.all_teachers if teacher.name}

    @property
    def teacher_settings(self) -> TeacherConfig:
        return self.teacher or TeacherConfig()

    @property
    def own_code(self) -> dict[str, tuple[str, str | None]]:
        """The user's code that the learner runs, by setting: `where:name`, and the folder for its imports."""
        rules = {"algorithm.loss": self.algorithm.loss, "algorithm.advantage": self.algorithm.advantage}
        places = {setting: (use, self.algorithm.folder) for setting, use in rules.items() if ":" in use}
        if (use := self.learner.optimizer) != ADAMW:
            places["learner.optimizer"] = use if ":" in use else ":".join(use.rsplit(".", 1)), None
        return places

    @property
    def tower_may_change(self) -> bool:
        """A saved adapter, or a module that is trained whole beside one, may lie in the vision tower too."""
        lora = self.model.lora
        return self.images.train_tower or bool(lora and (lora.adapter or lora.modules_to_save))

    @property
    def reward_weights(self) -> dict[str, float]:
        return {name: weight for reward in self.rewards for name, weight in reward.weights.items()}

    @property
    def gates(self) -> list[str]:
        """The rewards, or parts of one, that open a gate."""
        return [reward.gate.reward for reward in self.rewards if reward.gate]

    def parts_in_use(self, label: str) -> list[str]:
        """Those of this reward that a weight, a gate, the evaluation or the curriculum names."""
        names = [*self.reward_weights, *self.gates, self.evaluation.correct_reward or ""]
        names.append((self.data.curriculum and self.data.curriculum.reward) or "")
        return [name.removeprefix(f"{label}/") for name in names if name.startswith(f"{label}/")]

    @property
    def for_ready_text(self) -> Self:
        """Without the environment's return, which only a played episode has."""
        return self.model_copy(update={"rewards": [r for r in self.rewards if r.use != REWARD]})

    @property
    def epochs(self) -> int | None:
        """Passes over the data, or None for no end."""
        if self.data.epochs == "auto":
            return 1 if self.learner.steps is None else None
        return self.data.epochs

    def planned_steps(self, rows: int) -> int | None:
        """When a run over this many rows ends, if no row is skipped. None for a run with no end."""
        ends = self.epochs is not None and not self.data.submitted
        by_data = -(-rows * (self.epochs or 0) // self.learner.groups_per_step) if ends else None
        return min((steps for steps in (self.learner.steps, by_data) if steps is not None), default=None)

    @property
    def longest_completion(self) -> int:
        limits = [held_out.max_new_tokens or 0 for held_out in self.data.eval.values()]
        return max([self.sampling.max_new_tokens, *limits])

    @property
    def longest_sequence(self) -> int:
        return self.data.max_prompt_tokens + self.longest_completion
