# What runs with no --config-name, and what a config of your own can start from.
# Each group's keys and defaults are those of its dataclass: `llm-bench --cfg job` prints them.
defaults:
  - llm_bench_schema
  - backend: vllm
  - scenario: batch
  - workload: synthetic
  - _self_
