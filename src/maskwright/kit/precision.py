"""The arithmetic that a model runs in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch

Precision = Literal["fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def check_precision(precision: Precision) -> None:
    if precision not in list(_DTYPES):
        raise ValueError(f"precision is {precision!r}; choose from {', '.join(_DTYPES)}")


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, _DTYPES[precision])
