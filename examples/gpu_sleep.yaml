# Needs a GPU. Sleep and wake at both levels, and the whole RL cycle.
defaults:
  - default
  - override scenario: sleep
  - _self_

backend:
  model: Qwen/Qwen3-1.7B
  no_weights: true
  engine_args:
    max_model_len: 2048
