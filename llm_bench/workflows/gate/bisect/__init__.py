"""`llm-bench bisect`: the first bad one of an ordered list of values, from a loop over the gate."""
