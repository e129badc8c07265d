# Competition maths on DAPO's data, with DRPO:  make run CONFIG=examples/dapo_math_drpo.yaml
# For eight NVIDIA GPUs of 80 GB. Not run: the settings load, but they are a starting point only.
run:
  dir: ../runs/dapo-math-drpo

model:
  name: Qwen/Qwen3-4B-Base

data:
  train: {path: open-r1/DAPO-Math-17k-Processed, subset: en, prompt_column: prompt, answer_column: solution}
  eval:
    aime24: {path: HuggingFaceH4/aime_2024, split: train, prompt_column: problem, answer_column: answer}
  system_prompt: Work through the problem step by step, then give the final answer in \boxed{}.
  max_prompt_tokens: 2048

rewards:
  - use: math
    args: {extract: marked}

sampling:
  group_size: 8
  max_new_tokens: 8192

algorithm:
  name: grpo
  loss: drpo  # a smooth penalty on the move in each token's probability, in place of the clip
  advantage: dr_grpo  # not divided by the group's deviation
  aggregation: constant
  dynamic_sampling: true  # replace groups whose completions all earn the same
  truncated_reward: soft  # a penalty that grows over the last fifth of the length limit

learner:
  steps: 400
  groups_per_step: 64
  learning_rate: 1.0e-6
  warmup_steps: 10
  devices: 4
  sharding: fsdp

generator:
  engine: vllm
  replicas: 4

evaluation:
  every: 20
  group_size: 16  # 30 problems are too few for one sample each
