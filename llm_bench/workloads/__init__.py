"""What to send: made-up prompts, or the rows of a dataset or trace."""
