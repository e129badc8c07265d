"""Chooses what a source's rows become: plain prompts, prompts with a teacher, or supervised examples."""

from common.config import Config
from common.config.data import HeldOutSet, Layout, Rows
from learner.policy.model_info import ModelInfo
from learner.supervised.examples import ExampleMaker
from learner.teaching.prompts import TaughtMaker

from .prompts import PromptMaker


def maker_for(config: Config, info: ModelInfo, layout: Layout, source: Rows | None = None) -> PromptMaker:
    """Without a `source`, it is for submitted rows."""
    held_out = isinstance(source, HeldOutSet)
    if config.is_supervised(source):
        return ExampleMaker(config, info, layout, optional=held_out and config.samples)
    if teacher := config.teacher_of(source):
        return TaughtMaker(config, info, layout, teacher, held_out=held_out)
    return PromptMaker(config, info, layout)
