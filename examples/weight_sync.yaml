# Times loading new weights into a running engine, from a checkpoint and by broadcast.
defaults:
  - default
  - override scenario: weight_sync
  - _self_

backend:
  no_weights: true
  serving_mode: online
  engine_args:
    dtype: float32
    enforce_eager: true
    max_model_len: 512

workload:
  input_len: 32
  output_len: 24
