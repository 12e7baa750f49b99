"""What an experiment shows, in plain sentences."""
