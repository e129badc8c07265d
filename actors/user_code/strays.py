"""Ending all that a user's code has started, also what has left its process group or lost its parent.

Such a process is known by its ancestors, or by a variable that it has inherited. Run as a script, with that
variable's name, this ends the rest of its own process group.
"""

import contextlib
import os
import sys
from collections.abc import Callable

import psutil

_ROUNDS = 20  # a process may start another between being found and being stopped


def end_strays(variable: str, is_root: Callable[[int], bool], elder: int) -> None:
    """Kill the processes that are roots or have this variable, and their descendants.

    `elder` is a process that began before any of them. It is spared, and older ones are not looked at.
    """
    found: set[psutil.Process] = set()
    for _ in range(_ROUNDS):
        new = _find(variable, is_root, elder) - found
        found |= new
        if not new or len(found) == 1:  # the usual case: the root has started nothing
            break
        for process in new:
            with contextlib.suppress(psutil.Error):
                process.suspend()
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _find(variable: str, is_root: Callable[[int], bool], elder: int) -> set[psutil.Process]:
    children: dict[int, list[psutil.Process]] = {}
    found, since = [], psutil.Process(elder).create_time()
    for pid in set(psutil.pids()) - {elder, os.getpid()}:
        with contextlib.suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            if process.create_time() < since:
                continue
            children.setdefault(process.ppid(), []).append(process)
            if is_root(pid) or variable in process.environ():
                found.append(process)
    for process in found:  # it grows as it is walked
        found += children.pop(process.pid, [])
    return set(found)


if __name__ == "__main__":
    end_strays(sys.argv[1], lambda pid: os.getpgid(pid) == os.getpgrp(), elder=os.getppid())
