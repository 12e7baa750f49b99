# Sends a new made-up image with each prompt.
defaults:
  - default
  - _self_

backend:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  no_weights: true
  engine_args:
    dtype: ${cpu_or_gpu:float32,auto}
    enforce_eager: ${cpu_or_gpu:true,false}
    max_model_len: 4096
    limit_mm_per_prompt: {image: 1}
    mm_processor_kwargs:
      do_image_splitting: ${cpu_or_gpu:false,true} # its 13 tiles would take a CPU a minute

scenario:
  batch_size: ${cpu_or_gpu:1,8}
  iterations: ${cpu_or_gpu:2,10}
  warmup: 1

workload:
  images: 1
  image_size: 640x480
  input_len: 32
  output_len: 16
