"""Code that runs first in a learner's process, to kill it at an exact moment and see what comes back."""

import signal

from safetensors.torch import load_file

# Dies when the journal has this step: the weights exist nowhere but in its memory.
DIE_AFTER_STEP = """
import os, signal, torch
from safetensors.torch import save_file
from learner.loop import Loop

step = Loop._step

def step_and_die(self, *args):
    step(self, *args)
    if self.state.ledger.version == {step}:
        save_file(dict(self.trainer.sampler_tensors()), "at-death.safetensors")
        os.kill(os.getpid(), signal.SIGKILL)

Loop._step = step_and_die
"""

SAVE_WHEN_REVIVED = """
from safetensors.torch import save_file
from learner.loop import Loop

run = Loop.run

def save_and_run(self):
    save_file(dict(self.trainer.sampler_tensors()), "revived.safetensors")
    run(self)

Loop.run = save_and_run
"""


def same_bits(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def die_after(pipeline, step, *overrides):
    return pipeline.learner(*overrides, sabotage=DIE_AFTER_STEP.format(step=step)).finish(-signal.SIGKILL)
