# Runs a file as a batch job in each mode, and checks that the modes gave the same outputs.
defaults:
  - default
  - override scenario: job
  - override workload: file
  - _self_

backend:
  engine_args:
    dtype: ${cpu_or_gpu:float32,auto}
    enforce_eager: ${cpu_or_gpu:true,false}
    max_model_len: 1024

workload:
  path: examples/tickets.jsonl

meters:
  price_per_kwh: 0.30

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend.serving_mode: offline,online,server
      repeat: range(3)
