# Asks for JSON that meets a schema, and reports the share of outputs that do.
defaults:
  - default
  - override scenario: serve
  - override workload: file
  - _self_

backend:
  engine_args:
    dtype: ${cpu_or_gpu:float32,auto}
    enforce_eager: ${cpu_or_gpu:true,false}
    max_model_len: 1024

scenario:
  concurrency: 4

workload:
  path: examples/tickets.jsonl
  save_outputs: true
  params:
    structured_outputs:
      json:
        type: object
        properties:
          topic: {enum: [delivery, billing, software, other]}
          urgent: {type: boolean}
        required: [topic, urgent]
        additionalProperties: false
