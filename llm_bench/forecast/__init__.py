"""What a forecast rests on: the times of an engine's steps, as fitted to those that it has recorded."""
