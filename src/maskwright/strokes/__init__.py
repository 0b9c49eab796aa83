"""Learning from few labels: a classifier that takes a fraction of a second, and what to label next."""
