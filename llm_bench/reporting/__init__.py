"""Results as people read them. A command builds a `document`, and `text`, `html` or `markdown` renders it."""
