"""Scores as offline pages. They run no model."""
