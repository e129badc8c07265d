# Teach a small model to use an agent's tool, with no change to the agent:  rollstream run config.yaml
# For a CPU with 8 GB of RAM, or a GPU of 16 GB.
run:
  dir: ../../runs/agent

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: chatml_with_tools.jinja  # the model's own has no place for tools
  lora: {rank: 16}

data:
  train: train.jsonl
  eval: test.jsonl  # other people, with other numbers
  max_prompt_tokens: 640

environment:
  agent: agent.py:solve

sampling:
  max_new_tokens: 128  # the whole episode, the tool's answers included

learner:
  steps: 12
  groups_per_step: 4
  learning_rate: 3.0e-4
  micro_batch_tokens: 640  # this and the next keep the memory small

generator:
  max_completions: 32
