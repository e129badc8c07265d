"""What TRL's and verl's trainers tell a reward function about the run, as plain data."""

import math
from typing import Any

from common.config import Config


def about_the_run(config: Config, rows: int | None, response_template: Any) -> dict[str, Any]:
    """`rows` counts the training data, where that is known."""
    planned = (config.learner.steps or 0) if rows is None else config.planned_steps(rows)
    max_steps = None if planned is None else max(planned, 1)  # functions divide by it
    epochs_per_step = config.learner.groups_per_step / rows if rows else 0.0
    layouts = [config.data, *config.data.train, *config.data.eval.values()]
    # The fields of transformers' TrainerState, but for the two that change with the step.
    trainer_state: dict[str, Any] = {
        "max_steps": max_steps,
        "num_train_epochs": max_steps and max(math.ceil(round(max_steps * epochs_per_step, 9)), 1),
        "train_batch_size": config.learner.groups_per_step * config.sampling.group_size,
        "logging_steps": 1,
        "eval_steps": config.evaluation.every,
        "save_steps": config.learner.checkpoint_every,
        "is_world_process_zero": True,
        "is_local_process_zero": True,
        "is_hyper_param_search": False,
        "num_input_tokens_seen": 0,
        "total_flos": 0,
        "log_history": [],
        "stateful_callbacks": {},
        **dict.fromkeys(["best_metric", "best_global_step", "best_model_checkpoint"]),
        **dict.fromkeys(["trial_name", "trial_params"]),
    }
    return {
        "trainer_state": trainer_state,
        "epochs_per_step": epochs_per_step,
        "name": config.run.label,
        "names_answer": any(layout.answer_column for layout in layouts),
        "response_template": response_template,
    }
