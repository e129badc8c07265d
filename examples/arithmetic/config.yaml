# Teach a small model to add and subtract:  make run
# For a CPU with 8 GB of RAM, or a GPU of 16 GB.
# Paths are relative to this file. Any setting can follow on the command line, as in learner.steps=10.
run:
  dir: ../../runs/arithmetic

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder

data:
  train: train.jsonl
  eval: test.jsonl  # held out, and scored before and after training
  prompt_column: prompt
  answer_column: answer

rewards:
  - use: math  # the answer is right
  - use: finished  # the completion ended by itself

sampling:
  group_size: 8
  max_new_tokens: 24

algorithm:
  name: gdpo  # normalises each reward by itself, so that neither drowns the other

learner:
  steps: 40
  groups_per_step: 4
  learning_rate: 1.0e-5
  checkpoint_every: 20

generator:
  engine: auto  # vLLM where it is installed, otherwise transformers
