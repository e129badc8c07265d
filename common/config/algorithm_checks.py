"""Checks for settings of the algorithm that contradict each other."""

from collections.abc import Sequence

from .algorithm import LOSSES, WEIGHT_BOUNDS, AlgorithmConfig
from .fields import refuse_changes, suggestion
from .learner import LearnerConfig
from .rewards import RewardConfig
from .sampling import SamplingConfig


def check_algorithm(
    algorithm: AlgorithmConfig,
    sampling: SamplingConfig,
    learner: LearnerConfig,
    rewards: Sequence[RewardConfig],
) -> None:
    """Raise `ValueError`, with the reason, for settings that contradict each other or would be ignored."""
    weights = {name: weight for reward in rewards for name, weight in reward.weights.items() if weight}
    if algorithm.needs.rewards and not weights:
        name = "the JEPO hybrid" if algorithm.name == "jepo" else algorithm.name
        raise ValueError(f"{name} needs a reward with a weight other than 0: add one under 'rewards'")
    if algorithm.updates_per_step > learner.groups_per_step:
        raise ValueError(
            f"algorithm.updates_per_step is {algorithm.updates_per_step}, but a step has only "
            f"{learner.groups_per_step} groups to share among its updates: raise learner.groups_per_step"
        )
    _check_jepo(algorithm)
    if algorithm.name == "priorzero":
        shared = ["name", "max_staleness", "adaptive_staleness", "max_mismatch_kl", "priorzero"]
        shared += ["loss"] * (algorithm.loss == "ppo")  # as in the settings of older runs
        shared += ["kl_weight"] * bool(algorithm.needs.world_model)
        others = [key for key in AlgorithmConfig.model_fields if key not in shared]
        refuse_changes(algorithm, others, "PriorZero has its own losses, under algorithm.priorzero")
    elif algorithm.needs.examples:
        shared = ["name", "max_staleness", "adaptive_staleness", "updates_per_step"]
        others = [key for key in AlgorithmConfig.model_fields if key not in shared]
        refuse_changes(algorithm, others, "sft minimises the cross-entropy of examples, and samples nothing")
    elif algorithm.needs.teacher:
        reason = "distill trains on no reward; for rewards and a teacher, set algorithm.name to grpo or gdpo"
        of_rewards = ["advantage", "advantage_args", "redistribution", "truncated_reward", "dynamic_sampling"]
        refuse_changes(algorithm, [*of_rewards, "priorzero"], reason)
    else:
        refuse_changes(algorithm, ["priorzero"], f"algorithm.name is {algorithm.name}")
        _check_advantage(algorithm, sampling)
    if not algorithm.dynamic_sampling:
        refuse_changes(algorithm, ["dynamic_sampling_batches"], "algorithm.dynamic_sampling is off")
    if not algorithm.adaptive_staleness:
        refuse_changes(algorithm, ["max_mismatch_kl"], "algorithm.adaptive_staleness is off")
    _check_loss(algorithm)
    _check_truncation(algorithm, sampling, weights)
    _check_gates(rewards)


def _check_jepo(algorithm: AlgorithmConfig) -> None:
    if algorithm.name != "jepo":
        refuse_changes(algorithm, ["jepo"], f"algorithm.name is {algorithm.name}")
        return
    refuse_changes(algorithm, ["aggregation"], "under JEPO, algorithm.jepo.loss decides it")
    if algorithm.correction_mode == "none":
        refuse_changes(algorithm.jepo, ["max_chain_weight"], "the correction is off", "algorithm.jepo")
    if algorithm.loss_traits.corrects_chains:
        reason = f"algorithm.loss is {algorithm.loss_name}, which weighs each token of a chain"
        refuse_changes(algorithm.jepo, ["max_chain_weight"], reason, "algorithm.jepo")
    if algorithm.jepo.hybrid:
        if algorithm.loss == "gspo" and algorithm.jepo.loss != "norm_jepo":
            raise ValueError("GSPO needs a mean over each completion: set algorithm.jepo.loss to norm_jepo")
        return
    reason = "JEPO has its own advantage and loss, and trains on no reward unless jepo.hybrid is set"
    of_rewards = ["advantage", "redistribution", "truncated_reward", "mask_truncated", "dynamic_sampling"]
    refuse_changes(algorithm, [*of_rewards, *LOSSES["ppo"].settings], reason)
    if algorithm.loss_name != "ppo" and not algorithm.loss_traits.corrects_chains:
        refuse_changes(algorithm, ["loss"], reason)
    refuse_changes(algorithm.correction, ["geometric", "negative_drift"], reason, "algorithm.correction")
    if algorithm.loss_name == "ppo" and algorithm.correction_mode not in ("token_truncate", "none"):
        raise ValueError("JEPO weighs stale chains itself: set algorithm.correction.mode to auto or none")


def _check_advantage(algorithm: AlgorithmConfig, sampling: SamplingConfig) -> None:
    if algorithm.name == "gdpo":
        refuse_changes(algorithm, ["advantage"], "GDPO normalises each reward itself")
    if not algorithm.has_own_advantage:
        refuse_changes(algorithm, ["advantage_args"], f"algorithm.advantage is {algorithm.advantage}")
    if sampling.group_size == 1:
        needs_no_group = algorithm.has_own_advantage or algorithm.advantage in ("reinforce", "reward_to_go")
        if algorithm.name == "jepo" or not needs_no_group:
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
    own, mode = algorithm.loss_traits.settings, algorithm.correction_mode
    own += ("centering_top_k",) * bool(algorithm.top_logprobs)
    others = [name for loss in LOSSES.values() for name in loss.settings if name not in own]
    others += [] if algorithm.has_own_loss else ["loss_args", "loss_inputs"]
    hint = ", whose settings go in algorithm.loss_args" * algorithm.has_own_loss
    refuse_changes(algorithm, others, f"algorithm.loss is {algorithm.loss_name}{hint}")
    if "clip_low" in own and algorithm.updates_per_step == 1 and mode != "direct":
        reason = "the ratio is 1 unless algorithm.updates_per_step is above 1 or the correction is direct"
        refuse_changes(algorithm, own, reason)
    if algorithm.loss_traits.direct and not algorithm.has_own_loss and mode in WEIGHT_BOUNDS:
        raise ValueError(
            f"{algorithm.loss} takes its ratio against the sampler, so the weight {mode} would correct "
            "twice: set algorithm.correction.mode to auto"
        )
    unused = [] if mode.endswith("_mask") else ["low"] if mode in WEIGHT_BOUNDS else ["low", "high"]
    refuse_changes(algorithm.correction, unused, f"the mode is {mode}", "algorithm.correction")
    if not algorithm.needs_reference_model:
        refuse_changes(algorithm, ["kl_estimator"], "algorithm.kl_weight is 0")


def _check_truncation(
    algorithm: AlgorithmConfig, sampling: SamplingConfig, weights: dict[str, float]
) -> None:
    if algorithm.truncated_reward != "soft":
        soft = ["soft_buffer", "soft_penalty", "soft_reward"]
        refuse_changes(algorithm, soft, "algorithm.truncated_reward is not soft")
        return
    if (algorithm.soft_buffer or 0) > sampling.max_new_tokens:
        raise ValueError("algorithm.soft_buffer is above sampling.max_new_tokens: lower it")
    if algorithm.name != "gdpo":
        refuse_changes(algorithm, ["soft_reward"], "only under GDPO does one reward take the penalty")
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
