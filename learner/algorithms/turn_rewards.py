"""An episode's reward, turn by turn."""

from collections.abc import Sequence

from common.config import Config
from common.config.environment import REWARD
from common.messages import Turn


def turn_rewards(turns: Sequence[Turn], total: float, config: Config) -> list[float]:
    """Each turn has the environment's reward. The rest of the episode's total comes with the last."""
    own = next(reward for reward in config.rewards if reward.use == REWARD)
    rewards = [
        own.weight
        * (sum(w * t.parts.get(part, 0) for part, w in own.parts.items()) if own.parts else t.reward)
        for t in turns
    ]
    return [*rewards[:-1], total - sum(rewards[:-1])] if rewards else []


def returns_to_go(rewards: Sequence[float], discount: float) -> list[float]:
    returns = [0.0]
    for reward in reversed(rewards):
        returns.append(reward + discount * returns[-1])
    return returns[:0:-1]
