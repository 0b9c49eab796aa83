"""Offline pages. They run no model."""
