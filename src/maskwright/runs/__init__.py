"""The folders that commands own: a run, with its lock and what its model has seen, and the masks of `predict`."""
