"""Bringing a run back from its folder: the last good checkpoint, then the journal."""

import contextlib
import math
import shlex
from collections.abc import Callable
from pathlib import Path

import structlog

from common.config import Config
from common.errors import InputError, RunError
from learner.flow.ledger import Configured, Ledger, Stepped
from learner.policy.image_support import has_tower, use_images
from learner.policy.model_info import ModelInfo
from learner.storage.checkpoints import Checkpoints, DamagedCheckpoint, verify, verify_given
from learner.storage.journal import DamagedJournal, Journal
from learner.storage.run_folder import CODE, RunFolder
from learner.trainer import Trainer

log = structlog.get_logger()

_DIFFERS = (
    "the replay differs from the run: your loss, advantage or optimiser keeps state between calls, "
    "or reads a file or a library that has changed"
)


def recall_images(config: Config, info: ModelInfo, folder: RunFolder) -> None:
    """A resumed run shows its model images if it did before, whatever a sample of its data now suggests."""
    journal = Journal(folder.journal)
    for version in journal.versions() if has_tower(info) else ():
        with contextlib.suppress(DamagedJournal):
            info.images.declined = not journal.ledger_at(version).config.images.wanted
            if not info.images.declined:
                use_images(config, info)
            return


def recover(
    config: Config, trainer: Trainer, journal: Journal, checkpoints: Checkpoints, on_step: Callable[[], None]
) -> Ledger:
    """Bring the trainer to the last complete step, and return the ledger with the run's last settings."""
    if not journal.versions():
        if checkpoints.versions():
            raise RunError(
                f"{config.run.dir} has checkpoints but no journal. Branch from one with run.branch_from."
            )
        _load_start(config, trainer)
        journal.begin_file(ledger := Ledger(config=config))
        if config.run.branch_from:  # the other run may rotate its checkpoint away
            checkpoints.save(trainer, config, 0)
        return ledger
    try:
        ledger = _load_checkpoint(config, trainer, journal, checkpoints)
        start = ledger.version
        _replay(ledger, trainer, journal, config, on_step)
    except DamagedJournal as error:
        raise RunError(f"Cannot resume: {error}. Go on in a new run.dir with run.branch_from.") from None
    log.info("resumed", step=ledger.version, checkpoint=start, replayed_steps=ledger.version - start)
    return ledger


def _load_start(config: Config, trainer: Trainer) -> None:
    if config.run.branch_from:
        source = verify_given(Path(config.run.branch_from))
        if (source.model.name, source.model.lora) != (config.model.name, config.model.lora):
            raise InputError(
                f"run.branch_from: that checkpoint is of {source.model.name} with model.lora "
                f"{source.model.lora}, and this run must use the same."
            )
        trainer.load_state(Path(config.run.branch_from))


def _load_checkpoint(config: Config, trainer: Trainer, journal: Journal, checkpoints: Checkpoints) -> Ledger:
    damaged = []
    for version in reversed(checkpoints.versions()):
        try:
            verify(checkpoints.path(version))
        except DamagedCheckpoint as error:
            log.warning("falling back to an earlier checkpoint", reason=str(error))
            damaged.append(version)
            continue
        ledger = journal.ledger_at(version)
        trainer.load_state(checkpoints.path(version))
        break
    else:
        if damaged and 0 not in journal.versions():
            raise RunError(f"Cannot resume: every checkpoint in {config.run.dir} is damaged.")
        ledger = journal.ledger_at(0)
        _load_start(config, trainer)
    for version in damaged:
        checkpoints.set_aside(version)
    return ledger


def _replay(
    ledger: Ledger, trainer: Trainer, journal: Journal, today: Config, on_step: Callable[[], None]
) -> None:
    """The trainer gets the settings and the code of then only once a step needs them."""
    is_configured, is_faithful = False, True
    for event in journal.events(since=ledger.version):
        if isinstance(event, Stepped):
            if not is_configured:
                _configure_as_then(ledger, trainer, today)
                is_configured = True
            result = trainer.train([ledger.ready[task_id] for task_id in event.trained], ledger.version)
            if (
                is_faithful
                and event.outcome
                and not _alike(event.outcome, result.outcome, trainer.policy.dtype)
            ):
                is_faithful = False
                log.warning(_DIFFERS, step=ledger.version + 1, then=event.outcome, now=result.outcome)
            on_step()
        elif isinstance(event, Configured):
            is_configured = False
        ledger.apply(event)


def _configure_as_then(ledger: Ledger, trainer: Trainer, today: Config) -> None:
    # These change only the memory needed, and the run may have moved to a smaller device.
    memory = today.learner.model_dump(include={"micro_batch_tokens", "gradient_checkpointing"})
    then = ledger.config.model_copy(update={"learner": ledger.config.learner.model_copy(update=memory)})
    try:
        trainer.configure(then, Path(today.run.dir, CODE, ledger.code) if ledger.code else None)
    except InputError as error:
        if not ledger.code:
            raise
        command = shlex.join(["rollstream", "rewind", today.run.dir, "--to", str(ledger.version)])
        raise InputError(
            f"Your code has changed since step {ledger.version + 1}, and the run's copy of it cannot replay "
            f"that step: {error}\nRestore your files, or give up the later steps with `{command}`."
        ) from None


def _alike(then: dict[str, float], now: dict[str, float], dtype: str) -> bool:
    """Equal but for rounding, which differs with the device and the number of ranks."""
    share = 1e-3 if dtype == "float32" else 0.1
    floor = {"loss": share / 10, "grad_norm": 1e-6}  # the loss's terms often cancel
    return then.keys() == now.keys() and all(
        math.isclose(then[name], now[name], rel_tol=share, abs_tol=floor[name]) for name in then
    )
