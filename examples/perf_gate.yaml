# What `make perf-gate` measures by default: the engine's own cost, which needs no GPU. Put your model and load here.
defaults:
  - default
  - _self_

backend:
  device: simulated
  serving_mode: online
  engine_args:
    max_model_len: 1024

scenario:
  batch_size: 32
  duration_s: 5

workload:
  input_len: 128
  output_len: 128
