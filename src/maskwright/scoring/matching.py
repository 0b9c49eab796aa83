"""Instance matching, and the scores from it: F1, panoptic quality and the count error."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from maskwright.schema.classes import IGNORE
from maskwright.schema.counts import Fate, ImageCounts, ObjectCounts
from maskwright.schema.scores import ObjectScores
from maskwright.scoring.intervals import intervals, ratio, sum_by_group

_PART_BITS = 16
_RATIOS = ("f1", "precision", "recall", "panoptic_quality")


class PartAssignment:
    """Assigns each instance to the part that holds most of it. Add all windows before asking."""

    def __init__(self) -> None:
        self._keys = [np.zeros(1, np.int64)]
        """An instance's number, with a part in the low bits."""
        self._pixels = [np.ones(1, np.int64)]

    def add(self, numbers: np.ndarray, parts: np.ndarray) -> None:
        inside = numbers > 0
        keys, pixels = np.unique(numbers[inside].astype(np.int64) << _PART_BITS | parts[inside], return_counts=True)
        self._keys.append(keys)
        self._pixels.append(pixels)

    def of(self, numbers: np.ndarray) -> np.ndarray:
        """0 for the number 0."""
        known, parts = self._assigned
        return parts[np.searchsorted(known, numbers)]

    @cached_property
    def _assigned(self) -> tuple[np.ndarray, np.ndarray]:
        keys, inverse = np.unique(np.concatenate(self._keys), return_inverse=True)
        pixels = np.bincount(inverse, np.concatenate(self._pixels))
        numbers, parts = np.divmod(keys[np.argsort(-pixels, kind="stable")], 1 << _PART_BITS)
        known, largest = np.unique(numbers, return_index=True)
        return known, parts[largest]


class Numbers(NamedTuple):
    """A window's objects, with the class index of each pixel."""

    objects: np.ndarray
    indices: np.ndarray


class _Instances(NamedTuple):
    """The true or the predicted objects. The first stands for none."""

    numbers: np.ndarray
    indices: np.ndarray
    areas: np.ndarray
    of_overlaps: np.ndarray
    """Which of them each overlap is of."""

    @classmethod
    def of(cls, numbers: np.ndarray, indices: np.ndarray, pixels: np.ndarray) -> "_Instances":
        distinct, first, inverse = np.unique(numbers, return_index=True, return_inverse=True)
        return cls(distinct, indices[first], np.bincount(inverse, pixels), inverse)

    def holds_several(self, others: "_Instances", pixels: np.ndarray) -> np.ndarray:
        """For each: whether most of two or more of the `others` lie in it."""
        is_held = (self.of_overlaps > 0) & (others.of_overlaps > 0) & (2 * pixels > others.areas[others.of_overlaps])
        return np.bincount(self.of_overlaps[is_held], minlength=len(self.numbers)) > 1

    def pick(self, values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """`values` has one for each object."""
        return values[np.searchsorted(self.numbers, numbers.clip(min=0))]


class InstanceMatcher:
    """Sums overlaps over the windows of an image. Pixels without a label count for nothing, as in COCO's panoptic task."""

    def __init__(self) -> None:
        self._overlaps = [np.zeros((1, 5), np.int64)]
        """Rows of the true and the predicted number, their classes, and their shared pixels."""

    def add(self, truth: Numbers, predicted: Numbers) -> None:
        inside = (truth.objects > 0) | (predicted.objects > 0)
        true, found = truth.objects[inside].astype(np.int64), predicted.objects[inside]
        true_classes, found_classes = truth.indices[inside], predicted.indices[inside]
        true[true_classes == IGNORE] = IGNORE
        _, first, pixels = np.unique(true << 32 | found, return_index=True, return_counts=True)
        self._overlaps.append(
            np.column_stack([*(one[first] for one in (true, found, true_classes, found_classes)), pixels])
        )

    def match(self, renumbered: np.ndarray | None = None) -> "Matching":
        """`renumbered` has a new number for each predicted one: the same for parts of one object, and 0 for none."""
        overlaps = np.concatenate(self._overlaps)
        if renumbered is not None:
            overlaps[:, 1] = renumbered[overlaps[:, 1]]
        _, first, inverse = np.unique(overlaps[:, 0] << 32 | overlaps[:, 1], return_index=True, return_inverse=True)
        return Matching(overlaps[first, :4], np.bincount(inverse, overlaps[:, 4]))


class Matching:
    """At an IoU over a half, no object can match two."""

    def __init__(self, overlaps: np.ndarray, pixels: np.ndarray) -> None:
        true_numbers, found_numbers, true_classes, found_classes = overlaps.T
        unlabelled = pixels * (true_numbers == IGNORE)
        pixels = pixels - unlabelled
        self._true = true = _Instances.of(true_numbers.clip(min=0), true_classes, pixels)
        self._found = found = _Instances.of(found_numbers, found_classes, pixels)

        iou = ratio(pixels, true.areas[true.of_overlaps] + found.areas[found.of_overlaps] - pixels)
        is_match = (true_numbers > 0) & (found_numbers > 0) & (true_classes == found_classes) & (iou > 0.5)
        self._ious = iou[is_match]
        self._matches = true.of_overlaps[is_match], found.of_overlaps[is_match]
        self._is_true = true.numbers > 0
        self._is_matched = np.isin(true.numbers, true_numbers[is_match])
        self._is_right = np.isin(found.numbers, found_numbers[is_match])
        is_mostly_labelled = found.areas >= np.bincount(found.of_overlaps, unlabelled)
        self._is_counted = (found.numbers > 0) & (self._is_right | is_mostly_labelled)
        self._is_split, self._is_merged = true.holds_several(found, pixels), found.holds_several(true, pixels)

    def in_part(self, part: int, true_parts: PartAssignment, found_parts: PartAssignment) -> "Matching":
        """Only the objects that are assigned to this part of a scene. A matched object goes with its true one."""
        is_true_here = true_parts.of(self._true.numbers) == part
        is_found_here = found_parts.of(self._found.numbers) == part
        matched_true, matched_found = self._matches
        is_found_here[matched_found] = is_true_here[matched_true]

        here = copy.copy(self)
        here._ious = self._ious[is_true_here[matched_true]]
        here._is_true, here._is_split = self._is_true & is_true_here, self._is_split & is_true_here
        here._is_counted, here._is_merged = self._is_counted & is_found_here, self._is_merged & is_found_here
        here._is_right = self._is_right & is_found_here
        return here

    def counts(self) -> ObjectCounts:
        true, found = self._true.indices[self._is_true], self._found.indices[self._is_counted]
        surplus = np.bincount(np.concatenate([true, found]), np.repeat([-1, 1], [len(true), len(found)]))
        return ObjectCounts(
            true=len(true),
            predicted=len(found),
            matched=len(self._ious),
            iou_sum=math.fsum(self._ious),
            count_error=int(np.abs(surplus).sum()),
            splits=int(self._is_split.sum()),
            merges=int(self._is_merged.sum()),
        )

    def fates(self, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """A Fate for each pixel of some of the numbers that were added."""
        true, found = self._true, self._found
        is_right = found.pick(self._is_right, predicted)
        by_precedence = {
            Fate.SPLIT: true.pick(self._is_split, truth),
            Fate.MERGED: found.pick(self._is_merged, predicted),
            Fate.MATCHED: is_right,
            Fate.SPURIOUS: found.pick(self._is_counted, predicted),
            Fate.MISSED: true.pick(self._is_true & ~self._is_matched, truth),
        }
        return np.select(list(by_precedence.values()), list(by_precedence), Fate.NONE).astype(np.uint8)


def object_scores(images: Sequence[ImageCounts]) -> ObjectScores | None:
    groups = sum_by_group(
        (image.group, (one.true, one.predicted, one.matched, one.iou_sum, one.count_error))
        for image in sorted(images, key=lambda image: image.name)
        if (one := image.objects)
    )
    if not len(groups):
        return None
    totals = groups.sum(0, keepdims=True)

    names = (*_RATIOS, "count_error")
    values = [*_ratios(totals)[0].tolist(), _count_error(totals).item()]
    spans = [*intervals(groups, _ratios), *intervals(groups, _count_error, most=math.inf)]
    counts = [image.objects for image in images if image.objects]
    return ObjectScores.model_validate(
        {name: None if math.isnan(value) else value for name, value in zip(names, values, strict=True)}
        | {name: sum(getattr(one, name) for one in counts) for name in ("true", "predicted", "splits", "merges")}
        | {"intervals": dict(zip(names, spans, strict=True))}
    )


def _ratios(totals: np.ndarray) -> np.ndarray:
    true, predicted, matched, iou_sum, _ = totals.T
    f1, quality = ratio(2 * matched, true + predicted), ratio(2 * iou_sum, true + predicted)
    return np.column_stack([f1, ratio(matched, predicted), ratio(matched, true), quality])


def _count_error(totals: np.ndarray) -> np.ndarray:
    true, *_, error = totals.T
    return ratio(error, true)[:, None]
