"""Segmentation metrics from exact int64 confusion counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

from maskwright.kit.arguments import (
    Ignore,
    as_stated,
    described,
    ignored_values,
    is_among,
    require,
    whole_numbers,
    without_channel,
)
from maskwright.kit.batches import to_device
from maskwright.kit.meters import Meter
from maskwright.kit.processes import gather
from maskwright.support.codecs import runs

_CHUNK_BYTES = 1 << 19  # Both chunks and their comparison stay in the processor's cache.
_MAX_RUNS = 1 << 16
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


def _ratios(above: torch.Tensor, below: torch.Tensor) -> tuple[float | None, ...]:
    return tuple(a / b if b else None for a, b in zip(above.tolist(), below.tolist(), strict=True))


def _classes_among(values: tuple[int, ...], classes: int) -> list[int]:
    return [value for value in values if 0 <= value < classes]


@dataclass(frozen=True, eq=False)
class Metrics:
    """Scores of one confusion matrix. A score whose denominator is 0 is None, and enters no mean.

    `counts` is int64 [classes, classes] with rows as truth. `unpredicted` is int64 [classes]: labelled pixels
    that were predicted as an ignore value outside the classes. `background`, if set, is left out of the means.
    """

    counts: torch.Tensor
    unpredicted: torch.Tensor
    ignore_index: int | tuple[int, ...] | None = None
    background: int | None = None

    @property
    def intersection(self) -> torch.Tensor:
        return self.counts.diagonal().clone()

    @property
    def target_area(self) -> torch.Tensor:
        return self.counts.sum(1) + self.unpredicted

    @property
    def predicted_area(self) -> torch.Tensor:
        area = self.counts.sum(0)
        area[_classes_among(ignored_values(self.ignore_index), len(area))] = 0
        return area

    @property
    def union(self) -> torch.Tensor:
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

    def _mean(self, values: tuple[float | None, ...], weights: torch.Tensor | None = None) -> float | None:
        shares = [1] * len(values) if weights is None else weights.tolist()
        pairs = [
            (value, share)
            for index, (value, share) in enumerate(zip(values, shares, strict=True))
            if value is not None and index != self.background
        ]
        total = sum(share for _, share in pairs)
        return sum(value * share for value, share in pairs) / total if total else None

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
        """The share of labelled pixels that are right."""
        return self._mean(self.recall, self.target_area)

    @property
    def frequency_weighted_iou(self) -> float | None:
        return self._mean(self.iou, self.target_area)

    @property
    def ciou(self) -> float | None:
        """Cumulative IoU: all intersections over all unions. With two classes and `background=0`, the object's IoU."""
        return self._mean(self.iou, self.union)


def _checked(prediction: Any, target: Any, classes: int) -> tuple[Any, Any]:
    if classes == 2 and isinstance(target, torch.Tensor) and target.is_floating_point():
        target = whole_numbers(target)  # As a one-channel model's own loss wants it.
    prediction, target = as_labels(prediction, "prediction"), as_labels(target, "target")
    prediction, target = without_channel(prediction, target.ndim), without_channel(target, prediction.ndim)
    if tuple(prediction.shape) != tuple(target.shape):
        raise ValueError(f"prediction has shape {tuple(prediction.shape)} and target {tuple(target.shape)}")
    return prediction, target


def _count(prediction: Any, target: Any, classes: int, ignore: tuple[int, ...]) -> torch.Tensor:
    """Flat counts as `count_on_device` gives them, on the inputs' device."""
    if isinstance(prediction, np.ndarray) and isinstance(target, np.ndarray):
        return torch.from_numpy(np.append(count_on_host(prediction, target, classes, ignore), 0))
    device = (prediction if isinstance(prediction, torch.Tensor) else target).device
    prediction, target = to_device((torch.as_tensor(prediction), torch.as_tensor(target)), device)
    return count_on_device(prediction, target, classes, ignore)


def _refuse_strays(strays: int, classes: int, ignore: tuple[int, ...]) -> None:
    if strays:
        raise ValueError(out_of_range(f"{strays} pixels held other values", classes, ignore))


def _check_background(background: int | None, classes: int) -> None:
    if background is not None and not 0 <= background < classes:
        raise ValueError(f"background is {background}, but the classes are 0 to {classes - 1}")


class _PixelMetric:
    def __init__(self, num_classes: int, ignore_index: Ignore) -> None:
        require("num_classes", num_classes, Integral, "how many classes there are, with the background")
        if num_classes < 1:
            raise ValueError(f"num_classes is {num_classes}; it must be at least 1")
        self.num_classes = num_classes
        self.ignore_index = as_stated(ignored_values(ignore_index))

    @property
    def _ignored(self) -> tuple[int, ...]:
        return ignored_values(self.ignore_index)

    def _also_ignore(self, values: tuple[int, ...]) -> None:
        """Those that are no class, and could else only be refused."""
        outside = [value for value in values if not 0 <= value < self.num_classes]
        self.ignore_index = as_stated(ignored_values([*self._ignored, *outside]))


class ConfusionMatrix(_PixelMetric):
    """Counts pixels by true and predicted class, over any number of batches and processes.

    Pixels whose truth is `ignore_index`, or one of several, enter no count. Predicting it on a labelled pixel is a miss.
    Any other value out of range raises ValueError: at once on the CPU, and on reading for an accelerator.
    """

    per_process = True

    def __init__(self, num_classes: int, ignore_index: Ignore = None) -> None:
        super().__init__(num_classes, ignore_index)
        self.reset()

    def reset(self) -> None:
        self._by_device: dict[torch.device, torch.Tensor] = {}

    def update(self, prediction: Any, target: Any) -> None:
        """Add class ids: tensors or arrays of one shape, of any integer dtype and device. Neither is changed."""
        self._add(_count(*_checked(prediction, target, self.num_classes), self.num_classes, self._ignored))

    def _add(self, flat: torch.Tensor) -> None:
        self._by_device[flat.device] = self._by_device.get(flat.device, 0) + flat

    def _flat(self) -> torch.Tensor:
        nothing = torch.zeros(self.num_classes * (self.num_classes + 1) + 1, dtype=torch.int64)
        return sum((part.cpu() for part in self._by_device.values()), nothing)

    def _metrics(self, flat: torch.Tensor, background: int | None = None) -> Metrics:
        _refuse_strays(int(flat[-1]), self.num_classes, self._ignored)
        table = flat[:-1].view(self.num_classes, -1)
        return Metrics(table[:, :-1].clone(), table[:, -1].clone(), self.ignore_index, background)

    @property
    def counts(self) -> torch.Tensor:
        """This process's int64 [classes, classes] counts, on the CPU. Rows are truth."""
        return self._metrics(self._flat()).counts

    def compute(self, *, background: int | None = None, all_processes: bool = True) -> Metrics:
        """The scores so far. Every process must call, unless `all_processes` is False.

        `background` names a class to leave out of the means. Its confusions still count against the others.
        """
        _check_background(background, self.num_classes)
        parts = gather(self._flat()) if all_processes else [self._flat()]
        return self._metrics(torch.stack(parts).sum(0), background)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._flat()}

    def add_state(self, state: Mapping[str, Any]) -> None:
        """Add another matrix's `state_dict` to this one."""
        if state["counts"].shape != self._flat().shape:
            raise ValueError(f"the stored counts are not for {self.num_classes} classes")
        self._add(state["counts"])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self.add_state(state)


class PerImageIoU(_PixelMetric):
    """gIoU: each image's own mIoU, averaged over images. Small objects weigh as much as large ones.

    An image with no scored class in truth or prediction is left out, or scores `empty` if that is given
    (referring segmentation uses `background=0, empty=1.0`). An image with no labelled pixel is always left out.
    """

    per_process = True

    def __init__(
        self,
        num_classes: int,
        ignore_index: Ignore = None,
        *,
        background: int | None = None,
        empty: float | None = None,
    ) -> None:
        super().__init__(num_classes, ignore_index)
        _check_background(background, num_classes)
        self.background = background
        self.empty = empty
        self._sums = Meter()

    def reset(self) -> None:
        self._sums.reset()

    def update(self, prediction: Any, target: Any) -> None:
        """Add class ids of shape [images, height, width], or [height, width] for one image."""
        prediction, target = _checked(prediction, target, self.num_classes)
        if target.ndim < 3:
            prediction, target = prediction[None], target[None]
        for predicted, true in zip(prediction, target, strict=True):
            flat = _count(predicted, true, self.num_classes, self._ignored)
            table = flat[:-1].view(self.num_classes, -1).to(torch.float32 if flat.is_mps else torch.float64)
            right = table.diagonal()
            union = table.sum(1) + table.sum(0)[:-1] - right
            for left_out in _classes_among((*ignored_values(self.background), *self._ignored), self.num_classes):
                union[left_out] = 0
            present = (union > 0).sum()
            score = torch.where(union > 0, right / union, 0).sum() / present
            counted = present > 0 if self.empty is None else table.sum() > 0
            score = torch.where(present > 0, score, self.empty or 0.0) * counted
            self._sums.update(torch.stack([score, counted.to(score.dtype), flat[-1].to(score.dtype)]))

    def compute(self) -> float | None:
        """gIoU over all processes, or None without a scored image. Every process must call."""
        sums = self._sums.reduce()
        if not sums.count:
            return None
        total, images, strays = sums.sum.tolist()
        _refuse_strays(int(strays), self.num_classes, self._ignored)
        return total / images if images else None

    def state_dict(self) -> dict[str, Any]:
        return self._sums.state_dict()

    def add_state(self, state: Mapping[str, Any]) -> None:
        self._sums.add_state(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums.load_state_dict(state)
