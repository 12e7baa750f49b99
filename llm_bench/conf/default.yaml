# The config that is used when there is no --config-name. A config of your own can start from it.
# Each group's dataclass declares its keys and defaults. `llm-bench --cfg job` prints them.
defaults:
  - llm_bench_schema
  - backend: vllm
  - scenario: batch
  - workload: synthetic
  - _self_
