"""`llm-bench history`: each gated figure over many experiments, and the changes in it."""
