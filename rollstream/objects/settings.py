"""Finds the objects in a dict of settings, and puts the names of their files in their places."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollstream.own_common import import_common

from .code import as_environment, as_tool, installed_name, name_of, save_code
from .lora import lora_settings
from .saved import Saved, Unsavable
from .tables import is_a, save_table

if TYPE_CHECKING:
    from common import errors
    from common.config import data, saved
else:
    errors, data, saved = map(import_common, ("errors", "config.data", "config.saved"))

_DATA = re.compile(r"data\.(?P<stem>train(\.\d+)?|eval(\.(?P<set>[^.]+))??)(?P<explicit>\.path)?")
_CODE = re.compile(
    r"(?P<reward>rewards(\.\d+)?(\.use)?)|(?P<environment>environment(\.use)?)|(?P<tool>environment\.tools\.\d+)"
    r"|environment\.agent|algorithm\.(loss|advantage|\w+\.split)|learner\.optimizer"
)
_SOURCE_KEYS = [*data.Source.model_fields, *data.HeldOutSet.model_fields, *data.Rows.refused]


class Objects:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.by_file: dict[str, tuple[str, Saved]] = {}
        """Each object, with the key of its setting."""
        self._reward_names: list[str] = []
        self.settings: dict[str, Any] = self._replace(dict(settings), "")
        """Without objects. The files' folder is a placeholder, since the run's is not known yet."""

    def _replace(self, value: Any, key: str, is_named: bool = False) -> Any:
        try:
            if (place := _DATA.fullmatch(key)) and _is_data(value, place):
                return self._keep(key, save_table(value, re.sub(r"[^\w.]+", "_", place["stem"])[:60]))
            if (place := _CODE.fullmatch(key)) and (callable(value) or hasattr(value, "reset")):
                return self._code(value, key, place.lastgroup, is_named)
            if key == "model.lora" and is_a(value, "peft", "PeftConfig"):
                return lora_settings(value)
        except Unsavable as error:
            raise errors.InputError(f"{key} cannot be saved: {error}") from None
        prefix = f"{key}." if key else ""
        if isinstance(value, dict):
            keys = {name: prefix + str(name).replace(".", "_") for name in value}  # as in a set called v1.5
            named = isinstance(value.get("name"), str)
            return {name: self._replace(inner, keys[name], named) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._replace(item, f"{prefix}{index}") for index, item in enumerate(value)]
        return value

    def _code(self, code: Any, key: str, kind: str | None, is_named: bool) -> str:
        if installed := installed_name(code):
            return installed
        name = name_of(code, otherwise=kind or key.rpartition(".")[2])
        if kind == "reward" and not is_named:  # as two closures of one factory have the same name
            self._reward_names.append(name)
            name += f"_{count}" if (count := self._reward_names.count(name)) > 1 else ""
        code = (
            as_tool(code, name) if kind == "tool" else as_environment(code) if kind == "environment" else code
        )
        return self._keep(key, save_code(code, name))

    def _keep(self, key: str, kept: Saved) -> str:
        self.by_file[kept.file] = key, kept
        return f"/{saved.FOLDER}/{kept.file}" + (f":{kept.function}" if kept.function else "")


def _is_data(value: Any, place: re.Match[str]) -> bool:
    """Whether the value is the rows themselves, and not a path, a source's settings or a list of sources."""
    if place["set"] in _SOURCE_KEYS or isinstance(value, data.Rows):
        return False
    if isinstance(value, list | tuple):
        has_dicts = bool(value) and isinstance(value[0], Mapping)
        return has_dicts and bool(place["explicit"] or not _is_source(value[0]))
    if is_a(value, "datasets", "DatasetDict"):  # as `data.eval`, its splits are sets with names
        return place[0] != "data.eval"
    return not (value is None or isinstance(value, str | int | float | os.PathLike | Mapping))


def _is_source(entry: Mapping[Any, Any]) -> bool:
    """A key with a typo still counts, so that it is refused as one."""
    if not isinstance(entry.get("path", ""), str | os.PathLike | None):
        return True
    return all(difflib.get_close_matches(str(key), _SOURCE_KEYS, 1, 0.8) for key in entry)
