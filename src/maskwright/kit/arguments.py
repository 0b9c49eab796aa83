"""Telling a caller which argument is wrong, and what to pass in its place."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_SHOWN_CHARACTERS = 40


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
