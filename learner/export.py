"""A loadable model from a checkpoint."""

from pathlib import Path

from common.errors import InputError
from learner.checkpoints import verify_given
from learner.model_info import load_model_info
from learner.trainer import Trainer


def export(checkpoint: Path, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Choose another.")
    config = verify_given(checkpoint)
    trainer = Trainer(config, load_model_info(config.model))
    trainer.load_state(checkpoint)
    try:
        trainer.save_model(folder.resolve())
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
