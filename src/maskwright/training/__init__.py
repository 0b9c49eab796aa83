"""One loop for all stages, what feeds it, and the probes that time it."""
