"""One file for each command, which checks the call and starts a workflow.

A workflow that needs torch is imported inside the function: `--help` and `check` need no torch, and a time budget must count its import.
"""
