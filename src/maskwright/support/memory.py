"""Recognising that memory has run out."""

import re

import torch


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)
