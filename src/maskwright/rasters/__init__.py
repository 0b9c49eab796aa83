"""Pixels in and out, by window."""
