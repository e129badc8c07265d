"""The settings that a generator gets from the learner, for commands that play episodes without one."""

from typing import Literal

import torch

from common.config import Config
from common.messages import Settings
from learner.data.prompts import prompt_limit
from learner.policy.loading import choose_dtype
from learner.policy.model_info import ModelInfo


def local_settings(config: Config, info: ModelInfo, dtype: Literal["float32"] | None = None) -> Settings:
    """Without `dtype`, the precision is the one that a learner would choose on this machine."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return Settings(
        config=config,
        dtype=dtype or choose_dtype(config.model, device),
        context_length=prompt_limit(config, info) + config.longest_completion,
        stop_ids=info.stop_ids,
        files=info.files(),
    )
