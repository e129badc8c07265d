"""Settings of the update rule, and the combinations that make no sense."""

import re
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from .fields import Function, Section, suggestion
from .learner import LearnerConfig
from .priorzero import PriorZeroConfig
from .rewards import RewardConfig
from .run import SamplingConfig

Aggregation = Literal["token_mean", "seq_mean_token_mean", "constant"]

_BOUNDS = {
    "token_truncate": (0.0, 2.0),
    "token_mask": (0.5, 5.0),
    "sequence_truncate": (0.0, 2.0),
    "sequence_mask": (0.5, 2.0),
}
_LOSS_SETTINGS = {
    "ppo": ("clip_low", "clip_high", "dual_clip"),
    "gspo": ("clip_low", "clip_high"),
    "cispo": ("cispo_cap",),
    "drpo": ("drpo_delta",),
}


def _refuse_changes(section: Section, names: Sequence[str], reason: str, prefix: str = "algorithm") -> None:
    """Settings are compared with their defaults, because a dumped config names every one."""
    for name in names:
        if getattr(section, name) != type(section).model_fields[name].default:
            raise ValueError(f"{prefix}.{name} would have no effect: {reason}")


class CorrectionConfig(Section):
    mode: Literal[
        "auto", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "direct", "none"
    ] = "auto"
    """How the sampler's log-probs correct the loss. `auto`: `direct` for CISPO and DRPO, else the first."""
    low: float | None = Field(None, ge=0, le=1)
    """In the `_mask` modes, a weight below this becomes 0. Default: 0.5."""
    high: float | None = Field(None, ge=1)
    """A weight above this is truncated or becomes 0. Default: 2, or 5 for `token_mask`."""
    geometric: tuple[float, float] | None = None
    """Reject a completion whose geometric mean ratio of learner to sampler is outside `[low, high]`."""
    negative_drift: float | None = Field(None, ge=0)
    """Reject a completion with a negative advantage whose mean log-prob has fallen by more than this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.geometric and not 0 <= self.geometric[0] < 1 < self.geometric[1]:
            raise ValueError("geometric must be [low, high] with 0 ≤ low < 1 < high, such as [0.99, 1.01]")
        return self


class JepoConfig(Section):
    marker: str = Field("<answer>", min_length=1)
    """The text that ends the chain of thought."""
    split: Function | None = None
    """In place of the marker: a function from a completion's text to its chain (a prefix), or `None`."""
    before_reference: str | None = None
    """Text between the marker and the reference. Default: by the marker, nothing, a space or a blank line."""
    after_reference: str | None = None
    """Text between the reference and the end token. Default: what closes a marker such as `<answer>`."""
    missing_marker: Literal["append", "leave_out"] = "append"
    """What becomes of a chain without the marker. It takes the format penalty either way."""
    bound: Literal["multi_sample", "single_sample"] = "multi_sample"
    """The lower bound on the reference's log-likelihood that is raised."""
    loss: Literal["unnorm_jepo", "norm_jepo"] = "unnorm_jepo"
    """`norm_jepo` divides each chain's terms by its length."""
    supervised_weight: float = Field(0.01, ge=0)
    """Weight of the reference's own log-likelihood. Use 1 for long references, such as proofs."""
    format_weight: float = Field(1.0, ge=0)
    """Weight of the advantage for writing the marker."""
    max_chain_weight: float = Field(2.0, ge=1)
    """A stale chain's weight stays within this factor of its group's geometric mean."""
    hybrid: bool = False
    """Use JEPO only on groups where no completion earned a reward above 0, and the rewards on the others."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.marker.strip() or self.marker.endswith(" "):
            raise ValueError(
                "the marker is blank or ends in a space, which a tokenizer joins to the model's own answer; "
                "move the space to before_reference"
            )
        if self.split:
            _refuse_changes(self, ["marker"], "the split function takes its place", "algorithm.jepo")
        return self

    @property
    def around_reference(self) -> tuple[str, str]:
        """The texts before and after the reference."""
        if self.split:
            before, after = "", ""
        elif tag := re.search(r"<(/?)([\w-]+)>$", self.marker):
            before, after = ("\n\n", "") if tag[1] else ("", f"</{tag[2]}>")
        elif self.marker[-1] in "{[(":
            before, after = "", {"{": "}", "[": "]", "(": ")"}[self.marker[-1]]
        else:
            before, after = "" if self.marker[-1].isspace() else " ", ""
        return (
            before if self.before_reference is None else self.before_reference,
            after if self.after_reference is None else self.after_reference,
        )


class AlgorithmConfig(Section):
    refused: ClassVar[dict[str, str]] = dict.fromkeys(
        ("gamma", "lam", "critic"), "there is no critic, and rewards are not discounted"
    )

    name: Literal["grpo", "gdpo", "jepo", "priorzero"] = "grpo"
    """The update rule."""
    max_staleness: int = Field(4, ge=0)
    """The most versions by which a trained group may lag. 0 is synchronous, on-policy training."""
    advantage: Literal["grpo", "dr_grpo", "rloo", "reinforce", "batch_scaled", "reward_to_go"] = "grpo"
    """How the sum of the rewards becomes an advantage. GDPO has its own way."""
    redistribution: Literal["none", "explicit", "implicit"] = "none"
    """Favour early tokens, by spreading the reward over the tokens or by fading the advantage."""
    loss: Literal["ppo", "cispo", "gspo", "drpo"] = "ppo"
    """The loss of one token."""
    clip_low: float | None = Field(None, gt=0, le=1)
    """The ratio is clipped at 1 minus this. Default: 0.2, or 0.0003 for GSPO."""
    clip_high: float | None = Field(None, gt=0)
    """The ratio is clipped at 1 plus this. Default: 0.28, or 0.0004 for GSPO."""
    dual_clip: float | None = Field(3.0, gt=1)
    """PPO's cap on the ratio where the advantage is negative. `null` turns it off."""
    cispo_cap: float = Field(5.0, ge=1)
    """CISPO's cap on the ratio."""
    drpo_delta: float = Field(12.5, gt=0)
    """The move in a token's probability at which DRPO's gradient has faded to 0."""
    aggregation: Literal["auto"] | Aggregation = "auto"
    """`auto`: `seq_mean_token_mean` for GSPO, `constant` for Dr. GRPO and DRPO, else `token_mean`."""
    updates_per_step: int = Field(1, ge=1)
    """Optimiser updates in a step, each on its own share of the groups."""
    correction: CorrectionConfig = CorrectionConfig()
    """The correction for completions that older weights sampled."""
    kl_weight: float | None = Field(None, ge=0)
    """Weight of the KL penalty to the starting model. Default: 0, or 0.001 for JEPO."""
    kl_estimator: Literal["weighted_k3", "k3", "k2"] = "weighted_k3"
    """How the KL penalty is estimated from the sampled tokens."""
    entropy_weight: float = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    truncated_reward: Literal["zero", "keep", "soft"] = "keep"
    """What a completion that hit the length limit earns."""
    soft_buffer: int | None = Field(None, ge=1)
    """The `soft` penalty grows over this many last tokens before the limit. Default: a fifth of the limit."""
    soft_penalty: float = Field(1.0, gt=0)
    """The `soft` penalty at the limit."""
    soft_reward: str | None = None
    """Under GDPO with several rewards, the one that takes the `soft` penalty."""
    mask_truncated: bool = False
    """Leave truncated completions out of the loss. Their rewards still count in the group's statistics."""
    dynamic_sampling: bool = False
    """Drop groups without signal and sample others in their place."""
    dynamic_sampling_batches: int = Field(10, ge=1)
    """After dropping this many batches' worth in one step, train on what there is."""
    jepo: JepoConfig = JepoConfig()
    """Settings of `name: jepo`."""
    priorzero: PriorZeroConfig = PriorZeroConfig()
    """Settings of `name: priorzero`."""

    @property
    def trains_on_rewards(self) -> bool:
        return self.name != "jepo" or self.jepo.hybrid

    @property
    def kl_coefficient(self) -> float:
        if self.kl_weight is None:
            return 1e-3 if self.name == "jepo" else 0.0
        return self.kl_weight

    @property
    def needs_reference(self) -> bool:
        """Whether a frozen model must be loaded for the KL penalty."""
        return self.kl_coefficient > 0

    @property
    def clip_range(self) -> tuple[float, float]:
        low, high = (3e-4, 4e-4) if self.loss == "gspo" else (0.2, 0.28)
        return 1 - (self.clip_low or low), 1 + (self.clip_high or high)

    @property
    def correction_mode(self) -> str:
        if self.correction.mode != "auto":
            return self.correction.mode
        return "direct" if self.loss in ("cispo", "drpo") else "token_truncate"

    @property
    def weight_range(self) -> tuple[float, float]:
        low, high = _BOUNDS.get(self.correction_mode, _BOUNDS["token_truncate"])
        return low if self.correction.low is None else self.correction.low, self.correction.high or high

    @property
    def aggregation_mode(self) -> Aggregation:
        if self.name == "jepo":
            return "token_mean" if self.jepo.loss == "unnorm_jepo" else "seq_mean_token_mean"
        if self.aggregation != "auto":
            return self.aggregation
        if self.loss == "gspo":
            return "seq_mean_token_mean"
        return "constant" if self.advantage == "dr_grpo" or self.loss == "drpo" else "token_mean"


def check_algorithm(
    algorithm: AlgorithmConfig,
    sampling: SamplingConfig,
    learner: LearnerConfig,
    rewards: Sequence[RewardConfig],
) -> None:
    """Raise `ValueError`, with the reason, for settings that contradict each other or would be ignored."""
    weights = {name: weight for reward in rewards for name, weight in reward.weights.items() if weight}
    if algorithm.trains_on_rewards and not weights:
        name = "the JEPO hybrid" if algorithm.name == "jepo" else algorithm.name
        raise ValueError(f"{name} needs a reward with a weight other than 0: add one under 'rewards'")
    if algorithm.updates_per_step > learner.groups_per_step:
        raise ValueError(
            f"algorithm.updates_per_step is {algorithm.updates_per_step}, but a step has only "
            f"{learner.groups_per_step} groups to share among its updates: raise learner.groups_per_step"
        )
    _check_jepo(algorithm)
    if algorithm.name == "priorzero":
        others = [
            key for key in AlgorithmConfig.model_fields if key not in ("name", "max_staleness", "priorzero")
        ]
        _refuse_changes(algorithm, others, "PriorZero has its own losses, under algorithm.priorzero")
    else:
        _refuse_changes(algorithm, ["priorzero"], f"algorithm.name is {algorithm.name}")
        _check_advantage(algorithm, sampling)
    _check_loss(algorithm)
    _check_truncation(algorithm, sampling, weights)
    _check_gates(rewards)


def _check_jepo(algorithm: AlgorithmConfig) -> None:
    if algorithm.name != "jepo":
        _refuse_changes(algorithm, ["jepo"], f"algorithm.name is {algorithm.name}")
        return
    _refuse_changes(algorithm, ["aggregation"], "under JEPO, algorithm.jepo.loss decides it")
    if algorithm.correction_mode == "none":
        _refuse_changes(algorithm.jepo, ["max_chain_weight"], "the correction is off", "algorithm.jepo")
    if algorithm.jepo.hybrid:
        if algorithm.loss == "gspo" and algorithm.jepo.loss != "norm_jepo":
            raise ValueError("GSPO needs a mean over each completion: set algorithm.jepo.loss to norm_jepo")
        return
    reason = "JEPO has its own advantage and loss, and trains on no reward unless jepo.hybrid is set"
    of_rewards = ["advantage", "redistribution", "truncated_reward", "mask_truncated", "dynamic_sampling"]
    _refuse_changes(algorithm, [*of_rewards, "loss", *_LOSS_SETTINGS["ppo"]], reason)
    _refuse_changes(algorithm.correction, ["geometric", "negative_drift"], reason, "algorithm.correction")
    if algorithm.correction_mode not in ("token_truncate", "none"):
        raise ValueError("JEPO weighs stale chains itself: set algorithm.correction.mode to auto or none")


def _check_advantage(algorithm: AlgorithmConfig, sampling: SamplingConfig) -> None:
    if algorithm.name == "gdpo":
        _refuse_changes(algorithm, ["advantage"], "GDPO normalises each reward itself")
    if sampling.group_size == 1:
        if algorithm.name == "jepo" or algorithm.advantage not in ("reinforce", "reward_to_go"):
            raise ValueError(
                "sampling.group_size is 1, so a completion has no other to be compared with and every "
                "advantage is 0: raise it, or use algorithm.name grpo with algorithm.advantage reinforce"
            )
        if algorithm.dynamic_sampling:
            raise ValueError("dynamic sampling would drop every group of 1: raise sampling.group_size")
    if algorithm.redistribution == "explicit" and algorithm.advantage != "reward_to_go":
        raise ValueError(
            "explicit redistribution changes nothing for an estimator that adds the tokens' rewards up "
            "again: use implicit, or algorithm.name grpo with algorithm.advantage reward_to_go"
        )


def _check_loss(algorithm: AlgorithmConfig) -> None:
    own, mode = _LOSS_SETTINGS[algorithm.loss], algorithm.correction_mode
    others = [name for names in _LOSS_SETTINGS.values() for name in names if name not in own]
    _refuse_changes(algorithm, others, f"algorithm.loss is {algorithm.loss}")
    if algorithm.loss in ("ppo", "gspo") and algorithm.updates_per_step == 1 and mode != "direct":
        reason = "the ratio is 1 unless algorithm.updates_per_step is above 1 or the correction is direct"
        _refuse_changes(algorithm, own, reason)
    if algorithm.loss in ("cispo", "drpo") and mode in _BOUNDS:
        raise ValueError(
            f"{algorithm.loss} takes its ratio against the sampler, so the weight {mode} would correct "
            "twice: set algorithm.correction.mode to auto"
        )
    unused = [] if mode.endswith("_mask") else ["low"] if mode in _BOUNDS else ["low", "high"]
    _refuse_changes(algorithm.correction, unused, f"the mode is {mode}", "algorithm.correction")
    if not algorithm.needs_reference:
        _refuse_changes(algorithm, ["kl_estimator"], "algorithm.kl_weight is 0")


def _check_truncation(
    algorithm: AlgorithmConfig, sampling: SamplingConfig, weights: dict[str, float]
) -> None:
    if algorithm.truncated_reward != "soft":
        soft = ["soft_buffer", "soft_penalty", "soft_reward"]
        _refuse_changes(algorithm, soft, "algorithm.truncated_reward is not soft")
        return
    if (algorithm.soft_buffer or 0) > sampling.max_new_tokens:
        raise ValueError("algorithm.soft_buffer is above sampling.max_new_tokens: lower it")
    if algorithm.name != "gdpo":
        _refuse_changes(algorithm, ["soft_reward"], "only under GDPO does one reward take the penalty")
        return
    if algorithm.soft_reward is None and len(weights) > 1:
        raise ValueError(
            "GDPO normalises each reward apart, so one of them must take the soft penalty: "
            f"set algorithm.soft_reward to one of {', '.join(weights)}"
        )
    name = algorithm.soft_reward or next(iter(weights))
    if name not in weights:
        raise ValueError(
            f"algorithm.soft_reward: '{name}' is no reward that trains; {suggestion(name, list(weights))}"
        )
    if weights[name] < 0:
        raise ValueError(f"'{name}' has a negative weight, which would turn the soft penalty into a bonus")


def _check_gates(rewards: Sequence[RewardConfig]) -> None:
    labels = [reward.label for reward in rewards]
    for reward in rewards:
        if reward.gate is None:
            continue
        gate = reward.gate.reward
        if not any(gate == label or gate.startswith(f"{label}/") for label in labels):
            raise ValueError(
                f"'{reward.label}' is gated on '{gate}', which is no reward; {suggestion(gate, labels)}"
            )
        if min(reward.weights.values()) < 0:
            raise ValueError(
                f"'{reward.label}' has a negative weight, so its gate would pay the model for failing "
                f"'{gate}': remove the gate"
            )
