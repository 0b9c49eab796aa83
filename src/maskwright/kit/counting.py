"""Counting pairs of true and predicted class: by runs on the host, by scattering on a device."""

from typing import Any

import numpy as np
import torch

from maskwright.kit.arguments import described
from maskwright.kit.targets import as_stated, is_among
from maskwright.support.runlength import runs

_CHUNK_BYTES = 1 << 19  # Both chunks and their comparison stay in the processor's cache.
_MOST_RUNS = 1 << 16
_WANTED = "pass integer class ids, such as logits.argmax(1), or logits > 0 for one channel"


def as_labels(values: Any, name: str) -> torch.Tensor | np.ndarray:
    """An integer array on the host, or an integer tensor on an accelerator. Nothing is copied."""
    if isinstance(values, torch.Tensor):
        if not (values.is_floating_point() or values.is_complex()):
            on_host = values.device.type == "cpu" and type(values) is torch.Tensor
            return as_labels(values.numpy(), name) if on_host else values
    else:
        given, values = values, np.asarray(values)
        if values.dtype.kind in "biu":
            return values
        if values.dtype.kind not in "fc":
            raise TypeError(f"{name} is {described(given)}; {_WANTED}")
    raise TypeError(f"{name} has dtype {values.dtype}; {_WANTED}")


def count_on_host(prediction: np.ndarray, target: np.ndarray, classes: int, ignore: tuple[int, ...]) -> np.ndarray:
    """int64 [classes, classes + 1]. The last column counts labelled pixels predicted as an ignored value."""
    prediction, target = prediction.reshape(-1), target.reshape(-1)
    counts = np.zeros((classes, classes + 1), np.int64)
    chunk = _CHUNK_BYTES // max(prediction.itemsize, target.itemsize)
    found: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    held = 0
    for start in range(0, target.size, chunk):
        predicted, true = prediction[start : start + chunk], target[start : start + chunk]
        starts, lengths = runs(predicted, true)
        found.append((predicted[starts], true[starts], lengths))
        held += len(starts)
        if held >= _MOST_RUNS or start + chunk >= target.size:
            predicted, true, lengths = (np.concatenate(parts) for parts in zip(*found, strict=True))
            counts += _count_runs(predicted, true, lengths, classes, ignore)
            found, held = [], 0
    return counts


def _count_runs(
    predicted: np.ndarray, true: np.ndarray, lengths: np.ndarray, classes: int, ignore: tuple[int, ...]
) -> np.ndarray:
    predicted, true = predicted.astype(np.int64), true.astype(np.int64)
    for name, values in (("target", true), ("prediction", predicted)):
        if values.min() < 0 or values.max() >= classes:
            wrong = ((values < 0) | (values >= classes)) & ~is_among(values, ignore)
            if wrong.any():
                raise ValueError(out_of_range(f"{name} holds {values[wrong][0]}", classes, ignore))
    for value in ignore:
        true[true == value] = classes
        if not 0 <= value < classes:
            predicted[predicted == value] = classes
    side = classes + 1
    # The float64 weights are exact: one call sees far fewer than 2**53 pixels.
    return np.bincount(true * side + predicted, lengths, side * side).astype(np.int64).reshape(side, side)[:classes]


def count_on_device(
    prediction: torch.Tensor, target: torch.Tensor, classes: int, ignore: tuple[int, ...]
) -> torch.Tensor:
    """The counts of `count_on_host`, flat, and then the number of values out of range. The host does not wait."""
    predicted, true = prediction.reshape(-1).long(), target.reshape(-1).long()
    side = classes + 1
    predicted_outside = (predicted < 0) | (predicted >= classes)
    is_ignored = is_among(true, ignore)
    wrong = (((true < 0) | (true >= classes)) & ~is_ignored) | (predicted_outside & ~is_among(predicted, ignore))
    weight = (~is_ignored | wrong).long()
    cell = true.clamp(0, classes - 1) * side + predicted.masked_fill(predicted_outside, classes)
    cell = cell.masked_fill(wrong, classes * side)
    return torch.zeros(classes * side + 1, dtype=torch.int64, device=true.device).scatter_add_(0, cell, weight)


def out_of_range(found: str, classes: int, ignore: tuple[int, ...]) -> str:
    hint = "; an object and its background are num_classes=2" if classes == 1 else ""
    return f"{found}, but the classes are 0 to {classes - 1} and ignore_index is {as_stated(ignore)}{hint}"
