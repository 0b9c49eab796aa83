"""The YAML file of a dataset spec: reading it, and writing it."""
