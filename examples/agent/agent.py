"""A help desk that looks people up in a directory. It knows nothing of Rollstream."""

import json
import re

from openai import OpenAI

client = OpenAI()

PARAMETERS = {"type": "object", "properties": {"who": {"type": "string"}, "what": {"type": "string"}}}
LOOKUP = {"name": "lookup", "description": "Look a person up", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": LOOKUP}]

# The model was never trained on tools, so it is shown one call.
CALL = {"name": "lookup", "arguments": '{"who": "Ann", "what": "room"}'}
SHOWN = [
    {"role": "user", "content": "What is Ann's room?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "412"},
    {"role": "assistant", "content": "It is 412."},
]


def run_tool(function, directory):
    if function.name != "lookup":
        return "no such tool"
    arguments = json.loads(function.arguments)
    return directory.get(str(arguments.get("who")), {}).get(str(arguments.get("what")), "not found")


def ask(question, directory):
    messages = [*SHOWN, {"role": "user", "content": question}]
    for _ in range(2):
        response = client.chat.completions.create(model="any", messages=messages, tools=TOOLS, max_tokens=40)
        reply = response.choices[0].message
        if not reply.tool_calls:
            break
        messages.append(reply)
        for call in reply.tool_calls:
            result = run_tool(call.function, directory)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.content or ""


def solve(question, directory, answer):
    """1 if the reply has the right number, and no other."""
    return float(re.findall(r"\d+", ask(question, directory)) == [answer])
