"""`llm-bench tune`: a search for the best settings, and their gain on fresh launches."""
