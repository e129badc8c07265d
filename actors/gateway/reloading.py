"""Finds the user's modules that may have made a client on import, and so hold a key that is no episode's.

Each episode imports those again. Installed libraries, and modules that had finished loading before any key
was read, such as one with a large index, are loaded once for all episodes.
"""

import contextlib
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from typing import Any

KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")


@contextlib.contextmanager
def holding_a_key(use: str) -> Iterator[list[str]]:
    """Watch the imports in the block. Afterwards, the list has the names of those modules."""
    finished: set[str] = set()
    plain: Any = type(os.environ)

    class Watched(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if name in KEYS and not finished:
                loading = {
                    frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
                }
                finished.update(before, sys.modules.keys() - loading)
            return super().__getitem__(name)

    before, stale = set(sys.modules), list[str]()
    os.environ.__class__ = Watched
    try:
        yield stale
    finally:
        os.environ.__class__ = plain
    if finished:
        where = use.rpartition(":")[0]
        package = "" if where.endswith(".py") else where.partition(".")[0]
        stale += [name for name in sys.modules.keys() - finished if _is_own(name, package)]


def forget(names: list[str]) -> None:
    for name in names:
        module = sys.modules.pop(name, None)
        package, _, last = name.rpartition(".")
        if package in sys.modules and vars(sys.modules[package]).get(last) is module:
            vars(sys.modules[package]).pop(last, None)  # or `from package import name` would still find it


def _is_own(name: str, package: str) -> bool:
    """Whether it is a source file of the agent's package, or one that is not installed."""
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    is_source = isinstance(file, str) and file.endswith(".py")
    return is_source and (name.partition(".")[0] == package or not str(file).startswith(libraries))
