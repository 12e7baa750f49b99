"""Engines behind one interface. Nothing here imports torch or vLLM before `Backend.start`."""
