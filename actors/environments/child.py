"""The process that imports the user's code once, and forks a copy of itself for each running episode.

So blocking code needs no threads, and a hang or a crash takes one episode with it. A fork that has ended its
episode cleanly is given another, unless it ran tools or an agent.
"""

import contextlib
import copy
import importlib
import inspect
import os
import random
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.guard import kill_tree
from common.user_code import load_function

from ..gateway.runner import AgentRunner
from ..user_code.channel import child_end, pack, requests_on
from ..user_code.faults import describe, failed_load
from . import BUILT_IN
from .search import Search
from .wrappers import CheckedEnvironment, Observation, Tool

_OWNER = "ROLLSTREAM_EPISODE_{}_{}"
"""An environment variable that marks a fork's children, so that they can be found after it has crashed."""


def _seed(seed: int | None) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


@contextlib.contextmanager
def _other_random_numbers() -> Iterator[None]:
    """Give the search its own random state, so that it neither foresees nor changes the episode's draws."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        _seed(None)
        yield


class _Runner:
    """Holds the user's environment and tools. The generator calls its public methods over a socket."""

    _environment: CheckedEnvironment | None = None

    def __init__(self, spec: dict[str, Any]) -> None:
        self._args, self._images = spec["args"], spec["images"]
        for module in ("common.images.sources", "PIL.Image") if self._images else ():
            importlib.import_module(module)  # once, for all forks
        self._make = _load_class(spec) if spec["use"] else None
        self.tools = {
            tool.name: tool for tool in (_load_tool(use, spec, self._make) for use in spec["tools"])
        }

    def reset(self, row: dict[str, Any], seed: int) -> Observation:
        _seed(seed)
        if self._images and self._make:
            from common.images.pictures import decode

            pictures = list(map(decode, row["images"]))
            row |= {"images": pictures, "image": next(iter(pictures), None)}
        self._environment = CheckedEnvironment(self._make(**self._args)) if self._make else None
        return self._environment.reset({"seed": seed, **row}) if self._environment else ""

    def step(self, action: str) -> tuple[str, float, dict[str, float], bool]:
        assert self._environment
        return self._environment.step(action)

    def valid_actions(self) -> list[str]:
        assert self._environment
        return self._environment.valid_actions()

    def search(self, prior: dict[str, float], settings: dict[str, Any]) -> list[int]:
        assert self._environment
        with _other_random_numbers():
            return Search(**settings, rng=random.Random()).visits(self._environment, prior)

    def call_tool(self, name: str, arguments: str) -> tuple[str, bool]:
        instance = self._environment and self._environment.instance
        return self.tools[name].call(arguments, instance, images=self._images)

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if environment:
            environment.close()


def _load_class(spec: dict[str, Any]) -> Any:
    use = spec["use"]
    if use in BUILT_IN:
        module, _, name = BUILT_IN[use].partition(":")
        make = getattr(importlib.import_module(module), name)
    elif ":" in use:
        make, _ = load_function(use, spec["folder"])
    else:
        raise InputError(f"'{use}' is not built in ({', '.join(BUILT_IN)}); name your own as file.py:Class")
    try:
        inspect.signature(make).bind(**spec["args"])
    except TypeError as error:
        raise InputError(f"environment.args do not fit {use}: {error}") from None
    for method in spec["methods"] if inspect.isclass(make) else ():
        if not hasattr(make, method) or method in getattr(make, "__abstractmethods__", ()):
            needs = ", ".join(spec["methods"]) + ". A search with a `world_model` needs no clone" * (
                method == "clone"
            )
            raise InputError(f"{use} has no method '{method}'; this run needs {needs}")
    return make


def _load_tool(use: str, spec: dict[str, Any], make: Any) -> Tool:
    """A bare name is that of a method of the environment."""
    try:
        if ":" in use:
            return Tool(load_function(use, spec["folder"])[0])
        kind = type(make.args[0]) if getattr(make, "func", None) is copy.deepcopy else make  # of an instance
        if not (inspect.isclass(kind) and inspect.isfunction(inspect.getattr_static(kind, use, None))):
            raise InputError("name it as file.py:function, or name a method of the class in environment.use")
        return Tool(getattr(kind, use), is_method=True)
    except InputError as error:
        raise InputError(f"tool {use}: {error}") from None


def main(descriptor: int) -> None:
    channel = child_end(descriptor)
    requests = requests_on(channel)
    number, spec = next(requests)
    fd_socket = socket.socket(fileno=spec["fd_socket"])
    fd_socket.set_inheritable(False)
    try:
        if spec["folder"] and Path(spec["folder"]).is_dir():
            sys.path.append(str(Path.cwd()))  # a package may lie in the folder that the command started in
            os.chdir(spec["folder"])
        runner = AgentRunner(spec, _seed) if spec["url"] else _Runner(spec)
    except BaseException as error:
        channel.sendall(pack((number, {"error": failed_load(error)})))
        next(requests, None)
        return
    tools = runner.tools.values() if isinstance(runner, _Runner) else []
    channel.sendall(pack((number, {"tools": [tool.about for tool in tools]})))
    for number, pid in requests:
        channel.sendall(pack((number, _end(pid) if pid else _fork(runner, fd_socket))))


def _fork(runner: _Runner | AgentRunner, fd_socket: socket.socket) -> int:
    """The new process talks to the generator over a socket of its own, which arrives on `fd_socket`."""
    with socket.socket(fileno=socket.recv_fds(fd_socket, 1, 1)[1][0]) as channel:
        channel.set_inheritable(False)
        if pid := os.fork():
            return pid
        os.setpgid(0, 0)  # by its group, `_end` finds an orphan that was given other variables too
        os.environ[_OWNER.format(os.getppid(), os.getpid())] = "1"
        try:
            for method, arguments in requests_on(channel):
                try:
                    answer = {"value": getattr(runner, method)(*arguments)}
                except BaseException as error:
                    answer = {"error": describe(error)}
                channel.sendall(pack(answer))
        finally:
            os._exit(0)


def _end(pid: int) -> int:
    """Kill a fork and what it started. Its id cannot have been reused, since only this reaps it."""
    kill_tree(_OWNER.format(os.getpid(), pid), pid, older=os.getpid())
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
