"""A launch's raw files: their layout, the typed record in run.json, and how they are written and read."""
