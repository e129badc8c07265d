"""`rollstream eval`: a run of no steps, in a folder that is thrown away."""

import json
import tempfile
from pathlib import Path

from common.config import Config
from common.config.algorithm import AlgorithmConfig
from common.config.learner import LearnerConfig
from common.errors import InputError
from common.logs import printable
from rollstream.launch.launcher import launch
from rollstream.results import held_out_lines, read_summary, scores_of

_OF_TRAINING = {"kl_weight", "loss", "loss_inputs", "advantage", "optimizer", "optimizer_args"}


def evaluate(config: Config, as_json: bool) -> None:
    if not config.data.eval:
        raise InputError("There is nothing to evaluate on: set data.eval.")
    with tempfile.TemporaryDirectory(prefix="rollstream-eval-") as folder:
        values = config.model_dump()
        values["run"] |= {"dir": folder, "branch_from": None}
        # LoRA and shards stay, so that what fits for training fits here. A new adapter changes no weight.
        devices = config.learner.devices if config.learner.sharding == "fsdp" else 1
        values["algorithm"] |= AlgorithmConfig(kl_weight=0).model_dump(include=_OF_TRAINING)
        values["data"] |= {"train": [], "submitted": False, "curriculum": None}
        values["learner"] |= {"steps": 0, "devices": devices, "keep_best_model": False}
        values["learner"] |= LearnerConfig().model_dump(include=_OF_TRAINING)
        values["evaluation"] |= {"early_stopping": None}
        values["generator"] |= {"replicas": max(1, config.generator.replicas)}
        values["weights"] = {}
        launch(Config.model_validate(values), redis_url=None)
        scores = read_summary(Path(folder))["evaluation"]["before"]
    if as_json:
        print(json.dumps({name: scores_of(name, scores) for name in config.data.eval}))
    else:
        print(printable("\n".join(held_out_lines(config, {"score": scores})[1:])))
