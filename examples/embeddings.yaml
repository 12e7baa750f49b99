# Measures an embedding model in each mode.
defaults:
  - default
  - _self_

backend:
  model: sentence-transformers/all-MiniLM-L6-v2
  engine_args:
    dtype: ${cpu_or_gpu:float32,auto}
    enforce_eager: ${cpu_or_gpu:true,false}

scenario:
  batch_size: [1, 16]
  duration_s: 2

workload:
  task: embed
  input_len: 64

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend.serving_mode: offline,online,server
      repeat: range(3)
