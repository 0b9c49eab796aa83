"""What the values in masks and the names of shapes mean."""
