# Measures a server that is already running, with Poisson arrivals at two rates. Set backend.base_url to its address.
defaults:
  - default
  - override backend: openai
  - override scenario: serve
  - _self_

backend:
  base_url: http://127.0.0.1:8000
  endpoint: chat

scenario:
  rate: [10, 40]
  num_requests: 100
  slo: {ttft: 0.5, tpot: 0.03}

workload:
  input_spread: 0.5
  prefix_hit_rate: 0.5
