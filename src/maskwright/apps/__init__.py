"""`paint` and `serve`: the two HTTP servers."""
