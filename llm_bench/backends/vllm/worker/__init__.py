"""Code that runs inside vLLM's own processes. Each module here imports vLLM or torch."""
