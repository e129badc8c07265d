"""`rollstream eval`: a run of no steps, in a folder that is thrown away."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from common.config import Config
from common.config.algorithm import AlgorithmConfig
from common.config.learner import LearnerConfig
from common.errors import InputError
from common.logs import printable
from learner.storage.run_folder import PASS_RATES
from rollstream.launch.launcher import launch
from rollstream.results import held_out_lines, read_summary, scores_of

_OF_TRAINING = {"kl_weight", "loss", "loss_inputs", "advantage", "optimizer", "optimizer_args"}


def evaluate(config: Config, as_json: bool, pass_rates: Path | None = None) -> None:
    if not config.data.eval:
        raise InputError("There is nothing to evaluate on: set data.eval.")
    if pass_rates:
        _check_target(pass_rates, config)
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
        if config.teacher:
            values["teacher"] |= {"replicas": max(1, config.teacher.replicas)}
        values["weights"] = {}
        launch(Config.model_validate(values), redis_url=None)
        scores = read_summary(Path(folder))["evaluation"]["before"]
        if as_json:
            print(json.dumps({name: scores_of(name, scores) for name in config.data.eval}))
        else:
            print(printable("\n".join(held_out_lines(config, {"score": scores})[1:])))
        if pass_rates:
            _write_pass_rates(Path(folder, PASS_RATES), pass_rates, config, scores)


def _check_target(file: Path, config: Config) -> None:
    """Before the evaluation, which may take hours."""
    sources = [*config.data.train, *config.data.eval.values()]
    if any(source.path == str(file.resolve()) for source in sources):
        raise InputError(f"--pass-rates: {file} is one of the config's data files. Choose another name.")
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"--pass-rates: {file} must name a file in a folder that exists.")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(f"--pass-rates: there is no permission to write {file}.")


def _write_pass_rates(source: Path, file: Path, config: Config, scores: dict[str, float]) -> None:
    try:
        shutil.copyfile(source, file)
    except OSError as error:
        raise InputError(f"--pass-rates: cannot write {file}: {error.strerror or error}") from None
    notes = [f"The pass rates are in {file}"]
    for name, own in config.data.eval.items():
        counts, limit = scores_of(name, scores), own.max_prompts or config.evaluation.max_prompts
        if counts["prompts"] + counts["failed_prompts"] >= limit:
            notes.append(f"Of {name}, it has {limit:,} prompts. If the set has more, raise max_prompts.")
    print(printable("\n".join(notes)), file=sys.stderr)
