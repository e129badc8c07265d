# Stage 3 of 3: rewards, on the prompts that the model of stage 2 solves only sometimes.
#   rollstream run examples/recipe/3-rewards.yaml
run:
  dir: ../../runs/recipe/3-rewards

model:
  name: ../../runs/recipe/2-teacher/model
  lora: {rank: 16}

data:
  train: ../arithmetic/train.jsonl
  eval: ../arithmetic/test.jsonl
  max_prompt_tokens: 64
  curriculum: {}

rewards:
  - use: math

sampling:
  group_size: 8
  max_new_tokens: 24

algorithm:
  name: grpo

learner:
  steps: 10
  groups_per_step: 4
  learning_rate: 1.0e-4
