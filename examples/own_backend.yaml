# Runs a backend of your own. Its module may be an installed package, or a file in the working folder or in this one.
defaults:
  - llm_bench_schema
  - scenario: batch
  - workload: synthetic
  - _self_

backend:
  _target_: steady_backend.SteadyBackend
  name: steady
  step_ms: 5.0

scenario:
  batch_size: [1, 8]
