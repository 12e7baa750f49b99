"""`llm-bench gate` and `llm-bench compare`: whether a candidate is slower than a base."""
