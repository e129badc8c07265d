"""The gateway without a generator: a scripted engine, and a session that a test's own clients can call."""

import asyncio
import contextlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from actors.engines.drafts import Draft
from actors.engines.stop_strings import StopStrings
from actors.environments.template import ChatTemplate
from actors.gateway.agents import Overrides
from actors.gateway.prompts import Prompts
from actors.gateway.server import Gateway
from actors.gateway.session import Service, Session
from common.config.environment import EnvironmentConfig
from common.messages import Prompt, Task
from tests.support.chat_families import codec_of
from tests.support.groups import plain_config

ROOT = Path(__file__).resolve().parents[2]
VERIFIERS = ROOT / ".tools" / "verifiers"


def copy_agents(folder):
    """Agents for the real client libraries, which import nothing of ours."""
    shutil.copytree(ROOT / "tests" / "gateway" / "agents", folder, dirs_exist_ok=True)


class Script:
    """An engine whose reply is `write(the prompt's text)`. Each token gets a log-prob that no other has."""

    capacity = 256

    def __init__(self, tokenizer, stop_id, write):
        self._tokenizer, self._stop_id, self._write = tokenizer, stop_id, write
        self.calls, self.sampled = [], 0
        self.gate = asyncio.Event()
        """Replies wait while it is clear."""
        self.gate.set()

    async def sample(self, prompt, n, max_new_tokens, temperature, options, begun=0):
        call = SimpleNamespace(prompt=prompt, temperature=temperature, options=options, reply=None)
        self.calls.append(call)
        await self.gate.wait()
        written = self._write(self._tokenizer.decode(prompt[: len(prompt) - begun]))
        if isinstance(written, str):
            written = [*self._tokenizer.encode(written, add_special_tokens=False), self._stop_id]
        draft = Draft([written[-1]], max_new_tokens)
        if options.stop:
            draft.stop_strings = StopStrings(self._tokenizer.backend_tokenizer, options.stop, written[:begun])
        while draft.finish_reason() == "abort":
            self.sampled += 1
            draft.token_ids.append(written[begun + len(draft.token_ids)])
            draft.log_probs.append(-self.sampled)
            draft.versions.append(len(self.calls) % 3)
        call.reply = draft.completion()
        return [call.reply]


def session_of(tokenizer, stops, write, *, context=8000, tokens=4000, **limits):
    engine, overrides = Script(tokenizer, stops[0], write), Overrides()
    prompts = Prompts(ChatTemplate(plain_config(), tokenizer, stops), codec_of(tokenizer), context)
    service = Service(engine, prompts, EnvironmentConfig(agent="a.py:a", **limits), context, overrides.add)
    row = Prompt(token_ids=np.array([5]), content="go")
    task = Task(id="1", prompt=row, version=0, group_size=1, max_new_tokens=tokens, temperature=0.8)
    return SimpleNamespace(session=Session(task, service), engine=engine, overrides=overrides, task=task)


@contextlib.asynccontextmanager
async def served(*arguments, **limits):
    """One episode on a real socket, with the real clients."""
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

    gateway, one = Gateway(), session_of(*arguments, **limits)
    async with gateway.serving(), gateway.admitting(one.session) as key:
        one.gateway, one.key = gateway, key
        async with (
            AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key) as one.openai,
            AsyncAnthropic(base_url=gateway.url, api_key=key) as one.anthropic,
        ):
            yield one


def assert_trained_once(completion, task, calls):
    """Each token that the engine gave is in the loss once, after the tokens that it was sampled after."""
    sampled = {
        float(logp): [*call.prompt, *call.reply.token_ids[: place + 1]]
        for call in calls
        if call.reply
        for place, logp in enumerate(call.reply.sampler_logps)
    }
    trained = [
        (
            float(segment.arrays["sampler_logps"][place]),
            [*task.prompt_of(segment), *segment.token_ids[: place + 1]],
        )
        for segment in completion.segments
        for place in np.flatnonzero(segment.arrays["loss_mask"])
    ]
    assert len(trained) == len(sampled) and dict(trained) == sampled
