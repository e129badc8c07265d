"""A child process: it loads one function and answers calls, on its main thread so that alarms work."""

import asyncio
import inspect
import socket
from typing import Any

from common.user_code import load_function

from ..user_code.channel import child_end, pack, receive, requests_on
from ..user_code.faults import describe, failed_load, too_slow
from .forms import Form, Split, recognise
from .results import Result
from .sample import unpack_samples


def main(descriptor: int) -> None:
    channel = child_end(descriptor)
    requests = requests_on(channel)
    number, spec = next(requests)
    with asyncio.Runner() as runner:
        runner.get_loop()  # a module may make its locks and clients as it is imported
        try:
            form, digest = _load(spec)
        except BaseException as error:
            channel.sendall(pack((number, {"error": failed_load(error)})))
            next(requests, None)
            return
        about = {"per_sample": form.per_sample, "is_async": form.is_async, "digest": digest}
        channel.sendall(pack((number, about)))
        if form.is_async:
            runner.run(_serve_async(form, channel, spec["timeout"]))
        for number, packed in requests:  # no loop runs here, so the function is free to start its own
            channel.sendall(pack((number, vars(_call(form, packed, runner)))))


def _load(spec: dict[str, Any]) -> tuple[Form, str]:
    if spec["kind"] == "built-in":
        from ..rewards import make

        reward = make(spec["use"], spec["args"], spec["folder"])
        reward.load()
        return Form(reward.score), ""
    function, digest = load_function(spec["use"], spec["folder"])
    if spec["kind"] == "split":
        return Split(function), digest
    return recognise(function, spec["use"].rpartition(":")[2], spec["args"], spec["run"]), digest


def _call(form: Form, packed: Any, runner: asyncio.Runner) -> Result:
    samples, result = unpack_samples(*packed), Result()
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

    async def answer(number: int, packed: Any) -> None:
        samples, result = unpack_samples(*packed), Result()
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
