run:
  name: default
  dir: /tmp/rollstream-format-1/run
  seed: 0
  samples_per_step: 100
  branch_from: null
  max_restarts: 5
  worker_timeout_s: 30.0
  lease_s: 3.0
  max_failures: 16
model:
  name: /tmp/rollstream-format-1/base
  revision: null
  dtype: float32
  chat_template: null
  options: {}
  lora:
    rank: 2
    alpha: 32.0
    target_modules: all-linear
data:
  prompt_column: null
  answer_column: null
  reference_column: null
  template: null
  system_prompt: null
  chat: null
  tools: null
  chat_template_options: null
  train:
  - prompt_column: null
    answer_column: null
    reference_column: null
    template: null
    system_prompt: null
    chat: null
    tools: null
    chat_template_options: null
    path: /tmp/rollstream-format-1/train.jsonl
    split: null
    subset: null
    reasoning_gym: null
    size: null
    options: {}
    weight: null
  eval:
    test:
      prompt_column: null
      answer_column: null
      reference_column: null
      template: null
      system_prompt: null
      chat: null
      tools: null
      chat_template_options: null
      path: /tmp/rollstream-format-1/test.jsonl
      split: null
      subset: null
      reasoning_gym: null
      size: null
      options: {}
      group_size: null
      temperature: null
      max_new_tokens: null
      max_prompts: null
  max_prompt_tokens: 64
  shuffle: true
  epochs: auto
  submitted: false
  max_submitted: 10000
rewards:
- use: regex
  name: null
  weight: 1.0
  parts: {}
  gate: null
  args:
    pattern: "[0-4]"
  timeout_s: null
  memory_gb: 4.0
  concurrency: null
  folder: /tmp/rollstream-format-1
environment: null
sampling:
  group_size: 4
  max_new_tokens: 6
  temperature: 1.0
algorithm:
  name: grpo
  max_staleness: 3
  advantage: grpo
  redistribution: "none"
  loss: ppo
  clip_low: null
  clip_high: null
  dual_clip: 3.0
  cispo_cap: 5.0
  drpo_delta: 12.5
  aggregation: auto
  updates_per_step: 1
  correction:
    mode: auto
    low: null
    high: null
    geometric: null
    negative_drift: null
  kl_weight: null
  kl_estimator: weighted_k3
  entropy_weight: 0.0
  truncated_reward: keep
  soft_buffer: null
  soft_penalty: 1.0
  soft_reward: null
  mask_truncated: false
  dynamic_sampling: false
  dynamic_sampling_batches: 10
  jepo:
    marker: "<answer>"
    split: null
    before_reference: null
    after_reference: null
    missing_marker: append
    bound: multi_sample
    loss: unnorm_jepo
    supervised_weight: 0.01
    format_weight: 1.0
    max_chain_weight: 2.0
    hybrid: false
  priorzero:
    history: 5
    simulations: 25
    rollout_depth: 5
    discount: 0.9
    target: choice
    supervised_weight: 0.5
    return_weight: 0.3
    clip: null
    compare:
    - search
    - uniform_search
learner:
  steps: null
  groups_per_step: 2
  max_in_flight: null
  learning_rate: 0.003
  warmup_steps: 0
  schedule: constant
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: 4096
  gradient_checkpointing: false
  devices: 1
  sharding: ddp
  checkpoint_every: 3
  checkpoint_every_s: 1800.0
  keep_checkpoints: 2
  keep_model_every: null
  keep_best_model: false
generator:
  engine: transformers
  replicas: 1
  max_completions: null
  recompute_cache: false
  task_timeout_s: 3600.0
  vllm: {}
evaluation:
  every: null
  group_size: 1
  temperature: null
  max_prompts: 1000
  max_in_flight: 256
  correct_at: 1.0
  correct_reward: null
weights:
  url: null
monitoring:
  dashboard: true
  host: "127.0.0.1"
  port: 8765
  trackers: []
  project: rollstream
  profile: null
