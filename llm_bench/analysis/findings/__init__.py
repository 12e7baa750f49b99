"""The checks of a launch's raw files, and of an experiment's launches together. docs/metrics.md lists them."""
