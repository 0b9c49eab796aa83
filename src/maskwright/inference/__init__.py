"""Tiled prediction, and scores from it."""
