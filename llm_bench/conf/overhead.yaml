# Measures vLLM's own overhead in each mode, on a simulated device whose steps take no time.
defaults:
  - default
  - _self_

backend:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  device: simulated
  step_ms: 0
  engine_args:
    max_model_len: 1024

scenario:
  batch_size: [1, 8, 32, 256]
  iterations: 3
  duration_s: 2
  warmup: 1

workload:
  input_len: 16
  output_len: 256

interleave: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend.serving_mode: offline,online,server
      backend.core: process,inline
      repeat: range(4)
