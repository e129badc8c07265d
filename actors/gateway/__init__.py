"""The gateway: trains an agent that calls an OpenAI or Anthropic client. Start reading at `agents.py`.

runner.py    the user's agent, in the episode's process
server.py    its requests arrive here, and `protocols/` turns each into an `Ask`
session.py   one episode's limits and retries, and the calls to the engine
prompts.py   messages to token ids, and a reply's ids to a message
tree.py      the sampled replies, which become the segments of one completion
"""
