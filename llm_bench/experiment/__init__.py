"""The command's own process: it expands a sweep into launches, and runs them into one folder."""
