"""From the scored groups of a held-out set to figures with confidence intervals.

Prompts are the independent units: completions of one prompt are averaged first.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from common.config import Config
from common.config.environment import REWARD
from common.messages import Scored
from learner.algorithms.metrics import completion_metrics
from learner.monitoring.episodes import episode_metrics

_Z_95 = 1.959964
_RESAMPLES = 2000


def pass_at_k(n: int, right: int, k: int) -> float:
    """The chance that k of n completions, drawn without replacement, include a right one."""
    return 1 - math.comb(n - right, k) / math.comb(n, k)


def wilson_interval(share: float, n: int) -> tuple[float, float]:
    """95%. Made for 0/1 values, and on the wide side for any others between 0 and 1."""
    spread = _Z_95**2 / n
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return (share + spread / 2 - half) / (1 + spread), (share + spread / 2 + half) / (1 + spread)


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% percentile interval of the mean."""
    random, sample = np.random.default_rng(0), np.sort(values)
    means = [random.choice(sample, len(sample)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def _with_interval(name: str, value: float, interval: tuple[float, float]) -> dict[str, float]:
    return {name: value, f"{name}/low": interval[0], f"{name}/high": interval[1]}


def _scored(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def prompt_means(groups: Sequence[Scored], values: Iterable[Iterable[float | None]]) -> dict[str, float]:
    """The mean of each group's values, by a digest of its prompt."""
    pairs = zip(groups, map(_scored, values), strict=True)
    return {_digest(scored): fmean(numbers) for scored, numbers in pairs if numbers}


def _digest(scored: Scored) -> str:
    of_episode = any(completion.episode for completion in scored.group.completions)
    return hashlib.sha256(scored.group.task.prompt.identity(of_episode=of_episode)).hexdigest()[:16]


def held_out_scores(groups: Sequence[Scored], rewards: dict[str, float], config: Config) -> dict[str, float]:
    scores: dict[str, float] = {"prompts": len(groups)}
    if not groups:
        return scores
    completions = [completion for scored in groups for completion in scored.group.completions]
    versions = [version for completion in completions for version, _ in completion.spans]
    versions = versions or [groups[0].group.task.version]  # an episode may end before its first turn
    scores |= episode_metrics(groups, config) | {"version_min": min(versions), "version_max": max(versions)}
    lengths = completion_metrics(groups)
    scores |= {key: lengths[key] for key in ("completions/mean_length", "completions/clipped_ratio")}
    if any(config.reward_weights.values()):
        scores["unscored_prompts"] = len(groups) - len(rewards)
    if config.rewards:
        failed = [{i for error in scored.scores.errors for i in error.completions} for scored in groups]
        scores["reward_error_ratio"] = sum(map(len, failed)) / len(completions)
    if values := list(rewards.values()):
        scores |= _with_interval("reward", fmean(values), bootstrap_interval(values))
    for name in dict.fromkeys(name for scored in groups for name in scored.scores.rewards):
        if by_prompt := _values_by_prompt(groups, name):
            scores[f"rewards/{name}/mean"] = fmean(map(fmean, by_prompt))
    return scores | _pass_rates(groups, config)


def _values_by_prompt(groups: Sequence[Scored], name: str) -> list[list[float]]:
    return [values for scored in groups if (values := _scored(scored.scores.rewards.get(name, [])))]


def _correct_reward(scored: Scored, config: Config) -> str:
    """By default the first that is for this row. One for other sources leaves no score and no error."""
    called = {error.reward for error in scored.scores.errors}
    called |= {name.partition("/")[0] for name, values in scored.scores.rewards.items() if _scored(values)}
    agents = [
        each.episode.agent for each in scored.group.completions if each.episode and not each.episode.error
    ]
    silent = any(agent and not agent.has_reward for agent in agents)  # it leaves the scoring to the others
    rewards = [reward for reward in config.rewards if not (silent and reward.use == REWARD)]
    own = (reward.label for reward in rewards if not reward.sources or reward.label in called)
    return config.evaluation.correct_reward or next(own, "")


def right_and_scored(scored: Scored, config: Config) -> tuple[int, int]:
    """How many of the group's completions are right, and how many have the score that decides it."""
    values = _scored(scored.scores.rewards.get(_correct_reward(scored, config), []))
    return sum(value >= config.evaluation.correct_at for value in values), len(values)


def _pass_rates(groups: Sequence[Scored], config: Config) -> dict[str, float]:
    counts = [right_and_scored(scored, config) for scored in groups]
    size = groups[0].group.task.group_size
    scores: dict[str, float] = {}
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        if chances := [pass_at_k(n, right, k) for right, n in counts if n >= k]:
            rate = fmean(chances)
            scores |= _with_interval(f"pass@{k}", rate, wilson_interval(rate, len(chances)))
    return scores


def change(name: str, before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """The mean change over the prompts that both evaluations scored."""
    changes = [after[prompt] - value for prompt, value in before.items() if prompt in after]
    return _with_interval(name, fmean(changes), bootstrap_interval(changes)) if changes else {}
