# Stage 2 of 3: the model of stage 1 answers prompts, and a larger model grades each of its tokens.
#   rollstream run examples/recipe/2-teacher.yaml
run:
  dir: ../../runs/recipe/2-teacher

model:
  name: ../../runs/recipe/1-examples/model
  lora: {rank: 16}  # the run's model/ has the adapter merged in, for the next stage

teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train: ../arithmetic/train.jsonl
  eval: ../arithmetic/test.jsonl
  max_prompt_tokens: 64

rewards:  # only reported
  - use: math

sampling:
  group_size: 2
  max_new_tokens: 24

algorithm:
  name: distill

learner:
  steps: 10
  groups_per_step: 8
  learning_rate: 1.0e-4
