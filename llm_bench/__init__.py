"""Compare vLLM engine modes."""
