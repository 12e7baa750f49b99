# Times a cold and a warm start of the engine, and splits each into phases.
defaults:
  - default
  - override scenario: startup
  - _self_

backend:
  no_weights: true
  serving_mode: online
  engine_args:
    dtype: float32
    enforce_eager: true
    max_model_len: 512
