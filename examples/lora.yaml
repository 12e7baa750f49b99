# Times loading, mixing and swapping LoRA adapters, and a cycle that alternates PEFT training with generation.
# On a GPU, leave memory for the trainer with backend.engine_args.gpu_memory_utilization=0.5.
defaults:
  - default
  - override scenario: lora
  - _self_

backend:
  no_weights: true
  serving_mode: online
  engine_args:
    dtype: float32
    enforce_eager: true
    max_model_len: 512

scenario:
  rank: [8, 16]
  weights: [3, 1]
  num_requests: 8
  swaps: 4
  trainer: true

workload:
  input_len: 32
  output_len: 24
