# PriorZero on TextWorld. With the `textworld` extra:  python make_games.py && rollstream run config.yaml
# For a CPU with 8 GB of RAM, or a GPU of 16 GB.
run:
  dir: ../../runs/textworld

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}

data:
  train: train.jsonl
  eval: test.jsonl
  system_prompt: You play a game.
  max_prompt_tokens: 256

environment:
  use: textworld
  args: {describe_rooms: false}  # short prompts, for a CPU
  max_turns: 2  # no more than the longest quest needs
  max_episodes: 8

sampling:
  group_size: 1
  max_new_tokens: 64

algorithm:
  name: priorzero
  max_staleness: 1
  priorzero:
    simulations: 40
    compare: [search, uniform_search, random]

learner:
  steps: 16
  groups_per_step: 6
  learning_rate: 7.0e-4

evaluation:
  temperature: 0  # the prior alone takes its likeliest action
