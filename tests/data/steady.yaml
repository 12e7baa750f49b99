# A backend that needs no engine, with any scenario and workload.
defaults:
  - default
  - override backend: null
  - _self_
backend:
  name: steady
  _target_: steady_backend.SteadyBackend
meters:
  energy: false
