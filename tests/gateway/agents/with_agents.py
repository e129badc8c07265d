from agents import Agent, Runner, function_tool


@function_tool
def double(a: int) -> int:
    return 2 * a


agent = Agent(name="helper", instructions="Help.", tools=[double])


async def solve(prompt, stream):
    if not stream:
        return (await Runner.run(agent, prompt)).final_output
    result = Runner.run_streamed(agent, prompt)
    async for _ in result.stream_events():
        pass
    return result.final_output
