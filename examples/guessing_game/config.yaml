# Three guesses find any of seven numbers, but only by heeding the hints:  rollstream run config.yaml
# For a CPU with 8 GB of RAM, or a GPU of 16 GB.
run:
  dir: ../../runs/guessing_game

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: train.jsonl  # one row is enough: each task brings a new seed
  eval: test.jsonl

environment:
  use: game.py:Guess
  max_turns: 3
  max_turn_tokens: 12

sampling:
  max_new_tokens: 96  # the whole episode, hints included

learner:
  steps: 60
  groups_per_step: 4
  learning_rate: 1.0e-5
