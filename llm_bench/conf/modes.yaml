# Compares all three modes as the quickstart does, with five launches each, and on a GPU at more points.
defaults:
  - default
  - _self_

backend:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  no_weights: true
  engine_args:
    max_model_len: 2048
    kv_cache_memory_bytes: ${cpu_or_gpu:536870912,null} # small, so that the three engines fit in memory together

scenario:
  batch_size: ${cpu_or_gpu:[1,4],[1,8,32]}
  iterations: ${cpu_or_gpu:3,1}
  duration_s: 5
  warmup: 1

workload:
  input_len: ${cpu_or_gpu:64,[128,512]}
  output_len: ${cpu_or_gpu:16,1536} # on a GPU, decoding must last a second to get an energy figure

interleave: ${cpu_or_gpu:true,false}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend.serving_mode: offline,online,server
      repeat: range(5)
