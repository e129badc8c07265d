"""A child process: it loads one function and answers calls, on its main thread so that alarms work."""

import asyncio
import faulthandler
import inspect
import marshal
import signal
import socket
from typing import Any

from common.errors import InputError

from ..user_code import load_function
from .forms import Form, Split, recognise
from .results import Result, describe
from .sample import Sample

HEADER_BYTES = 8
STACK_SIGNAL = signal.SIGUSR2


def pack(message: Any) -> bytes:
    # marshal is exact for plain data, and its version 2 gives each sample its own copy of the row.
    body = marshal.dumps(message, 2)
    return len(body).to_bytes(HEADER_BYTES) + body


async def receive(reader: asyncio.StreamReader) -> Any:
    return marshal.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(HEADER_BYTES))))


def main(descriptor: int) -> None:
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    incoming = channel.makefile("rb")

    def read() -> Any:
        size = int.from_bytes(incoming.read(HEADER_BYTES))
        if not size:
            raise SystemExit
        return marshal.loads(incoming.read(size))

    number, spec = read()
    with asyncio.Runner() as runner:
        runner.get_loop()  # a module may make its locks and clients as it is imported
        try:
            form, digest = _load(spec)
        except BaseException as error:
            reason = str(error) if isinstance(error, InputError) else f"loading it failed:\n{describe(error)}"
            channel.sendall(pack((number, {"error": reason})))
            read()
            return
        about = {"per_sample": form.per_sample, "is_async": form.is_async, "digest": digest}
        channel.sendall(pack((number, about)))
        if form.is_async:
            runner.run(_serve_async(form, channel, spec["timeout"]))
        while True:  # no loop runs here, so the function is free to start its own
            number, rows = read()
            channel.sendall(pack((number, vars(_call(form, rows, runner)))))


def _load(spec: dict[str, Any]) -> tuple[Form, str]:
    if spec["kind"] == "built-in":
        from ..rewards import make

        reward = make(spec["use"], spec["args"], spec["folder"])
        reward.load()
        return Form(reward.score), ""
    function, digest = load_function(spec["use"], spec["folder"])
    if spec["kind"] == "split":
        return Split(function), digest
    return recognise(function, spec["args"], spec["max_steps"]), digest


def _call(form: Form, rows: list[dict[str, Any]], runner: asyncio.Runner) -> Result:
    samples, result = [Sample(**row) for row in rows], Result()
    try:
        returned = form.call(samples, result)
        if inspect.isawaitable(returned):  # an async function behind a plain decorator
            returned = runner.get_loop().run_until_complete(returned)
        result.values = form.read(returned, samples)
    except BaseException as error:
        return Result(error=describe(error), over_limit=isinstance(error, MemoryError))
    return result


async def _serve_async(form: Form, channel: socket.socket, seconds: float) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    calls: set[asyncio.Task[None]] = set()

    async def answer(number: int, rows: list[dict[str, Any]]) -> None:
        samples, result = [Sample(**row) for row in rows], Result()
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                returned = await form.call(samples, result)
            result.values = form.read(returned, samples)
        except BaseException as error:
            result = Result(error=describe(error))
        if limit.expired():  # even if the function caught the cancellation and made up a score
            result = Result(error=f"{result.error or ''}\n{too_slow(seconds)}".strip(), over_limit=True)
        writer.write(pack((number, vars(result))))

    while True:
        call = asyncio.create_task(answer(*await receive(reader)))
        calls.add(call)
        call.add_done_callback(calls.discard)


def too_slow(seconds: float) -> str:
    return f"it ran past its time limit of {seconds:g} s (the reward's `timeout`)"
