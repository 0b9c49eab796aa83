"""Moving, grouping and taking apart batches, and finding the logits in what a model returns."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.kit.arguments import described

T = TypeVar("T")
Unpack = Callable[[Any], tuple[Any, Any, Any]]
_NAMES = (
    ("image", "images", "input", "inputs", "pixel_values", "x"),
    ("mask", "masks", "target", "targets", "label", "labels", "y"),
    ("id", "ids", "image_id", "image_ids", "name", "names"),
)
_INTERPOLATIONS = {2: "bilinear", 3: "trilinear"}
"""By the number of a map's sides."""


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


def has_named_logits(output: Any) -> bool:
    """As Hugging Face's models return them, often at a quarter of the input's size."""
    if isinstance(output, Mapping):
        return "logits" in output and "out" not in output
    return hasattr(output, "logits")


def main_output(output: Any) -> Any:
    """The model's output, or its `out` or its `logits`."""
    if has_named_logits(output):
        return output["logits"] if isinstance(output, Mapping) else output.logits
    if not isinstance(output, Mapping):
        return output
    if "out" not in output:
        raise ValueError(f"the model returned a dict with the keys {list(output)}; it needs the key 'out' or 'logits'")
    return output["out"]


def main_tensor(output: Any) -> Tensor:
    found = main_output(output)
    if not isinstance(found, Tensor):
        raise TypeError(
            f"the model returned {described(found)}; "
            "wrap it in a module that returns a tensor, or a dict with one under 'out' or 'logits'"
        )
    return found


def resized(logits: Tensor, size: Sequence[int]) -> Tensor:
    if logits.shape[2:] == tuple(size):
        return logits
    return F.interpolate(logits, tuple(size), mode=_INTERPOLATIONS[len(size)])


def at_size_of(logits: Tensor, *others: Any) -> Tensor:
    """Resized to the first of `others` that is a batch of masks or of images. A classifier's logits stay as they are."""
    sides = logits.ndim - 2
    if sides in _INTERPOLATIONS:
        for other in others:
            if isinstance(other, Tensor) and other.ndim > sides:
                return resized(logits, other.shape[-sides:])
    return logits


def with_background(logits: Tensor) -> Tensor:
    """One channel as two, whose softmax is its sigmoid."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits
