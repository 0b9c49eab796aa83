"""A classifier that learns from a few strokes in a fraction of a second."""
