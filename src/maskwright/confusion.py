"""Exact int64 confusion counts, and the metrics from them. The kit adds tensors and devices. No torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskwright.support.arrays import Array, copied, on_host
from maskwright.support.codecs import runs
from maskwright.support.processes import gather

_CHUNK_BYTES = 1 << 19  # Both chunks and their comparison stay in the processor's cache.
_MAX_RUNS = 1 << 16
Stated = int | tuple[int, ...] | None
"""An `ignore_index`."""


def as_stated(ignored: tuple[int, ...]) -> Stated:
    """The plainest `ignore_index` for these values."""
    return ignored if len(ignored) > 1 else next(iter(ignored), None)


def _as_values(ignore_index: Stated) -> tuple[int, ...]:
    return () if ignore_index is None else tuple(np.ravel(ignore_index).tolist())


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
        if held >= _MAX_RUNS or start + chunk >= target.size:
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
            wrong = ((values < 0) | (values >= classes)) & ~np.isin(values, ignore)
            if wrong.any():
                raise ValueError(out_of_range(f"{name} holds {values[wrong][0]}", classes, ignore))
    for value in ignore:
        true[true == value] = classes
        if not 0 <= value < classes:
            predicted[predicted == value] = classes
    side = classes + 1
    # The float64 weights are exact: one call sees far fewer than 2**53 pixels.
    return np.bincount(true * side + predicted, lengths, side * side).astype(np.int64).reshape(side, side)[:classes]


def out_of_range(found: str, classes: int, ignore: tuple[int, ...]) -> str:
    hint = "; an object and its background are num_classes=2" if classes == 1 else ""
    return f"{found}, but the classes are 0 to {classes - 1} and ignore_index is {as_stated(ignore)}{hint}"


def _ratios(above: Array, below: Array) -> tuple[float | None, ...]:
    return tuple(a / b if b else None for a, b in zip(above.tolist(), below.tolist(), strict=True))


def classes_among(values: tuple[int, ...], classes: int) -> list[int]:
    return [value for value in values if 0 <= value < classes]


@dataclass(frozen=True, eq=False)
class Metrics:
    """Scores of one confusion matrix. A score whose denominator is 0 is None, and enters no mean.

    `counts` is int64 [classes, classes] with rows as truth. `unpredicted` is int64 [classes]: labelled pixels
    that were predicted as an ignore value outside the classes. `background`, if set, is left out of the means.
    """

    counts: Array
    unpredicted: Array
    ignore_index: int | tuple[int, ...] | None = None
    background: int | None = None

    @property
    def intersection(self) -> Array:
        return copied(self.counts.diagonal())

    @property
    def target_area(self) -> Array:
        return self.counts.sum(1) + self.unpredicted

    @property
    def predicted_area(self) -> Array:
        area = self.counts.sum(0)
        area[classes_among(_as_values(self.ignore_index), len(area))] = 0
        return area

    @property
    def union(self) -> Array:
        return self.target_area + self.predicted_area - self.intersection

    @property
    def iou(self) -> tuple[float | None, ...]:
        return _ratios(self.intersection, self.union)

    @property
    def dice(self) -> tuple[float | None, ...]:
        return _ratios(2 * self.intersection, self.target_area + self.predicted_area)

    @property
    def precision(self) -> tuple[float | None, ...]:
        return _ratios(self.intersection, self.predicted_area)

    @property
    def recall(self) -> tuple[float | None, ...]:
        return _ratios(self.intersection, self.target_area)

    def _mean(self, values: tuple[float | None, ...], weights: Array = None) -> float | None:
        factors = [1] * len(values) if weights is None else weights.tolist()
        pairs = [
            (value, factor)
            for index, (value, factor) in enumerate(zip(values, factors, strict=True))
            if value is not None and index != self.background
        ]
        total = sum(factor for _, factor in pairs)
        return sum(value * factor for value, factor in pairs) / total if total else None

    @property
    def miou(self) -> float | None:
        """The mean over classes of IoU."""
        return self._mean(self.iou)

    @property
    def mean_dice(self) -> float | None:
        return self._mean(self.dice)

    @property
    def mean_precision(self) -> float | None:
        return self._mean(self.precision)

    @property
    def mean_recall(self) -> float | None:
        return self._mean(self.recall)

    @property
    def accuracy(self) -> float | None:
        """The fraction of labelled pixels that are right."""
        return self._mean(self.recall, self.target_area)

    @property
    def frequency_weighted_iou(self) -> float | None:
        return self._mean(self.iou, self.target_area)

    @property
    def ciou(self) -> float | None:
        """Cumulative IoU: all intersections over all unions. With two classes and `background=0`, the object's IoU."""
        return self._mean(self.iou, self.union)


class MultiLabelMetrics(Metrics):
    """Scores of classes that may overlap. `counts` is [classes, 2, 2]: each class's own matrix, with rows as truth.

    `unpredicted` are those of a class's misses that were predicted as an ignore value.
    """

    @property
    def intersection(self) -> Array:
        return copied(self.counts[:, 1, 1])

    @property
    def target_area(self) -> Array:
        return self.counts[:, 1].sum(1)

    @property
    def predicted_area(self) -> Array:
        return self.counts[:, :, 1].sum(1)

    @property
    def accuracy(self) -> float | None:
        """The fraction of the answers, yes or no for each class at each labelled pixel, that are right."""
        answers = self.counts.sum((1, 2))
        return self._mean(_ratios(self.counts[:, 0, 0] + self.counts[:, 1, 1], answers), answers)


def refuse_strays(strays: int, classes: int, ignore: tuple[int, ...]) -> None:
    if strays:
        raise ValueError(out_of_range(f"{strays} pixels held other values", classes, ignore))


def check_background(background: int | None, classes: int) -> None:
    if background is not None and not 0 <= background < classes:
        raise ValueError(f"background is {background}, but the classes are 0 to {classes - 1}")


def check_shapes(prediction: Array, target: Array) -> None:
    if tuple(prediction.shape) != tuple(target.shape):
        raise ValueError(f"prediction has shape {tuple(prediction.shape)} and target {tuple(target.shape)}")


class ConfusionCounts:
    """Pixels by true and predicted class. Its results are NumPy arrays."""

    per_process = True
    multi_label: bool | None = False

    def __init__(self, num_classes: int, ignore_index: Stated = None) -> None:
        self.num_classes, self.ignore_index = num_classes, ignore_index
        self.reset()

    def reset(self) -> None:
        self._by_device: dict[str, Array] = {}
        """Flat: the table of `count_on_host`, or a binary one for each class if `multi_label`, and then the number of values out of range."""

    def update(self, prediction: Array, target: Array) -> None:
        """Add integer class ids of one shape."""
        check_shapes(prediction, target)
        table = count_on_host(on_host(prediction), on_host(target), self.num_classes, _as_values(self.ignore_index))
        self._add(np.append(table, 0))

    def _add(self, flat: Array) -> None:
        device = str(flat.device)
        if device == "cpu":
            flat = on_host(flat)
        self._by_device[device] = self._by_device.get(device, 0) + flat

    def _flat(self) -> np.ndarray:
        cells = self.num_classes * (2 * 3 if self.multi_label else self.num_classes + 1)
        return sum(map(on_host, self._by_device.values()), np.zeros(cells + 1, np.int64))

    def _as_result(self, counts: np.ndarray) -> Array:
        return counts.copy()

    def _metrics(self, flat: np.ndarray, background: int | None = None) -> Metrics:
        refuse_strays(int(flat[-1]), 2 if self.multi_label else self.num_classes, _as_values(self.ignore_index))
        if self.multi_label:
            no, yes, ignored = np.moveaxis(flat[:-1].reshape(-1, 2, 3), -1, 0)
            counts, unpredicted = map(self._as_result, (np.stack([no + ignored, yes], -1), ignored[:, 1]))
            return MultiLabelMetrics(counts, unpredicted, self.ignore_index, background)
        table = flat[:-1].reshape(self.num_classes, -1)
        return Metrics(self._as_result(table[:, :-1]), self._as_result(table[:, -1]), self.ignore_index, background)

    @property
    def counts(self) -> Array:
        """This process's int64 [classes, classes] counts, or [classes, 2, 2] if multi-label, on the CPU. Rows are truth."""
        return self._metrics(self._flat()).counts

    def compute(self, *, background: int | None = None, all_processes: bool = True) -> Metrics:
        """The scores so far. Every process must call, unless `all_processes` is False.

        `background` names a class to leave out of the means. Its confusions still count against the others.
        """
        check_background(background, self.num_classes)
        parts = gather(self._flat()) if all_processes else [self._flat()]
        return self._metrics(np.sum(parts, 0), background)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._as_result(self._flat())} | ({"multi_label": True} if self.multi_label else {})

    def add_state(self, state: Mapping[str, Any]) -> None:
        """Add another matrix's `state_dict` to this one."""
        if state["counts"].shape != self._flat().shape or ("multi_label" in state) != bool(self.multi_label):
            overlap = " that overlap" if self.multi_label else ""
            raise ValueError(f"the stored counts are not for {self.num_classes} classes{overlap}")
        self._add(state["counts"])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self.add_state(state)


class MultiLabelCounts(ConfusionCounts):
    """A binary confusion matrix for each class. `as_masks` makes the masks [classes, ...] of a target without that axis."""

    multi_label = True

    def __init__(self, num_classes: int, ignore_index: Stated, as_masks: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(num_classes, ignore_index)
        self._as_masks = as_masks

    def update(self, prediction: Array, target: Array) -> None:
        """Add masks [classes, ...] of 0 and 1. To predict an ignored value is to say no."""
        prediction, target = on_host(prediction), on_host(target)
        target = target if target.ndim == prediction.ndim else self._as_masks(target)
        check_shapes(prediction, target)
        ignored = _as_values(self.ignore_index)
        self._add(np.append([count_on_host(*pair, 2, ignored) for pair in zip(prediction, target, strict=True)], 0))
