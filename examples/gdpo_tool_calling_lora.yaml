# GDPO on ToolRL's tool calls, with LoRA:
#   git clone https://github.com/qiancheng0/ToolRL runs/ToolRL
#   make run CONFIG=examples/gdpo_tool_calling_lora.yaml
# For one NVIDIA GPU of 24 GB. Not run: the settings load, but they are a starting point only.
run:
  dir: ../runs/gdpo-tool-calling-lora

model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  dtype: bfloat16
  lora: {rank: 16, alpha: 32}

# The rows are in verl's layout, and each system prompt lists the tools and asks for the format.
data:
  train: ../runs/ToolRL/dataset/rlla_4k/train.parquet
  eval: ../runs/ToolRL/dataset/rlla_4k/test.parquet
  max_prompt_tokens: 2048

# Format is 0 or 1, and correctness runs from -3 to 3. GDPO normalises each, so the wider one cannot drown the other.
rewards:
  - use: tool_call
    parts: {format: 1, correctness: 1}

sampling:
  group_size: 4
  max_new_tokens: 1024

algorithm:
  name: gdpo
  kl_weight: 0.001  # the frozen base is the reference, so this takes no second model

learner:
  steps: 200
  groups_per_step: 32
  learning_rate: 1.0e-5
  warmup_steps: 10

generator:
  engine: vllm
  max_completions: 64

evaluation:
  every: 50
  temperature: 0
  correct_reward: tool_call/correctness  # pass@1 is the share of exactly right calls
  correct_at: 3
