"""A verifiers environment. Its own harness stands in for the built-in ones, which install packages to run."""

import verifiers.v1 as vf
from openai import AsyncOpenAI


class SevensData(vf.TaskData):
    digit: str


class SevensTask(vf.Task[SevensData]):
    @vf.reward(weight=2.0)
    async def digits(self, trace: vf.Trace) -> float:
        return sum(character >= self.data.digit for character in trace.last_reply) / 16

    @vf.reward(weight=0.5)
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class SevensConfig(vf.TasksetConfig):
    digit: str = "7"


class SevensTaskset(vf.Taskset[SevensTask, SevensConfig]):
    def load(self):
        for number in range(12):
            yield SevensTask(SevensData(prompt=f"{number}=", digit=self.config.digit), self.config.task)


class TwoTurns(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        messages = [{"role": "user", "content": data.prompt}]
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            first = await client.chat.completions.create(model=ctx.model, messages=messages, max_tokens=8)
            messages += [first.choices[0].message, {"role": "user", "content": "more"}]
            request = {"model": ctx.model, "messages": messages, "max_tokens": 8}
            async for _ in await client.chat.completions.create(**request, stream=True):
                pass
        return vf.ProgramResult(0, "", "")


__all__ = ["SevensTaskset", "TwoTurns"]
