"""An episode that went through the gateway, as rewards see it."""

from dataclasses import replace

import numpy as np

from common.config import Config
from common.config.environment import REWARD
from common.messages import Completion, Group, Scores

from .sample import Sample
from .text import TextCodec


def of_agent(sample: Sample, completion: Completion, codec: TextCodec) -> Sample:
    """`sample` has the episode's turns, and its last reply as the text."""
    assert completion.episode and completion.episode.agent
    agent, last = completion.episode.agent, completion.segments[-1]
    turns = [turn if agent.has_reward else turn | {"reward": None} for turn in sample.turns or []]
    sample = replace(sample, turns=turns, prompt_end="")  # a reply has the mark that opened its thinking
    if agent.final_reply is not None:
        return replace(sample, text=agent.final_reply)
    ids = last.token_ids[int(np.flatnonzero(~last.arrays["loss_mask"]).max(initial=-1)) + 1 :].tolist()
    return replace(sample, plain=None if codec.marked(ids) == codec.decode(ids) else codec.decode(ids))


def with_stopped_agents_last(scores: Scores, group: Group, config: Config) -> Scores:
    """An agent that a limit has stopped gets 0, or its group's worst value of the return if that is worse.

    Where rewards are negative, a plain 0 would teach the model to run into limits. If the group's other
    agents gave no reward, it gets none either.
    """
    agents = [each.episode.agent if each.episode else None for each in group.completions]
    stopped = [index for index, agent in enumerate(agents) if agent and agent.was_stopped]
    if not stopped:
        return scores
    labels = [reward.label for reward in config.rewards if reward.use == REWARD]
    gives_text = any(
        agent and not agent.has_reward and each.loss_mask.any()  # a failed episode has no tokens
        for agent, each in zip(agents, group.completions, strict=True)
    )
    rewards = {name: [*values] for name, values in scores.rewards.items()}
    for name, values in rewards.items():
        if name.partition("/")[0] in labels:
            given = [
                value for index, value in enumerate(values) if index not in stopped and value is not None
            ]
            worst = max if config.reward_weights.get(name, 1) < 0 else min
            for index in (index for index in stopped if values[index] is not None):
                values[index] = None if gives_text and not given else worst([0.0, *given])
    return scores.model_copy(update={"rewards": rewards})
