"""Agents with different ways of keeping their history."""

import asyncio

from openai import AsyncOpenAI

client = AsyncOpenAI()


def user(text):
    return {"role": "user", "content": text}


async def ask(messages):
    response = await client.chat.completions.create(model="m", messages=messages, max_tokens=10)
    return response.choices[0].message


async def appends(messages):
    for _ in range(3):
        messages += [await ask(messages), user("go on")]


async def summarises(messages):
    messages += [await ask(messages), user("sum up")]
    summary = await ask(messages)
    await ask([messages[0], user(f"So far: {getattr(summary, 'reasoning_content', '')[:3]}")])


async def drops_reasoning(messages):
    for _ in range(3):
        messages += [{"role": "assistant", "content": (await ask(messages)).content}, user("go on")]


async def has_sub_agents(messages):
    messages.append(await ask(messages))
    await asyncio.gather(*(appends([*messages, user(part)]) for part in "aab"))


async def solve(prompt, habit):
    await globals()[habit]([user(prompt)])
