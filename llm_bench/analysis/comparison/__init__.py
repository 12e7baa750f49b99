"""Two figures are compared in `difference`. `rules` says when that is refused, and `ratio` does the arithmetic."""
