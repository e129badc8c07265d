import json

from openai import OpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState

client = OpenAI()
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "double", "parameters": PARAMETERS}}]


def reply_to(messages, stream):
    request = {"model": "gpt-5", "messages": messages, "tools": TOOLS, "temperature": 0.2}
    if not stream:
        return client.chat.completions.create(**request).choices[0].message
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0].message


def solve(prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(2):
        messages.append(reply := reply_to(messages, stream))
        for call in reply.tool_calls or []:
            doubled = 2 * json.loads(call.function.arguments)["a"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(doubled)})
        if not reply.tool_calls:
            messages.append({"role": "user", "content": "Sure?"})
    return reply.content
