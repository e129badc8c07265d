"""Uses the config classes' types to expand short forms, parse unquoted values and explain unknown keys."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from ..errors import InputError
from .data import HeldOutSet, Source, as_held_out_sets
from .environment import EnvironmentConfig
from .fields import FromCommandLine, Section, suggestion
from .model import ModelConfig
from .rewards import RewardConfig
from .root import Config
from .syntax import Unquoted
from .teacher import Teacher, TeacherConfig

_MAIN_KEY: dict[Any, str] = {
    ModelConfig: "name",
    RewardConfig: "use",
    EnvironmentConfig: "use",
    Source: "path",
    HeldOutSet: "path",
    Teacher: "name",
    TeacherConfig: "name",
}
_OLD_TRUTH_VALUES = ("yes", "no", "on", "off")
_OTHER_NAMES = {
    "learner.learning_rate": ["lr"],
    "learner.steps": ["max_steps", "total_training_steps"],
    "learner.groups_per_step": ["batch_size", "train_batch_size"],
    "learner.checkpoint_every": ["save_steps", "save_freq"],
    "sampling.group_size": ["num_generations", "n"],
    "sampling.max_new_tokens": ["max_tokens", "max_completion_length", "max_response_length"],
    "sampling.stop": ["stop_strings", "stop_sequences"],
    "data.max_prompt_tokens": ["max_prompt_length"],
    "data.epochs": ["num_train_epochs", "total_epochs"],
    "data.train": ["train_files"],
    "data.eval": ["val_files"],
    "data.prompt_column": ["prompt_key"],
    "data.chat_template_options": ["chat_template_kwargs"],
    "model.chat_template": ["chat_template_path"],
    "run.dir": ["output_dir"],
    "teacher.name": ["teacher_model", "teacher_model_name_or_path"],
    "model.lora.rank": ["r", "lora_rank"],
    "model.lora.alpha": ["lora_alpha"],
    "algorithm.kl_weight": ["beta", "kl_loss_coef"],
    "rewards": ["reward_funcs", "custom_reward_function"],
    "rewards.0.args": ["reward_kwargs"],
    "evaluation": ["val_kwargs"],
    "evaluation.every": ["test_freq", "eval_steps"],
    "learner.optimizer": ["optim", "optimiser"],
    "learner.optimizer_args": ["optim_args"],
    "learner.warmup_ratio": ["lr_warmup_steps_ratio"],
    "evaluation.best_metric": ["metric_for_best_model"],
    "learner.schedule": ["lr_scheduler_type"],
    "learner.micro_batch_tokens": ["per_device_train_batch_size"],
}
"""What other trainers call our settings."""


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union type, or else the type itself."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [leaf for member in get_args(annotation) for leaf in alternatives(member)]
    return [annotation]


def section_of(annotation: Any) -> type[Section] | None:
    return next((t for t in alternatives(annotation) if isinstance(t, type) and issubclass(t, Section)), None)


def member_of(annotation: Any, *containers: type) -> Any:
    """The type of the values in such a container, or None if the annotation allows none."""
    for option in alternatives(annotation):
        if option is Any:
            return Any
        if get_origin(option) in containers:
            return get_args(option)[1 if get_origin(option) is dict else 0]
    return None


def field_type(section: type[Section], key: Any, path: str) -> Any:
    """The type of a section's key. An unknown key is refused, with the nearest right one."""
    if key in section.model_fields:
        return section.model_fields[key].annotation
    if key in section.refused:
        raise InputError(f"{join(path, key)} is not supported: {section.refused[key]}")
    raise InputError(f"{join(path, key)}: unknown key; {_hint(section, str(key), path)}")


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _keys(section: type[Section], path: str = "") -> Iterator[str]:
    for key, field in section.model_fields.items():
        yield join(path, key)
        if inner := section_of(field.annotation):
            yield from _keys(inner, join(path, key))
        elif inner := section_of(member_of(field.annotation, list)):
            yield from _keys(inner, join(path, f"{key}.0"))
        elif inner := section_of(member_of(field.annotation, dict)):
            yield from _keys(inner, join(path, f"{key}.<name>"))


def _hint(section: type[Section], key: str, path: str) -> str:
    if not key.isprintable():
        return f"it holds an invisible character ({key!a}); type it again, and indent with plain spaces"
    if ":" in key or "=" in key:
        return "write a colon and a space between a key and its value"
    word, own = key.lower().replace("-", "_"), list(section.model_fields)
    if word.partition(".")[0] in own and "." in word:
        return "a file nests its keys, as in `learner: {steps: 10}`; dots are for the command line"
    everywhere = sorted(_keys(Config), key=lambda name: name.count("."))
    last = [name.rpartition(".")[2] for name in everywhere]
    if ours := [name for name, others in _OTHER_NAMES.items() if word in others]:
        found = ours
    elif near := difflib.get_close_matches(word, own, 1, 0.85 if word in last else 0.7):
        found = [join(path, near[0])]
    else:
        near = difflib.get_close_matches(word, last, 1, 0.8)
        found = [name for name, end in zip(everywhere, last, strict=True) if end in near][:2]
    if found[:1] == [word] and path:
        return f"'{word}' belongs at the top level, without indentation"
    return f"did you mean {' or '.join(repr(name) for name in found)}?" if found else suggestion(word, own)


def _long_form(value: Any, annotation: Any, path: str) -> Any:
    if section_of(member_of(annotation, dict)) is HeldOutSet:
        try:
            return as_held_out_sets(value)
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None
    if section_of(member_of(annotation, list)) and not isinstance(value, list | tuple):
        return [value]
    if isinstance(value, str | Path) and (key := _MAIN_KEY.get(section_of(annotation))):
        return {key: value}
    return value


def normalise(value: Any, annotation: Any, path: str = "", command_line: bool = False) -> Any:
    """Copy a value, expanding short forms such as `model: NAME` and parsing `Unquoted` by its type."""
    options = alternatives(annotation)
    if value is None or (isinstance(value, Unquoted) and value.parsed() is None):
        if NoneType in options or Any in options:
            return None
        # A section whose lines are all commented out.
        if member_of(annotation, list) is not None:
            return []
        return {} if section_of(annotation) or member_of(annotation, dict) is not None else None
    value = _long_form(value, annotation, path)
    if isinstance(value, dict):
        section, member = section_of(annotation), member_of(annotation, dict)
        if not section and member is None:
            return value
        return {
            key: normalise(
                item, field_type(section, key, path) if section else member, join(path, key), command_line
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        if (member := member_of(annotation, list, tuple, set, frozenset)) is None:
            return value
        return [normalise(item, member, join(path, index), command_line) for index, item in enumerate(value)]
    if isinstance(value, Unquoted):
        value = _read(value, options, path)
    if type(value) is str and command_line and Any not in options:
        return FromCommandLine(value)
    return value


def _read(word: Unquoted, options: list[Any], path: str) -> Any:
    meaning = word.parsed()
    if Any in options:
        if word.lower() in _OLD_TRUTH_VALUES:
            raise InputError(f"{path}: {word} could be text or a truth value; write true, false or '{word}'")
        return None if word == "None" else meaning
    literals = [item for option in options if get_origin(option) is Literal for item in get_args(option)]
    if word in literals:
        return str(word)
    if word.lower() == "none" and NoneType in options and (word == "None" or str not in options):
        return None
    allowed = {*options, *map(type, literals)}
    if type(meaning) in allowed or (type(meaning) in (int, float) and allowed & {int, float}):
        return meaning
    return str(word)
