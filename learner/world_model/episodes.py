"""From scored groups to the world model's trajectories, and to the generators' time per turn."""

from collections.abc import Sequence

from common.config import Config
from common.messages import Completion, Prompt, Scored
from common.world_model.view import View
from learner.algorithms.metrics import means
from learner.algorithms.shaping import shape
from learner.algorithms.turn_rewards import turn_rewards

from .buffer import Trajectory

_LARGEST_REWARD = 1e100
"""Beyond it, a sum of rewards might not be finite."""


def trajectories_of(scored: Scored, config: Config) -> list[Trajectory | None]:
    """One per completion. None for an episode that has failed, has no score, or has no turn."""
    pairs = zip(scored.group.completions, shape(scored, config).total.tolist(), strict=True)
    return [_trajectory(scored.group.task.prompt, *pair, config) for pair in pairs]


def _trajectory(prompt: Prompt, completion: Completion, total: float, config: Config) -> Trajectory | None:
    episode = completion.episode
    if not (episode and episode.turns and episode.ending != "failed"):
        return None
    rewards = turn_rewards(episode.turns, total, config)
    if not all(abs(r) < _LARGEST_REWARD for r in rewards) or not all(t.valid_actions for t in episode.turns):
        return None
    visits = [t.decision.visits if t.decision else [0] * len(t.valid_actions) for t in episode.turns]
    view = View.of(prompt, episode.observation, episode.turns)
    ending = episode.ending
    return Trajectory(view, rewards, visits, ending in ("done", "token_limit"), ending == "time_limit")


def time_per_turn(batch: Sequence[Scored]) -> dict[str, float]:
    episodes = [each.episode for scored in batch for each in scored.group.completions if each.episode]
    found = means({part: [s] for part, s in turn.seconds.items()} for each in episodes for turn in each.turns)
    return {f"perf/{part}_s_per_turn": seconds for part, seconds in found.items()}
