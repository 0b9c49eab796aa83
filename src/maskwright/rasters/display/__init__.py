"""Pixels and classes as people see them: colours, legends and small images."""
