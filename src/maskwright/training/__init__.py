"""One loop for all stages, and the set-up that hands it ready objects."""
