"""Moving, grouping and taking apart batches."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Unpack = Callable[[Any], tuple[Any, Any, Any]]

_NAMES = (
    ("image", "images", "input", "inputs", "pixel_values", "x"),
    ("mask", "masks", "target", "targets", "label", "labels", "y"),
    ("id", "ids", "image_id", "image_ids", "name", "names"),
)


def map_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        items = {key: map_tensors(value, change) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return items
        changed = copy.copy(batch)
        for key, value in items.items():
            changed[key] = value
        return changed
    if isinstance(batch, list | tuple):
        values = [map_tensors(value, change) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_tensors(getattr(batch, field.name), change))
        return record
    return batch


def to_device(batch: T, device: str | torch.device) -> T:
    """A copy of nested dicts, lists, tuples and dataclasses with every tensor on `device`. The rest is kept.

    Copies to CUDA do not block. Other copies do, because their result could be read before it has arrived.
    """
    target = torch.device(device)
    return map_tensors(batch, lambda tensor: tensor.to(target, non_blocking=target.type == "cuda"))


def groups(batches: Iterable[T], size: int) -> Iterator[tuple[T, ...]]:
    """Consecutive batches, `size` at a time, for gradient accumulation. The last group may be shorter."""
    if size < 1:
        raise ValueError(f"size is {size}; it must be at least 1")
    remaining = iter(batches)
    while group := tuple(islice(remaining, size)):
        yield group


def unpack_batch(batch: Any) -> tuple[Any, Any, Any]:
    """Inputs, target and ids, from a tensor, a tuple in that order, or a dict or dataclass with the usual names."""
    if isinstance(batch, torch.Tensor):
        return batch, None, None
    if isinstance(batch, list | tuple) and 1 <= len(batch) <= 3:
        inputs, target, ids = (*batch, None, None)[:3]
        if len(batch) == 2 and isinstance(target, list | tuple) and target and isinstance(target[0], str):
            return inputs, None, target
        return inputs, target, ids
    fields = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})
    if dataclasses.is_dataclass(batch):
        fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    found = [[name for name in names if name in fields] for names in _NAMES]
    if len(found[0]) != 1 or len(found[1]) > 1:
        raise ValueError(
            f"cannot tell inputs from target in a {type(batch).__name__} with the fields {list(fields)}; "
            "pass unpack=lambda batch: (inputs, target, ids)"
        )
    inputs, target, ids = (fields[names[0]] if names else None for names in found)
    return inputs, target, ids
