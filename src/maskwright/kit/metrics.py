"""Segmentation metrics on tensors of any device."""

import math
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch

from maskwright.confusion import (
    ConfusionCounts,
    Metrics,
    as_stated,
    check_background,
    check_shapes,
    classes_among,
    count_on_host,
    refuse_strays,
)
from maskwright.kit.arguments import (
    Ignore,
    described,
    ignored_values,
    is_among,
    require,
    whole_numbers,
    without_channel,
)
from maskwright.kit.batches import to_device
from maskwright.kit.meters import Meter

_WANTED = "pass integer class ids, such as logits.argmax(1), or logits > 0 for one channel"


def as_labels(values: Any, name: str) -> torch.Tensor | np.ndarray:
    """An integer array on the host, or an integer tensor on an accelerator. Nothing is copied."""
    if isinstance(values, torch.Tensor):
        if not (values.is_floating_point() or values.is_complex()):
            on_host = values.device.type == "cpu" and type(values) is torch.Tensor
            return as_labels(values.numpy(), name) if on_host else values
    else:
        original, values = values, np.asarray(values)
        if values.dtype.kind in "biu":
            return values
        if values.dtype.kind not in "fc":
            raise TypeError(f"{name} is {described(original)}; {_WANTED}")
    raise TypeError(f"{name} has dtype {values.dtype}; {_WANTED}")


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


def _checked(prediction: Any, target: Any, classes: int) -> tuple[Any, Any]:
    if classes == 2 and isinstance(target, torch.Tensor) and target.is_floating_point():
        target = whole_numbers(target)  # As a one-channel model's own loss wants it.
    prediction, target = as_labels(prediction, "prediction"), as_labels(target, "target")
    prediction, target = without_channel(prediction, target.ndim), without_channel(target, prediction.ndim)
    check_shapes(prediction, target)
    return prediction, target


def _count(prediction: Any, target: Any, classes: int, ignore: tuple[int, ...]) -> torch.Tensor:
    """Flat counts as `count_on_device` gives them, on the inputs' device."""
    if isinstance(prediction, np.ndarray) and isinstance(target, np.ndarray):
        return torch.from_numpy(np.append(count_on_host(prediction, target, classes, ignore), 0))
    device = (prediction if isinstance(prediction, torch.Tensor) else target).device
    prediction, target = to_device((torch.as_tensor(prediction), torch.as_tensor(target)), device)
    return count_on_device(prediction, target, classes, ignore)


class _PixelMetric:
    def __init__(self, num_classes: int, ignore_index: Ignore) -> None:
        require("num_classes", num_classes, Integral, "how many classes there are, with the background")
        if num_classes < 1:
            raise ValueError(f"num_classes is {num_classes}; it must be at least 1")
        self.num_classes = num_classes
        self.ignore_index = as_stated(ignored_values(ignore_index))
        self._pixels = 0
        """That this process was given, labelled or not."""

    def _counted(self, prediction: Any, target: Any) -> torch.Tensor:
        self._pixels += math.prod(target.shape)
        return _count(prediction, target, self.num_classes, self._ignored)

    def _doubt_ignored(self, own: ConfusionCounts) -> None:
        """In masks of 0 and 255, the objects are what is ignored, and then any model is right."""
        areas = own._flat()[:-1].reshape(self.num_classes, -1).sum(1)
        ignored = [value for value in self._ignored if value >= self.num_classes]
        if ignored and self.num_classes > 1 and np.count_nonzero(areas) == 1 and areas.sum() < self._pixels:
            warnings.warn(
                f"every pixel of the targets is class {areas.argmax()} or ignored, so the score says nothing. "
                f"If {ignored[0]} marks the objects, pass mask == {ignored[0]} as the target",
                stacklevel=3,
            )

    @property
    def _ignored(self) -> tuple[int, ...]:
        return ignored_values(self.ignore_index)

    def _also_ignore(self, values: tuple[int, ...]) -> None:
        """Those that are no class, and could else only be refused."""
        outside = [value for value in values if not 0 <= value < self.num_classes]
        self.ignore_index = as_stated(ignored_values([*self._ignored, *outside]))


class ConfusionMatrix(_PixelMetric, ConfusionCounts):
    """Counts pixels by true and predicted class, over any number of batches and processes.

    Pixels whose truth is `ignore_index`, or one of several, enter no count. Predicting it on a labelled pixel is a miss.
    Any other value out of range raises ValueError: at once on the CPU, and on reading for an accelerator.
    """

    def __init__(self, num_classes: int, ignore_index: Ignore = None) -> None:
        super().__init__(num_classes, ignore_index)
        self.reset()

    def update(self, prediction: Any, target: Any) -> None:
        """Add class ids: tensors or arrays of one shape, of any integer dtype and device. Neither is changed."""
        self._add(self._counted(*_checked(prediction, target, self.num_classes)))

    def reset(self) -> None:
        super().reset()
        self._pixels = 0

    def compute(self, *, background: int | None = None, all_processes: bool = True) -> Metrics:
        """The scores so far. Every process must call, unless `all_processes` is False.

        `background` names a class to leave out of the means. Its confusions still count against the others.
        """
        self._doubt_ignored(self)
        return super().compute(background=background, all_processes=all_processes)

    def _as_result(self, counts: np.ndarray) -> torch.Tensor:
        return torch.tensor(counts)


class PerImageIoU(_PixelMetric):
    """gIoU: each image's own mIoU, averaged over images. Small objects weigh as much as large ones.

    An image with no scored class in truth or prediction is left out, or scores `empty` if that is given
    (referring segmentation uses `background=0, empty=1.0`). An image with no labelled pixel is always left out.
    With `average="micro"`, an image's scored classes are pooled: all of their intersections over all of their unions.
    """

    per_process = True

    def __init__(
        self,
        num_classes: int,
        ignore_index: Ignore = None,
        *,
        background: int | None = None,
        empty: float | None = None,
        average: Literal["macro", "micro"] = "macro",
    ) -> None:
        super().__init__(num_classes, ignore_index)
        check_background(background, num_classes)
        self.background = background
        self.empty = empty
        if average not in ("macro", "micro"):
            raise ValueError(f"average is {average!r}; choose macro or micro")
        self.average = average
        self._sums = Meter()
        self._counts = ConfusionCounts(num_classes)

    def reset(self) -> None:
        self._sums.reset()
        self._counts.reset()
        self._pixels = 0

    def update(self, prediction: Any, target: Any) -> None:
        """Add class ids of shape [images, height, width], or [height, width] for one image."""
        prediction, target = _checked(prediction, target, self.num_classes)
        if target.ndim < 3:
            prediction, target = prediction[None], target[None]
        for predicted, true in zip(prediction, target, strict=True):
            flat = self._counted(predicted, true)
            self._counts._add(flat)
            table = flat[:-1].view(self.num_classes, -1).to(torch.float32 if flat.is_mps else torch.float64)
            right = table.diagonal()
            union = table.sum(1) + table.sum(0)[:-1] - right
            for left_out in classes_among((*ignored_values(self.background), *self._ignored), self.num_classes):
                union[left_out] = 0
            present = (union > 0).sum()
            if self.average == "micro":
                score = (right * (union > 0)).sum() / union.sum()
            else:
                score = torch.where(union > 0, right / union, 0).sum() / present
            counted = present > 0 if self.empty is None else table.sum() > 0
            score = torch.where(present > 0, score, self.empty or 0.0) * counted
            self._sums.update(torch.stack([score, counted.to(score.dtype), flat[-1].to(score.dtype)]))

    def compute(self) -> float | None:
        """gIoU over all processes, or None without a scored image. Every process must call."""
        self._doubt_ignored(self._counts)
        sums = self._sums.reduce()
        if not sums.count:
            return None
        total, images, strays = sums.sum.tolist()
        refuse_strays(int(strays), self.num_classes, self._ignored)
        return total / images if images else None

    def state_dict(self) -> dict[str, Any]:
        return self._sums.state_dict()

    def add_state(self, state: Mapping[str, Any]) -> None:
        self._sums.add_state(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums.load_state_dict(state)
