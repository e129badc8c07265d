import anthropic

client = anthropic.AsyncAnthropic()
TOOLS = [{"name": "double", "input_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}]


async def reply_to(messages, stream):
    request = {"model": "claude", "max_tokens": 200, "messages": messages, "tools": TOOLS}
    if not stream:
        return await client.messages.create(**request)
    async with client.messages.stream(**request) as events:
        return await events.get_final_message()


async def solve(prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(2):
        reply = await reply_to(messages, stream)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": str(2 * block.input["a"])}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": results or "Sure?"})
    return reply.content[0].text
