"""A file for each command, which reads from top to bottom.

`train`, `resume` and `distill` import torch inside their functions, because a time budget must count that.
"""
