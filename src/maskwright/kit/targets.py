"""What losses, steps and metrics agree on: which values are ignored, and the masks of a one-channel model."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.kit.arguments import wrong

Ignore = int | Iterable[int] | None
"""An `ignore_index`: the value that means "no label", several such values, or none."""
_FRACTIONS = "target holds fractions; pass class ids, such as (mask > 0.5)"


def ignored_values(ignore_index: Ignore) -> tuple[int, ...]:
    if ignore_index is None:
        return ()
    given: Any = ignore_index.tolist() if isinstance(ignore_index, Tensor | np.ndarray) else ignore_index
    try:
        return tuple(dict.fromkeys(map(operator.index, given if isinstance(given, Iterable) else [given])))
    except TypeError:
        raise wrong("ignore_index", ignore_index, "a whole number or several, such as (255, -100)") from None


def as_stated(ignored: tuple[int, ...]) -> int | tuple[int, ...] | None:
    """The plainest `ignore_index` for these values."""
    return ignored if len(ignored) > 1 else next(iter(ignored), None)


def is_among(values: Any, ignored: tuple[int, ...]) -> Any:
    """A boolean tensor or array. `values` must be of a type that can hold each ignored value, such as int64."""
    found = values != values
    for value in ignored:
        found = found | (values == value)
    return found


def without_channel(mask: Any, dimensions: int) -> Any:
    """[batch, 1, ...] as [batch, ...], if that has so many dimensions. Masks for a one-channel model often have one."""
    has_channel = mask.ndim == dimensions + 1 > 1 and mask.shape[1] == 1
    return mask[:, 0] if has_channel else mask


def whole_numbers(target: Tensor) -> Tensor:
    """int64 of a float mask. A fraction is refused: at once on the CPU, and elsewhere without making the host wait."""
    whole = target.long()
    is_whole = (whole == target).all()
    if not is_on_host(target):
        torch._assert_async(is_whole, _FRACTIONS)
    elif not is_whole:
        raise ValueError(_FRACTIONS)
    return whole


def is_on_host(tensor: Tensor) -> bool:
    """Whether reading its values costs no wait, and breaks no compiled graph."""
    return tensor.device.type == "cpu" and type(tensor) is Tensor and not torch.compiler.is_compiling()
