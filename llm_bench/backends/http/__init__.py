"""A streaming HTTP client that stamps bytes on receipt."""
