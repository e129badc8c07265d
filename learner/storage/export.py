"""`rollstream export`: turns a checkpoint into a model that `from_pretrained` loads."""

from pathlib import Path

from common.config.algorithm import AlgorithmConfig
from common.config.learner import ADAMW
from common.errors import InputError
from learner.policy.model_info import load_model_info
from learner.storage.checkpoints import step_of, verify_given
from learner.storage.hub_commits import read_commits
from learner.storage.model_card import ModelCard
from learner.trainer import Trainer
from learner.world_model.trainer import WorldModelTrainer


def export(checkpoint: Path, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Choose another.")
    # Without the optimiser and a reference model, one device holds what many have trained.
    trained = verify_given(checkpoint)
    learner = trained.learner.model_copy(update={"optimizer": ADAMW, "optimizer_args": {}})
    config = trained.model_copy(update={"algorithm": AlgorithmConfig(), "learner": learner})
    card = ModelCard(trained, step_of(checkpoint))
    info = load_model_info(config.model, read_commits(checkpoint.resolve().parent.parent))
    trainer = Trainer(config, info)
    trainer.policy.load_state(checkpoint, weights_only=True)
    if trained.algorithm.needs.world_model:
        trainer.world_model = WorldModelTrainer(trained, info)
        trainer.world_model.load_state(checkpoint)
    try:
        if folder.exists():  # it may be the working folder or a mount point, so it is filled, not replaced
            trainer.save_model(card, inner := folder / ".model")
            for entry in list(inner.iterdir()):
                entry.rename(folder / entry.name)
            inner.rmdir()
        else:  # it appears whole or not at all
            trainer.save_model(card, folder.resolve())
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
