# Compares vLLM's offline and online modes with random weights. It is small enough for a laptop's CPU.
defaults:
  - default
  - _self_

backend:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  no_weights: true
  engine_args:
    dtype: float32 # most CPUs emulate the 16-bit types, slowly
    enforce_eager: true # compiling takes minutes on a CPU
    max_model_len: 1024
    kv_cache_memory_bytes: 268435456 # small, so that both engines fit in memory together

scenario:
  batch_size: [1, 4]
  iterations: 3
  duration_s: 5
  warmup: 1

workload:
  input_len: 8
  output_len: 3

interleave: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend.serving_mode: offline,online
      repeat: range(4)
