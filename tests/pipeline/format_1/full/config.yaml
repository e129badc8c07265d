algorithm:
  max_staleness: 3
data:
  eval: test.jsonl
  max_prompt_tokens: 64
  train: train.jsonl
generator:
  engine: transformers
learner:
  checkpoint_every: 3
  groups_per_step: 2
  learning_rate: 0.003
  steps: null
model:
  dtype: float32
  lora: null
  name: base
rewards:
- args:
    pattern: '[0-4]'
  use: regex
run:
  dir: run
  lease_s: 3
  samples_per_step: 100
sampling:
  group_size: 4
  max_new_tokens: 6
