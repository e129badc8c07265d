"""The algorithms. Each is one object that turns scored groups into sequences and gives their loss.

Start at `grpo.py`; `base.py` has the interface, and `learner/trainer.py` the step that calls it.
Importing this package does not import torch, because `rollstream status` and the dashboard read the table.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from common.config import Config
from learner.own_code.code import NO_CODE, OwnCode

from .reporting import Reporting

if TYPE_CHECKING:
    from learner.policy.model_info import ModelInfo

    from .base import Algorithm

# By `algorithm.name`: the class, and its `Reporting` if it has one.
ALGORITHMS = {
    "grpo": ("grpo:GRPO", None),
    "gdpo": ("gdpo:GDPO", None),
    "jepo": ("jepo.algorithm:JEPO", "jepo.reporting:REPORTING"),
    "priorzero": ("priorzero.algorithm:PriorZero", "priorzero.reporting:REPORTING"),
    "sft": ("sft.algorithm:SFT", "sft.reporting:REPORTING"),
    "distill": ("distill.algorithm:Distill", "distill.reporting:REPORTING"),
}

REPORTING: dict[str, Reporting] = {
    name: resolve_name(f"{__name__}.{path}") if path else Reporting()
    for name, (_, path) in ALGORITHMS.items()
}
OBJECTIVES = {each.objective: each.objective_title for each in REPORTING.values() if each.objective}
"""The metrics that show progress in place of the reward, with their titles."""
MINIMISED = tuple(each.objective for each in REPORTING.values() if each.minimises)
"""Those of them that fall as a model gets better."""

# What the data can add to any algorithm of rewards: the class that does it, by the algorithm that has it.
_ADDITIONS = {"sft": "sft.algorithm:WithExamples", "distill": "distill.algorithm:WithTeacher"}


def parts_of(config: Config) -> list[str]:
    """The run's algorithm, and then those that its supervised sources and its teachers add to it."""
    added = ["distill"] * bool(config.all_teachers) + ["sft"] * any(s.supervised for s in config.data.train)
    return list(dict.fromkeys([config.algorithm.name, *added]))


def make_algorithm(config: Config, info: "ModelInfo", code: OwnCode = NO_CODE) -> "Algorithm":
    name, *added = parts_of(config)
    kind: type[Algorithm] = resolve_name(f"{__name__}.{ALGORITHMS[name][0]}")
    for part in added:  # each overrides a few methods, and reaches the algorithm's own through `super()`
        kind = type(kind.__name__, (resolve_name(f"{__name__}.{_ADDITIONS[part]}"), kind), {})
    return kind(config, info, code)
