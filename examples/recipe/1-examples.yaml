# Stage 1 of 3: learn the form of a reply from 96 worked examples.
#   rollstream run examples/recipe/1-examples.yaml
run:
  dir: ../../runs/recipe/1-examples

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: examples.jsonl  # conversations, whose assistant turns are trained
  eval: held_out.jsonl  # for the held-out loss, and for the reward
  max_prompt_tokens: 64

rewards:  # They only score the held-out set. Without them, nothing is sampled and no generator starts.
  - use: math

sampling:
  max_new_tokens: 24

algorithm:
  name: sft

learner:
  groups_per_step: 8  # examples in a step; the run ends after one epoch
  learning_rate: 3.0e-5
