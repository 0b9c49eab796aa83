"""A model on any image or volume, and the files that are written."""
