# GDPO with correctness, format and length:  make run CONFIG=examples/gdpo_three_rewards.yaml
# For one NVIDIA GPU of 48 GB or more. Not run: the settings load, but they are a starting point only.
run:
  dir: ../runs/gdpo-three-rewards

model:
  name: Qwen/Qwen2.5-1.5B-Instruct

data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
  prompt_column: question
  answer_column: answer
  system_prompt: Reason between <think> and </think>, then give only the result between <answer> and </answer>.
  max_prompt_tokens: 512

# Each reward is normalised in its group before the weights apply, so a weight is a priority, not a scale.
rewards:
  - use: math
    weight: 2
  - use: format
  - use: length
    args: {target: 128}  # 1 up to here, then falling to 0 at the length limit
    weight: 0.5
    gate: {reward: math}  # without the gate, a short wrong answer is an easy way to earn it

sampling:
  group_size: 8
  max_new_tokens: 512

algorithm:
  name: gdpo

learner:
  steps: 200
  groups_per_step: 32
  learning_rate: 1.0e-6
  warmup_steps: 10

evaluation:
  every: 50
  temperature: 0
