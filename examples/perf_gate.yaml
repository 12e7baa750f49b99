# The default config of `make perf-gate`. It measures vLLM's own overhead on the simulated device, so it needs no GPU.
# Replace the model and the load with your own.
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

workload:
  input_len: 128
  output_len: 16 # short trials pair best, and the gate adds as many as it needs
