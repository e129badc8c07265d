# Grade-school maths:  make run CONFIG=examples/gsm8k.yaml
# For one NVIDIA GPU of 48 GB or more. On one of 16 GB, add model.lora.rank=16 learner.learning_rate=1e-5.
run:
  dir: ../runs/gsm8k

model:
  name: Qwen/Qwen2.5-1.5B-Instruct

data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
  prompt_column: question
  answer_column: answer
  system_prompt: Work through the problem step by step, then give the final answer in \boxed{}.
  max_prompt_tokens: 512

rewards:
  - use: math

sampling:
  group_size: 8
  max_new_tokens: 512

algorithm:
  name: grpo

learner:
  steps: 200
  groups_per_step: 32
  learning_rate: 1.0e-6
  warmup_steps: 10

evaluation:
  every: 50
  temperature: 0
  max_prompts: 1319  # the whole test split
