"""Predictions counted against labels."""
