"""The page's charts, as data for Plotly. `parts` has the pieces, and each other module one family of charts."""
