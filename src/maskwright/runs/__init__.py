"""The run folder, its lock, and what its model has seen."""
