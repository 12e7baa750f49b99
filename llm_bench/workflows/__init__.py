"""The commands that are built on experiments. None imports another."""
