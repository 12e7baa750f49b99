# Compares vLLM's three modes with random weights. The steps show each mode's own cost, so three launches are enough.
# On a CPU it is small enough for a laptop. On a GPU it has vLLM's defaults, and passes long enough to measure energy.
defaults:
  - default
  - _self_

backend:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  no_weights: true
  engine_args:
    dtype: ${cpu_or_gpu:float32,auto} # most CPUs emulate the 16-bit types, slowly
    enforce_eager: ${cpu_or_gpu:true,false} # compiling takes minutes on a CPU
    max_model_len: ${cpu_or_gpu:1024,null}
    kv_cache_memory_bytes: ${cpu_or_gpu:134217728,null} # small, so that the three engines fit in memory together

scenario:
  batch_size: ${cpu_or_gpu:[1,4],[1,4,32]}
  iterations: ${cpu_or_gpu:3,1}
  duration_s: 5
  warmup: 1

workload:
  input_len: ${cpu_or_gpu:64,512}
  output_len: ${cpu_or_gpu:16,2048}

# By default vLLM takes a whole GPU, and an idle neighbour would be in the energy figures.
interleave: ${cpu_or_gpu:true,false}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend.serving_mode: offline,online,server
      repeat: range(3)
