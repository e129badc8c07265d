"""An episode that went through the gateway, as rewards see it."""

from dataclasses import replace

import numpy as np

from common.messages import Completion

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
