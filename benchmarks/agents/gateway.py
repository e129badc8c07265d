"""What the gateway adds to a request, and the time and memory of 256 episodes at once.

The agents, their processes, the HTTP server and SmolLM2's tokenizer are real. The replies are scripted and
take no time, so all of a request's time is the gateway's.
"""

import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from actors.engines.drafts import scored
from tests.support.episodes import episodes_of, tool_call

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).parents[2] / "examples" / "agent" / "chatml_with_tools.jinja"
STOP, EPISODES, TURNS = 2, 256, 20

TIMED = '''
import http.client, json, os, time

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}
FOUND = "The word means a small boat with two oars. " * 10

def solve(route, turns, stream):
    """A bare HTTP client, so that no library's own time is counted. Each tool call adds 130 tokens."""
    connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    history, seconds = [{"role": "user", "content": "Look up some words."}], {}
    tool = {"type": "function", "name": "find", "parameters": SCHEMA}
    forms = {"chat/completions": {"function": tool}, "messages": {**tool, "input_schema": SCHEMA}}
    for turn in range(turns):
        said = "input" if route == "responses" else "messages"
        body = json.dumps({said: history, "tools": [forms.get(route, tool)], "stream": stream})
        began = time.perf_counter()
        connection.request("POST", f"/v1/{route}", body.encode(), {"x-api-key": os.environ["OPENAI_API_KEY"]})
        response = connection.getresponse()
        response.read()
        seconds[str(turn)] = time.perf_counter() - began
        assert response.status == 200
        call = {"name": "find", "arguments": '{"word": "skiff"}'}
        if route == "responses":
            history += [{"type": "function_call", **call}, {"type": "function_call_output", "output": FOUND}]
        elif route == "messages":
            use = {"type": "tool_use", "name": "find", "input": {"word": "skiff"}}
            result = {"type": "tool_result", "content": FOUND}
            history += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        else:
            history.append({"role": "assistant", "tool_calls": [{"function": call}]})
            history.append({"role": "tool", "content": FOUND})
    return seconds
'''

WITH_OPENAI = """
from openai import OpenAI

client = OpenAI()
TOOLS = [{"type": "function", "function": {"name": "find"}}]

def solve(prompt):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(3):
        reply = client.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message
        messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "a boat"}]
    return 1
"""


class Instant:
    """Always calls the tool. It can hold the second requests back until so many are waiting."""

    capacity = EPISODES

    def __init__(self, tokenizer, waiting_for=0):
        ids = np.array([*tokenizer.encode(tool_call("find", word="skiff")), STOP], np.int32)
        self._reply = scored(ids, [-1.0] * len(ids), 0)
        self._waiting_for, self._first_length = waiting_for, None
        self.all_waiting, self.go_on = asyncio.Event(), asyncio.Event()

    async def sample(self, prompt, *_):
        self._first_length = self._first_length or len(prompt)
        if self._waiting_for and len(prompt) > self._first_length:
            self._waiting_for -= 1
            if not self._waiting_for:
                self.all_waiting.set()
            await self.go_on.wait()
        return [self._reply]


def playing(folder, agent):
    settings = {"model": {"chat_template": str(TEMPLATE)}, "sampling": {"max_new_tokens": 7000}}
    environment = {"agent": f"{agent}.py:solve", "max_turns": TURNS, "call_timeout_s": 600}
    return episodes_of(folder, MODEL, [STOP], environment=environment, **settings)


async def latency(folder: Path) -> None:
    async with playing(folder, "timed") as table:
        table.use(Instant(table.tokenizer))
        for route in ("chat/completions", "responses", "messages"):
            for stream in (False, True):
                row = {"route": route, "turns": TURNS, "stream": stream}
                completions = [(await table.play(row))[0] for _ in range(10)]
                assert all(len(each.segments) == 1 for each in completions)
                times = 1000 * np.array([[*each.episode.turns[-1].parts.values()] for each in completions])
                print(
                    f"{route:17} stream={stream!s:5} median {np.median(times):.2f} ms, 99th percentile "
                    f"{np.percentile(times, 99):.2f} ms; "
                    f"at {completions[0].length:,} tokens {median(times[:, -1]):.2f} ms"
                )


async def crowd(folder: Path) -> None:
    def mebibytes(processes):
        """Their proportional set size, which counts a shared page once."""
        return sum(process.memory_full_info().pss for process in processes) / 2**20

    async with playing(folder, "with_openai") as table:
        table.use(engine := Instant(table.tokenizer, waiting_for=EPISODES))
        own, began = psutil.Process(), time.monotonic()
        before, own_before = mebibytes(own.children(recursive=True)), own.memory_info().rss / 2**20
        group = asyncio.create_task(table.play(group_size=EPISODES))
        await asyncio.wait(
            [group, asyncio.create_task(engine.all_waiting.wait())], return_when="FIRST_COMPLETED"
        )
        started_s = time.monotonic() - began
        agents, gateway = (
            mebibytes(own.children(recursive=True)) - before,
            own.memory_info().rss / 2**20 - own_before,
        )
        engine.go_on.set()
        began = time.monotonic()
        assert [each.episode.ending for each in await group] == ["done"] * EPISODES
        print(f"{EPISODES} episodes were all at their second request after {started_s:.1f} s")
        print(f"they had ended {time.monotonic() - began:.1f} s later")
        print(
            f"their processes took {agents:,.0f} MiB ({agents / EPISODES:.1f} each), "
            f"and the gateway {gateway:.0f}"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "timed.py").write_text(TIMED)
        (folder / "with_openai.py").write_text(WITH_OPENAI)
        asyncio.run(latency(folder))
        asyncio.run(crowd(folder))


if __name__ == "__main__":
    main()
