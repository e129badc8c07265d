"""Clients that wait for a long reply, and clients that may not mean the model in training."""

import asyncio

import anthropic
import httpx
import openai
import pytest

from actors.gateway import server
from tests.gateway.test_protocols import GO, chat, episode, until


@pytest.fixture
def comments(monkeypatch):
    """The requests whose streams have had a comment."""
    requests, send = set(), server._Request.send_events
    monkeypatch.setattr(server, "_KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(
        server._Request, "send_events", lambda self, *a, **k: requests.add(id(self)) or send(self, *a, **k)
    )
    return requests


def streams(one):
    async def of_chat():
        async with one.openai.chat.completions.stream(model="m", messages=GO) as events:
            return (await events.get_final_completion()).choices[0].message.content

    async def of_responses():
        async with one.openai.responses.stream(model="m", input="go") as events:
            return (await events.get_final_response()).output_text

    async def of_messages():
        async with one.anthropic.messages.stream(model="m", messages=GO, max_tokens=99) as events:
            return await events.get_final_text()

    return asyncio.gather(of_chat(), of_responses(), of_messages(), return_exceptions=True)


@episode(lambda prompt: "hello")
async def test_a_stream_is_kept_alive_until_its_reply_is_whole(one, comments):
    one.engine.gate.clear()
    texts = streams(one)
    await until(lambda: len(comments) == 3)
    request = {"url": f"{one.gateway.url}/v1/responses", "json": {"input": "go", "stream": True}}
    async with (
        httpx.AsyncClient(headers={"x-api-key": one.key}) as bare,
        bare.stream("POST", **request) as raw,
    ):
        lines = raw.aiter_lines()
        assert [await anext(lines) for _ in range(4)] == [": sampling", ""] * 2
    one.engine.gate.set()
    assert await texts == ["hello"] * 3
    await until(lambda: len(one.session.replies) == 4)


@episode(lambda prompt: "x" * 50, tokens=20)
async def test_a_stream_that_has_begun_gets_its_error_as_an_event(one, comments):
    one.engine.gate.clear()
    first = asyncio.create_task(chat(one))
    await until(lambda: one.engine.calls)
    errors = streams(one)  # they wait for the tokens that the first has reserved
    await until(lambda: len(comments) == 3)
    one.engine.gate.set()
    await first
    for error in await errors:
        assert isinstance(error, openai.APIError | anthropic.APIError) and "max_new_tokens" in str(error)
    assert one.session.refused == 3


@episode(lambda prompt: "ok")
async def test_a_second_model_in_an_episode_is_reported(one):
    await chat(one), await chat(one)
    assert not one.overrides
    await one.openai.chat.completions.create(model="judge", messages=GO)
    assert one.overrides == {"model": "judge, which the model in training plays too"}
