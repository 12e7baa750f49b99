# Measures n-gram speculative decoding on texts that the model mostly copies, which is where it pays.
defaults:
  - default
  - override workload: file
  - _self_

backend:
  engine_args:
    dtype: ${cpu_or_gpu:float32,auto}
    enforce_eager: ${cpu_or_gpu:true,false}
    max_model_len: 1024
    speculative_config: {method: ngram, num_speculative_tokens: 3, prompt_lookup_min: 2, prompt_lookup_max: 4}

scenario:
  batch_size: 2
  iterations: 4

workload:
  path: examples/tickets.jsonl
