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


def _checked_multi_label(prediction: Any, target: Any, classes: int) -> tuple[Any, Any]:
    def as_masks(values: Any, name: str, example: str) -> Any:
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            values = torch.from_numpy(values.copy())
        if isinstance(values, torch.Tensor) and values.is_floating_point():
            values = whole_numbers(values, f"{name} holds fractions; pass 0 and 1, such as {example}")
        masks = as_labels(values, name)
        if masks.ndim < 2 or masks.shape[1] != classes:
            raise ValueError(
                f"{name} has the shape {tuple(masks.shape)}; with multi_label=True, pass [batch, {classes}, ...]. "
                "For class ids, leave that out"
            )
        return masks

    prediction, target = as_masks(prediction, "prediction", "logits > 0"), as_masks(target, "target", "mask > 0.5")
    check_shapes(prediction, target)
    return prediction, target


def _could_be_masks(target: Any, classes: int) -> bool:
    """Whether it has the form of a multi-label target. So has a batch of volumes with as many slices as there are classes."""
    if classes > 2 and target.dtype in (np.dtype(bool), torch.bool) and target.ndim > 2:
        return classes in target.shape
    return classes > 1 and target.ndim > 3 and classes in (target.shape[1], target.shape[-1])


def _count(prediction: Any, target: Any, classes: int, ignore: tuple[int, ...]) -> torch.Tensor:
    """Flat counts as `count_on_device` gives them, on the inputs' device."""
    if isinstance(prediction, np.ndarray) and isinstance(target, np.ndarray):
        return torch.from_numpy(np.append(count_on_host(prediction, target, classes, ignore), 0))
    device = (prediction if isinstance(prediction, torch.Tensor) else target).device
    prediction, target = to_device((torch.as_tensor(prediction), torch.as_tensor(target)), device)
    return count_on_device(prediction, target, classes, ignore)


class _PixelMetric:
    def __init__(self, num_classes: int, ignore_index: Ignore, multi_label: bool | None) -> None:
        require("num_classes", num_classes, Integral, "how many classes there are, with the background")
        if num_classes < 1:
            raise ValueError(f"num_classes is {num_classes}; it must be at least 1")
        self.num_classes = num_classes
        self.ignore_index = as_stated(ignored_values(ignore_index))
        self.multi_label = multi_label
        self._values = 2 if multi_label else num_classes
        """How many a label can have."""
        if multi_label and classes_among(self._ignored, self._values):
            raise ValueError(f"ignore_index is {self.ignore_index}, but 0 and 1 are the labels; pass one such as 255")
        self._forget_inputs()

    def _forget_inputs(self) -> None:
        self._pixels = 0
        """That this process was given, labelled or not."""
        self._may_be_masks = self.multi_label is None
        """Whether all of its targets may have been multi-label ones."""

    def _checked(self, prediction: Any, target: Any) -> tuple[Any, Any]:
        prediction, target = (_checked_multi_label if self.multi_label else _checked)(
            prediction, target, self.num_classes
        )
        self._may_be_masks &= _could_be_masks(target, self.num_classes)
        return prediction, target

    def _counted(self, prediction: Any, target: Any) -> torch.Tensor:
        self._pixels += math.prod(target.shape)
        if not self.multi_label:
            return _count(prediction, target, self.num_classes, self._ignored)
        by_class = [
            _count(prediction[:, index], target[:, index], 2, self._ignored) for index in range(self.num_classes)
        ]
        flats = torch.stack(by_class)
        return torch.cat([flats[:, :-1].flatten(), flats[:, -1].sum(0, keepdim=True)])

    def _doubt_targets(self, own: ConfusionCounts) -> None:
        """In masks of 0 and 255, the objects are what is ignored, and then any model is right."""
        table = own._flat()[:-1].reshape(-1, self._values, self._values + 1).sum(0)
        if self._may_be_masks and self._pixels and not (table[2:].any() or table[:, 2:-1].any()):
            raise ValueError(
                f"the targets hold only 0 and 1, and have an axis of {self.num_classes}, as many as the classes; pass "
                "multi_label=True if that is a mask for each class, and multi_label=False if they are class ids"
            )
        areas, ignored = table.sum(1), [value for value in self._ignored if value >= self._values]
        if ignored and self._values > 1 and np.count_nonzero(areas) == 1 and areas.sum() < self._pixels:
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
        outside = [value for value in values if not 0 <= value < self._values]
        self.ignore_index = as_stated(ignored_values([*self._ignored, *outside]))


class ConfusionMatrix(_PixelMetric, ConfusionCounts):
    """Counts pixels by true and predicted class, over any number of batches and processes.

    Pixels whose truth is `ignore_index`, or one of several, enter no count. Predicting it on a labelled pixel is a miss.
    Any other value out of range raises ValueError: at once on the CPU, and on reading for an accelerator.
    With `multi_label`, both are [batch, classes, ...] of 0 and 1, and each class has a binary matrix of its own.
    For volumes of class ids that could be mistaken for that, pass `multi_label=False`.
    """

    def __init__(self, num_classes: int, ignore_index: Ignore = None, *, multi_label: bool | None = None) -> None:
        super().__init__(num_classes, ignore_index, multi_label)
        self.reset()

    def update(self, prediction: Any, target: Any) -> None:
        """Add class ids: tensors or arrays of one shape, of any integer dtype and device. Neither is changed."""
        self._add(self._counted(*self._checked(prediction, target)))

    def reset(self) -> None:
        super().reset()
        self._forget_inputs()

    def compute(self, *, background: int | None = None, all_processes: bool = True) -> Metrics:
        """The scores so far. Every process must call, unless `all_processes` is False.

        `background` names a class to leave out of the means. Its confusions still count against the others.
        """
        metrics = super().compute(background=background, all_processes=all_processes)
        self._doubt_targets(self)
        return metrics

    def _as_result(self, counts: np.ndarray) -> torch.Tensor:
        return torch.tensor(counts)


class PerImageIoU(_PixelMetric):
    """gIoU: each image's own mIoU, averaged over images. Small objects weigh as much as large ones.

    An image with no scored class in truth or prediction is left out, or scores `empty` if that is given
    (referring segmentation uses `background=0, empty=1.0`). An image with no labelled pixel is always left out.
    With `average="micro"`, an image's scored classes are pooled: all of their intersections over all of their unions.
    With `multi_label`, it takes [images, classes, ...] of 0 and 1.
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
        multi_label: bool | None = None,
    ) -> None:
        super().__init__(num_classes, ignore_index, multi_label)
        check_background(background, num_classes)
        self.background = background
        self.empty = empty
        if average not in ("macro", "micro"):
            raise ValueError(f"average is {average!r}; choose macro or micro")
        self.average = average
        self._sums = Meter()
        self._counts = ConfusionCounts(num_classes)
        self._counts.multi_label = multi_label

    def reset(self) -> None:
        self._sums.reset()
        self._counts.reset()
        self._forget_inputs()

    def update(self, prediction: Any, target: Any) -> None:
        """Add class ids of shape [images, height, width], or [height, width] for one image."""
        prediction, target = self._checked(prediction, target)
        if self.multi_label:
            prediction, target = prediction[:, None], target[:, None]
        elif target.ndim < 3:
            prediction, target = prediction[None], target[None]
        for predicted, true in zip(prediction, target, strict=True):
            flat = self._counted(predicted, true)
            self._counts._add(flat)
            table = (
                flat[:-1].view(-1, self._values, self._values + 1).to(torch.float32 if flat.is_mps else torch.float64)
            )
            right = table.diagonal(0, 1, 2)
            union = table.sum(2) + table.sum(1)[:, :-1] - right
            right, union = (counts[:, 1] if self.multi_label else counts[0] for counts in (right, union))
            for left_out in (*ignored_values(self.background), *classes_among(self._ignored, self._values)):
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
        sums = self._sums.reduce()
        if not sums.count:
            return None
        total, images, strays = sums.sum.tolist()
        refuse_strays(int(strays), self._values, self._ignored)
        self._doubt_targets(self._counts)
        return total / images if images else None

    def state_dict(self) -> dict[str, Any]:
        return self._sums.state_dict()

    def add_state(self, state: Mapping[str, Any]) -> None:
        self._sums.add_state(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums.load_state_dict(state)
