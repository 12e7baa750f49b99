"""Figures and findings, as pure functions of the raw files. Nothing here imports a backend."""
