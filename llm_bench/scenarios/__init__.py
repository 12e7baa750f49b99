"""What to measure. A scenario is a dataclass of its config keys, with a `measure` method."""
