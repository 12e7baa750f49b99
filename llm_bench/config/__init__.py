"""A config: its keys, how Hydra composes it, its validation, its identity and its secrets."""
