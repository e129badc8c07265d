"""How the groups of a step change the pools, and the metrics of that."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import torch

from common.config import Config
from common.draw import Draw
from common.messages import Scored
from learner.algorithms.base import Algorithm
from learner.algorithms.statistics import varies
from learner.curriculum.pools import Mark, Move, PoolChange, RunningMean, Tally
from learner.data.training import TrainingData
from learner.evaluation.scores import right_and_scored
from learner.flow.ledger import Ledger

_KEEP = 1 - 1 / 200
"""The running means cover about 200 groups."""
_RETRIES = 20
"""The groups that a retired pool's mean covers."""
_RETIRED = Mark.EASY, Mark.HARD


class Review(NamedTuple):
    change: PoolChange | None
    metrics: dict[str, float]


def verdict(scored: Scored, algorithm: Algorithm) -> Mark | None:
    """Active, easy or hard. None if a missing score leaves it open."""
    config, rewards = algorithm.config, algorithm.rewards(scored)
    settings = config.data.curriculum
    assert settings
    chosen = rewards.raw.get(settings.reward or "", torch.empty(0))
    if chosen.isfinite().any():  # that reward may be for other sources only
        values, differ = chosen, varies(chosen, settings.min_spread)
    else:
        values, differ = rewards.total, algorithm.rewards_differ(rewards, settings.min_spread)
    teaches_anyway = algorithm.has_signal(scored) and not algorithm.rewards_differ(rewards)  # by a reference
    if differ or teaches_anyway:
        return Mark.ACTIVE
    if not values.isfinite().all():
        return None
    right, count = right_and_scored(scored, config)
    return Mark.EASY if 2 * right > count else Mark.HARD


def review(groups: Sequence[Scored], ledger: Ledger, algorithm: Algorithm, data: TrainingData) -> Review:
    """Of the step's groups and those that dynamic sampling dropped, before the ledger has the step."""
    config, pools = ledger.config, ledger.pools
    if (settings := config.data.curriculum) is None:
        return Review(None, {})
    moves: dict[int, Move] = {}
    tallies: dict[int, Tally] = {}
    step_rewards: dict[int, RunningMean] = {}
    draws, signals = [], []
    for scored in _of_the_curriculum([*groups, *ledger.filtered], config):
        prompt = scored.group.task.prompt
        draw = prompt.draw
        assert draw
        draws.append(draw)
        found = verdict(scored, algorithm)
        signals.append(has_signal := found is Mark.ACTIVE)
        old = new = Mark(moves[draw.row].mark) if draw.row in moves else pools.mark(draw.row)
        if found is not None:
            new = Mark.FADING if old is Mark.ACTIVE and not has_signal else found
            fits = len(prompt.token_ids) <= config.data.max_prompt_tokens  # a resume may have lowered it
            repeat = draw.repeat + 1 if has_signal and fits and draw.repeat < settings.max_repeats else 0
            moves[draw.row] = Move(row=draw.row, part=draw.part, mark=new, repeat=repeat)
        tally = _moved(tallies.get(draw.part) or pools.tallies.get(draw.part, Tally()), old, new)
        if not draw.repeat:
            tally = tally.model_copy(update={"signal": tally.signal.plus(has_signal, keep=_KEEP)})
        if totals := [total for total in algorithm.total_rewards(scored) if total is not None]:
            tally = _with_reward(tally, draw, fmean(totals), old, new)
            if not draw.repeat:  # noisier than the tally's estimate, but it shows a collapse at once
                earlier = step_rewards.get(draw.part, RunningMean())
                step_rewards[draw.part] = earlier.plus(fmean(totals), 1 / draw.chance)
        tallies[draw.part] = tally

    after = pools.tallies | tallies
    metrics = {
        f"curriculum/{pool}": float(size) for pool, size in pool_sizes(after, data.sampled_rows).items()
    }
    metrics["curriculum/passes"] = data.passes
    metrics |= _mixed("curriculum/reward", {part: tally.reward for part, tally in after.items()}, data)
    metrics |= _mixed("curriculum/step_reward", step_rewards, data)
    if draws:
        metrics["curriculum/signal_ratio"] = fmean(signals)
        metrics["curriculum/repeat_ratio"] = fmean(draw.repeat > 0 for draw in draws)
        metrics["curriculum/retry_ratio"] = fmean(draw.chance < 1 for draw in draws)
    return Review(PoolChange(moves=list(moves.values()), tallies=tallies), metrics)


def _moved(tally: Tally, old: Mark, new: Mark) -> Tally:
    sizes = Counter(tally.sizes)
    sizes[old.pool] -= 1
    sizes[new.pool] += 1
    del sizes["new"]
    return tally.model_copy(update={"sizes": dict(sizes)})


def _with_reward(tally: Tally, draw: Draw, value: float, old: Mark, new: Mark) -> Tally:
    retired, reward = dict(tally.retired), tally.reward
    # The first rows to retire start their pool's mean. Only retries show how it goes on.
    if old in _RETIRED and draw.chance < 1:
        retired[old.pool] = retired.get(old.pool, RunningMean()).plus(value, keep=1 - 1 / _RETRIES)
    elif new in _RETIRED and (mean := retired.get(new.pool, RunningMean())).weight < _RETRIES / 2:
        retired[new.pool] = mean.plus(value)
    if not draw.repeat:
        reward = reward.plus(value, keep=_KEEP)
        for pool, count in draw.passed_over.items():
            if (assumed := retired.get(pool, RunningMean()).value) is not None:
                reward = reward.plus(assumed, count)
    return tally.model_copy(update={"retired": retired, "reward": reward})


def pool_sizes(tallies: Mapping[int, Tally], rows: int) -> dict[str, int]:
    sizes = {
        pool: sum(tally.sizes.get(pool, 0) for tally in tallies.values())
        for pool in ("active", "easy", "hard")
    }
    return {"new": rows - sum(sizes.values()), **sizes}


def _of_the_curriculum(groups: Sequence[Scored], config: Config) -> list[Scored]:
    """A submitted prompt has no draw. A group that was filtered before a resume may have outdated scores."""
    scoring = config.scoring
    return [scored for scored in groups if scored.group.task.prompt.draw and scored.scoring == scoring]


def _mixed(name: str, means: Mapping[int, RunningMean], data: TrainingData) -> dict[str, float]:
    """The parts' means, by the weights of their sources."""
    known = {part: mean.value for part, mean in means.items() if mean.value is not None}
    return {name: fmean(known.values(), [data.weights[part] for part in known])} if known else {}
