"""Tiled prediction, and the files that it writes."""
