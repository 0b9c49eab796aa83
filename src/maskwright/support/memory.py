"""Recognising that memory has run out."""

import re

import torch

_MESSAGE = re.compile("out of memory|can't allocate memory")
"""The allocators of the CPU and of Apple's GPUs raise a plain RuntimeError."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_MESSAGE.search(str(error)))
