# Sums that are too long to guess, and a tool that does them:  rollstream run config.yaml
# For a CPU with 8 GB of RAM, or a GPU of 16 GB.
run:
  dir: ../../runs/calculator

model:
  name: Qwen/Qwen3-0.6B  # its chat template has a place for tools
  lora: {rank: 16}

data:
  train: train.jsonl
  eval: test.jsonl
  chat_template_options: {enable_thinking: false}

environment:
  tools: [tools.py:calculate]
  max_turns: 4

rewards:
  - use: math  # reads the last reply

sampling:
  max_new_tokens: 384

learner:
  steps: 20
  groups_per_step: 4
  learning_rate: 1.0e-4
