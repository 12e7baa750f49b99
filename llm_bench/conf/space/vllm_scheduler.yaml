# @package _global_
# The keys of vLLM's scheduler, for: llm-bench tune space=vllm_scheduler --maximize output_throughput --launches 30
# On the command line, one value fixes a key, and several replace its values here.
hydra:
  sweeper:
    params:
      backend.engine_args.max_num_seqs: tag(log, range(8, 1025))
      backend.engine_args.max_num_batched_tokens: 1024,2048,4096,8192,16384
      backend.engine_args.long_prefill_token_threshold: 0,256,1024 # 0 lets one prompt take a whole step
      backend.engine_args.async_scheduling: true,false
