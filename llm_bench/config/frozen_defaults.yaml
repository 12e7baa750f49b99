# The default of each key when it was first released. An id leaves out a key that has this value.
#
# Never change a line here. If a default changes in the code, runs that use the new default then get new ids.
# Add a line for a new key, unless its default is null, so that existing ids stay as they are.
# A null is no part of an id, so a default that becomes null keeps its ids.
# A new backend, scenario or workload needs no entry: all of its keys are then part of its ids.
backend:
  vllm:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    no_weights: false
    serving_mode: offline
    device: auto
    core: process
    replicas: 1
    routing: round_robin
    endpoint: completions
    step_ms: 0.0
    prefill_token_ms: 0.0
    sequence_ms: 0.0
    clock: real
  transformers:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    no_weights: false
    device: auto
    dtype: auto
    max_batch_size: 256
    trust_remote_code: false
  openai:
    base_url: http://127.0.0.1:8000
    endpoint: completions
    prompt_form: ids
    routing: round_robin
    api_key_env: OPENAI_API_KEY
    vllm_fields: true
    dialect: auto
    verify_tls: true
  command:
    endpoint: completions
    prompt_form: ids
    api_key_env: OPENAI_API_KEY
    vllm_fields: true
    dialect: auto
scenario:
  batch:
    timeout_s: 300.0
    max_failure_rate: 0.0
    profile: false
    batch_size: 1
    iterations: 5
    duration_s: 0.0
    warmup: 2
  serve:
    timeout_s: 300.0
    max_failure_rate: 0.0
    profile: false
    arrival: poisson
    burstiness: 1.0
    warmup: 4
    clients: 1
    prebuild: false
  capacity:
    timeout_s: 300.0
    max_failure_rate: 0.0
    profile: false
    attainment: 0.99
    arrival: constant
    burstiness: 1.0
    duration_s: 10.0
    num_requests: 100
    precision: 0.05
    max_probes: 12
    warmup: 4
    clients: 1
  lora:
    timeout_s: 300.0
    max_failure_rate: 0.0
    profile: false
    adapters: []
    num_adapters: 2
    rank: 8
    weights: []
    num_requests: 16
    concurrency: 4
    swaps: 5
    trainer: false
    train_steps: 3
    train_batch_size: 2
  weight_sync:
    timeout_s: 300.0
    max_failure_rate: 0.0
    profile: false
    transport: [checkpoint, broadcast]
    iterations: 3
    concurrency: 4
  sleep:
    timeout_s: 300.0
    max_failure_rate: 0.0
    profile: false
    level: [1, 2]
    iterations: 3
  startup:
    timeout_s: 300.0
    max_failure_rate: 0.0
    profile: false
  job:
    timeout_s: 3600.0
    max_failure_rate: 0.0
    profile: false
    cold_caches: true
    clients: 1
workload:
  synthetic:
    temperature: 0.0
    top_p: 1.0
    n: 1
    ignore_eos: true
    think_s: 0.0
    task: generate
    images: 0
    image_size: 512
    save_outputs: false
    input_len: 128
    output_len: 32
    distribution: lognormal
    input_spread: 0.0
    output_spread: 0.0
    prefix_hit_rate: 0.0
    num_prefixes: 1
    turns: 1
  file:
    temperature: 0.0
    top_p: 1.0
    n: 1
    ignore_eos: true
    think_s: 0.0
    task: generate
    images: 0
    image_size: 512
    save_outputs: false
    output_len: 128
    speed: 1.0
    start_s: 0.0
    block_size: 512
meters:
  energy: true
  memory: true
  interval_s: 0.1
  min_window_s: 1.0
  idle_s: 1.1
  rapl_dir: /sys/class/powercap/intel-rapl/subsystem
