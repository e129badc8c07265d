"""Refuses a teacher that cannot score the student's tokens. It loads no weights."""

from pathlib import Path

from common.config import Config
from common.config.teacher import Teacher
from common.errors import InputError
from common.teaching import vocabulary_fault
from common.weights.format import ADAPTER_CONFIG
from learner.data.prompts import prompt_limit
from learner.policy.model_info import ModelInfo, load_model_info
from learner.storage.hub_commits import commits_of, pinned


def check_teachers(config: Config, student: ModelInfo) -> dict[str, str | None]:
    """Returns each teacher's hub commit, by its id. `student.commits` gets them too, for a resume."""
    if config.teachers and config.images.wanted:
        raise InputError(
            "A teacher model cannot be shown images, because their tokens are made for the student's vision "
            "tower. Leave teacher.name out and set teacher.hint_column, so that the student teaches itself."
        )
    revisions = {}
    for key, teacher in config.teachers.items():
        _check(teacher, config, student)
        student.commits.update(commits_of(teacher.model, student.commits))
        revisions[key] = pinned(teacher.model.name, teacher.revision, student.commits)
    return revisions


def _check(teacher: Teacher, config: Config, student: ModelInfo) -> None:
    who, folder = f"The teacher '{teacher.name}'", Path(teacher.model.name)
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        raise InputError(f"{who} is an adapter. Name the merged model, such as a run folder's model/.")
    try:
        info = load_model_info(teacher.model, student.commits)
    except InputError as error:
        raise InputError(str(error).replace("model.name", "teacher.name", 1)) from None
    vocabulary = student.tokenizer.get_vocab()
    if fault := vocabulary_fault(vocabulary, info.tokenizer.get_vocab()):
        raise InputError(f"{who} {fault}")
    # Models of one family pad their embeddings to different sizes, and no tokenizer writes those ids.
    used = min(max(vocabulary.values()) + 1, student.config.get_text_config().vocab_size)
    if (rows := info.config.get_text_config().vocab_size) < used:
        raise InputError(f"{who} has embeddings for {rows:,} tokens, and the student's vocabulary {used:,}.")
    longest = prompt_limit(config, student) + config.longest_completion
    if info.context_length and info.context_length < longest:
        raise InputError(
            f"{who} has a context of {info.context_length:,} tokens, and a prompt with its completion may "
            f"have {longest:,}. Lower data.max_prompt_tokens or sampling.max_new_tokens."
        )
