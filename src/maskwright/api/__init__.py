"""The commands as functions. Only these know the order of the stages.

Each imports torch inside its function: `check` needs none, and a time budget must count the import.
"""
