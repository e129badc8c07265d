# Teach a small vision-language model to count shapes:
#   python examples/shapes/make_data.py && rollstream run examples/shapes/config.yaml
# For a CPU with 8 GB of RAM, or a GPU of 16 GB. It needs the `images` extra.
run:
  dir: ../../runs/shapes

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}

data:
  train: train.jsonl  # each row's `image` is a path relative to this data file
  eval: test.jsonl
  max_prompt_tokens: 128

images:
  processor:  # one tile of 256 pixels and 16 tokens, where the default is 17 tiles and 1,088 tokens
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

rewards:
  - use: exact_match

sampling:
  group_size: 16
  max_new_tokens: 2  # a space and a digit

algorithm:
  max_staleness: 1
  advantage: advantage.py:by_rarity

learner:
  steps: 60
  groups_per_step: 8
  learning_rate: 3.0e-4
  schedule: linear

evaluation:
  temperature: 0
  group_size: 1

generator:
  engine: transformers  # vLLM takes this model's tiles only at their full 512 pixels
