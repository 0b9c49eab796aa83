"""Which files are images, which are labels, and which belong together."""
