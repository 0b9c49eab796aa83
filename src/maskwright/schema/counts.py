"""What is counted in each scored image, as `images.json` stores it, and the metrics of some of those images."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from maskwright.schema.classes import IGNORE
from maskwright.schema.metrics import CASE_DICE, FOREGROUND_IOU, MIOU, OBJECT_F1
from maskwright.schema.record import Record
from maskwright.schema.scores import Boundaries, Scores
from maskwright.schema.splits import PartKind


def is_flagged(pixels: Sequence[int] | np.ndarray, background: int) -> bool | None:
    """An image's verdict, from its mask's pixels by class: whether any class but the background has one.

    None if there is nothing to judge: no pixel has a class, or there is no background.
    """
    if background == IGNORE or not np.any(pixels):
        return None
    return bool(np.delete(pixels, background).any())


class Fate(IntEnum):
    """What became of the object at a pixel. Runs store these numbers."""

    NONE = 0
    MATCHED = 1
    SPLIT = 2
    MERGED = 3
    MISSED = 4
    SPURIOUS = 5


class ObjectCounts(Record):
    """In one image."""

    true: int
    predicted: int
    matched: int
    iou_sum: float
    """Over the matches."""
    count_error: int
    splits: int
    merges: int

    @property
    def f1(self) -> float | None:
        return f1_score(self.true, self.predicted, self.matched)


def f1_score(true: int, predicted: int, matched: int) -> float | None:
    return 2 * matched / (true + predicted) if true + predicted else None


class PartOf(Record):
    scene: str
    kind: PartKind


class ImageCounts(Record):
    """One scored image, with its pixels by class."""

    name: str
    group: str
    digest: str
    right: tuple[int, ...]
    true: tuple[int, ...]
    predicted: tuple[int, ...]
    boundaries: tuple[Boundaries, ...] = ()
    is_volume: bool = False
    objects: ObjectCounts | None = None
    largest_regions: tuple[int, ...] = ()
    """The pixels of the largest one beside the background, at each of the thresholds that a report tries."""
    part_of: PartOf | None = None
    confidence: float | None = None
    score: float | None = None
    unfamiliar: str | None = None
    """These three as in `images.csv`, the last as its reason."""
    voxel_millilitres: float | None = None
    flagged: bool | None = None
    """Its verdict, only if an image-level label calls it defective. None of its pixels is counted then."""
    labelled: tuple[int, ...] = ()
    """Only where classes may overlap: the pixels at which each is known to be there or not."""

    @property
    def pixels(self) -> int:
        return max(self.labelled, default=sum(self.true))

    def holds(self, background: int) -> bool:
        """Whether its labels have anything but background."""
        return self.flagged is not None or _has_other(self.true, background)

    def is_flagged(self, background: int) -> bool:
        return self.flagged or _has_other(self.predicted, background)

    def fractions(self, metric: str, classes: Sequence[int]) -> list[list[float]]:
        """Numerators and denominators. Summed over images, the mean of their ratios is the metric of these classes."""
        if metric == OBJECT_F1:
            found = self.objects
            return [[2 * found.matched], [found.true + found.predicted]] if found else [[0], [0]]
        if metric == CASE_DICE:
            dice = self.dice
            return [[dice[index] or 0 for index in classes], [dice[index] is not None for index in classes]]
        unions = [self.true[index] + self.predicted[index] - self.right[index] for index in classes]
        return [[self.right[index] for index in classes], [*unions]]

    @property
    def merit(self) -> float:
        """What a report ranks images by."""
        f1 = self.objects.f1 if self.objects else None
        if any(self.labelled) and self.miou is None:  # It is rightly found empty, and has no background to score.
            return 1
        return (self.miou or 0) if f1 is None else f1

    @property
    def iou(self) -> list[float | None]:
        by_class = zip(*self.fractions(MIOU, range(len(self.right))), strict=True)
        return [right / union if union else None for right, union in by_class]

    @property
    def dice(self) -> list[float | None]:
        return [None if iou is None else 2 * iou / (1 + iou) for iou in self.iou]

    @property
    def miou(self) -> float | None:
        scored = [iou for iou in self.iou if iou is not None]
        return sum(scored) / len(scored) if scored else None

    @property
    def accuracy(self) -> float | None:
        if any(self.labelled):
            return 1 - (sum(self.true) + sum(self.predicted) - 2 * sum(self.right)) / sum(self.labelled)
        return sum(self.right) / sum(self.true) if any(self.true) else None


def classes_in(metric: str, scores: Scores) -> list[int]:
    """The indices of the classes that it is a mean over. Case Dice takes the value 0 for a background by any name."""
    kept = scores.foreground if metric in (FOREGROUND_IOU, CASE_DICE) else scores.classes
    if metric == CASE_DICE and len(kept) == len(scores.classes) and not scores.multi_label:
        kept = [item for item in kept if item.value != 0]
    return [index for index, item in enumerate(scores.classes) if item in kept]


def measure(metric: str, images: Sequence[ImageCounts], classes: Sequence[int]) -> float | None:
    """The mIoU, foreground IoU, case Dice or object F1 of some images."""
    totals = np.sum([image.fractions(metric, classes) for image in images], 0).reshape(2, -1)
    ratios = [part / whole for part, whole in totals.T.tolist() if whole]
    return sum(ratios) / len(ratios) if ratios else None


def _has_other(pixels: Sequence[int], background: int) -> bool:
    return any(number for index, number in enumerate(pixels) if index != background)


class ImageScores(Record):
    """`images.json`: what `compare` and the report need of each scored image."""

    classes: tuple[str, ...]
    images: tuple[ImageCounts, ...]

    def table(self) -> Iterator[Sequence[object]]:
        """The rows of a CSV file. A score that is not defined is an empty cell."""
        has_boundaries = any(image.boundaries for image in self.images)
        boundary_metrics = list(Boundaries.model_fields) if has_boundaries else []
        columns = [f"{metric} {name}" for metric in ("iou", "dice", *boundary_metrics) for name in self.classes]
        has_objects = any(image.objects for image in self.images)
        object_metrics = ["f1", "true", "predicted", "matched", "splits", "merges"] if has_objects else []
        has_millilitres = any(image.voxel_millilitres for image in self.images)
        volumes = [
            (side, index) for index in range(len(self.classes)) for side in ("true", "predicted") if has_millilitres
        ]
        trust = ["confidence", "score", "unfamiliar"] if any(one.confidence is not None for one in self.images) else []
        columns += [f"objects {metric}" for metric in object_metrics]
        columns += [f"{side} millilitres {self.classes[index]}" for side, index in volumes]
        accuracy = "multi-label accuracy" if any(one.labelled for one in self.images) else "accuracy"
        yield "image", "miou", accuracy, "pixels", *columns, *trust
        for image in self.images:
            boundaries = [getattr(scores, metric) for metric in boundary_metrics for scores in image.boundaries]
            objects = [getattr(image.objects, metric, None) for metric in object_metrics]
            voxel = image.voxel_millilitres
            millilitres = [voxel and float(f"{voxel * getattr(image, side)[index]:.9g}") for side, index in volumes]
            overall = image.name, image.miou, image.accuracy, image.pixels
            yield (
                *overall,
                *image.iou,
                *image.dice,
                *boundaries,
                *objects,
                *millilitres,
                *(getattr(image, name) for name in trust),
            )
