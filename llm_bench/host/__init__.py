"""This machine: its hardware and packages, a model's files, and extra processes."""
