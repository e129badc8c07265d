"""Lets a row choose the agent, so that one run trains all three."""

import inspect

import with_agents
import with_anthropic
import with_openai

CLIENTS = {"openai": with_openai, "anthropic": with_anthropic, "agents": with_agents}


async def solve(prompt, client, stream):
    result = CLIENTS[client].solve(prompt, stream)
    return await result if inspect.isawaitable(result) else result
