"""Checking a caller's arguments, and what losses, steps and metrics agree on: ignored values and forms of targets."""

import operator
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SHOWN_CHARACTERS = 40
Ignore = int | Iterable[int] | None
"""An `ignore_index`: the value that means "no label", several such values, or none."""


def described(value: object) -> str:
    """`the class Linear`, `'dice'` or `a list`."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if value is None or isinstance(value, str | int | float):
        return repr(value)[:_SHOWN_CHARACTERS]
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def wrong(name: str, value: object, wanted: str) -> TypeError:
    return TypeError(f"{name} is {described(value)}; pass {wanted}")


def require(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise wrong(name, value, wanted)


def require_members(name: str, value: object, members: Iterable[str], wanted: str) -> None:
    """For what is taken by its members, so that any look-alike will do."""
    if isinstance(value, type) or not all(hasattr(value, member) for member in members):
        raise wrong(name, value, wanted)


def require_function(name: str, value: object, wanted: str) -> None:
    """None passes."""
    if value is not None and not callable(value):
        raise wrong(name, value, wanted)


def require_module(name: str, value: object) -> None:
    require(name, value, nn.Module, "an instance of torch.nn.Module")


def require_optimizer(value: object) -> None:
    require_members("optimizer", value, ["param_groups"], "a torch optimizer, such as AdamW(model.parameters())")


def require_path(name: str, value: object) -> None:
    require(name, value, str | os.PathLike, "a path")


def device_of(model: nn.Module, device: str | torch.device | None) -> torch.device:
    """`device`, or else where the model's weights are."""
    return torch.device(device or next((weight.device for weight in model.parameters()), "cpu"))


def ignored_values(ignore_index: Ignore) -> tuple[int, ...]:
    if ignore_index is None:
        return ()
    stated: Any = ignore_index.tolist() if isinstance(ignore_index, Tensor | np.ndarray) else ignore_index
    try:
        return tuple(dict.fromkeys(map(operator.index, stated if isinstance(stated, Iterable) else [stated])))
    except TypeError:
        raise wrong("ignore_index", ignore_index, "a whole number or several, such as (255, -100)") from None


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


def has_class_axis(target: Any, logits: Any) -> bool:
    """Whether the target has a mask for each of several logits, as a multi-label one does."""
    is_batch = isinstance(logits, Tensor) and logits.ndim > 1 and logits.shape[1] > 1
    return is_batch and getattr(target, "shape", None) == logits.shape


def whole_numbers(mask: Tensor, fault: str = "target holds fractions; pass class ids, such as (mask > 0.5)") -> Tensor:
    """int64 of a float mask. A fraction is refused."""
    whole = mask.long()
    insist(whole == mask, fault)
    return whole


def insist(condition: Tensor, fault: str) -> None:
    """Raise unless all of it holds: at once on the CPU, and elsewhere without making the host wait."""
    if not is_on_host(condition):
        torch._assert_async(condition.all(), fault)
    elif not condition.all():
        raise ValueError(fault)


def is_on_host(tensor: Tensor) -> bool:
    """Whether reading its values costs no wait, and breaks no compiled graph."""
    return tensor.device.type == "cpu" and type(tensor) is Tensor and not torch.compiler.is_compiling()
