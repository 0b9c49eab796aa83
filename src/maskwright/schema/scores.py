"""Scores as users get them."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

import numpy as np

from maskwright.errors import count, some
from maskwright.schema.classes import BACKGROUNDS, IGNORE, Value
from maskwright.schema.plan import ANOMALY
from maskwright.schema.record import Record
from maskwright.schema.splits import PartKind

Interval = tuple[float, float]
MIN_GROUPS = 5
"""With fewer distinct images there is no interval."""
ENOUGH_GROUPS = 30
"""With fewer, an interval holds the true score less often than it says."""


def percent(score: float | None) -> str:
    return "-" if score is None else f"{100 * score:.1f}"


def are_anomalies(names: Iterable[str]) -> bool:
    """Whether these are the classes of an anomaly detector."""
    return list(names) == [BACKGROUNDS[0], ANOMALY]


def of_absent(names: Iterable[str], split: str | None) -> str:
    """The one explanation of classes that the scored labels lack."""
    return (
        f"The {split or 'scored'} labels lack {some(names, 8)}. Such a class has no score, unless it is predicted "
        "there: then its IoU is 0, and counts in the mIoU."
    )


class Boundaries(Record):
    """How well outlines match. Each is None where it is not defined."""

    boundary_iou: float | None
    hd95: float | None
    """In the unit of the pixel spacing."""
    surface_dice: float | None


class ClassScore(Record):
    name: str
    value: Value
    iou: float | None
    dice: float | None
    pixels: int
    interval: Interval | None = None
    """Of `iou`, at 95%."""
    boundaries: Boundaries | None = None
    """Means over the images, if they were asked for."""
    case_dice: float | None = None
    """For volumes: the mean of each one's own Dice, over those that have the class or are predicted to."""
    precision: float | None = None
    recall: float | None = None
    """Both by pixel."""
    missed_images: int | None = None
    """Those that hold the class and get none of it."""
    false_alarm_images: int | None = None
    """Those that get the class and hold none of it."""


class ObjectScores(Record):
    """Pooled over the images. A predicted object matches a true one of its class at an IoU over 0.5."""

    f1: float | None
    precision: float | None
    recall: float | None
    panoptic_quality: float | None
    count_error: float | None
    """How far each image's count of each class is off, summed, as a fraction of the true objects."""
    true: int
    predicted: int
    splits: int
    """True objects that hold most of two or more predicted ones."""
    merges: int
    """Predicted objects that hold most of two or more true ones."""
    intervals: dict[str, Interval | None]
    """At 95%, by the name of the score."""

    def __str__(self) -> str:
        shown = {name: _with_interval(getattr(self, name), interval) for name, interval in self.intervals.items()}
        return (
            f"Objects: F1 {shown['f1']}, precision {percent(self.precision)}, recall {percent(self.recall)}, "
            f"panoptic quality {percent(self.panoptic_quality)}.\n"
            f"{self.predicted:,} found for {self.true:,}, with {count(self.splits, 'split')} and "
            f"{count(self.merges, 'merge')}. Image by image, counts are off by {shown['count_error']} in 100."
        )


def is_flagged(pixels: Sequence[int] | np.ndarray, background: int) -> bool | None:
    """An image's verdict, from its mask's pixels by class: whether any class but the background has one.

    None if there is nothing to judge: no pixel has a class, or there is no background.
    """
    if background == IGNORE or not np.any(pixels):
        return None
    return bool(np.delete(pixels, background).any())


class Verdict(Record):
    """How many images get the wrong verdict with these flags."""

    threshold: float | None = None
    min_size: int = 0
    missed: int
    false_alarms: int

    @property
    def flags(self) -> str:
        return f"--threshold {self.threshold} --min-size {self.min_size}"

    @property
    def errors(self) -> int:
        return self.missed + self.false_alarms


class OperatingPoint(Record):
    """The flags with the fewest false alarms, of those that miss at most the rate that was asked for."""

    asked: float
    threshold: float
    min_size: int
    missed: int
    false_alarms: int
    miss_rate: float
    false_alarm_rate: float
    miss_interval: Interval
    false_alarm_interval: Interval
    """Both are Clopper and Pearson's, at 95%."""
    needed: int
    """The fewest bad parts that can show such a rate at 95%, if none of them is missed."""
    too_few: bool

    def __str__(self) -> str:
        misses = _with_interval(self.miss_rate, self.miss_interval)
        alarms = _with_interval(self.false_alarm_rate, self.false_alarm_interval)
        text = f"--threshold {self.threshold} --min-size {self.min_size} misses {misses} in 100, with {alarms} false alarms."
        if self.miss_rate > self.asked:
            text = f"No threshold misses as few as {self.asked:g}. {text}"
        if self.too_few:
            return f"{text}\nThere are too few bad parts to show a miss rate of {self.asked:g}: that takes at least {self.needed:,}."
        unshown = " The interval reaches above that rate, so ask for a lower one to be sure." * (
            self.miss_interval[1] > self.asked
        )
        return f"{text}\nThese flags were chosen on these images, so check them on others.{unshown}"


class Verdicts(Record):
    """An image is flagged if it gets any class but the background."""

    empty_images: int
    """Whose labels hold only background."""
    other_images: int
    without_masks: int = 0
    """Those of the others that have only an image-level label."""
    as_scored: Verdict
    curve: tuple[Verdict, ...] = ()
    """The flags that no others beat on both counts, from the fewest misses to the fewest false alarms."""
    auroc: float | None = None
    """The chance that an image which holds something has a higher `score` than an empty one."""
    at_miss_rate: OperatingPoint | None = None

    @property
    def fewest_errors(self) -> Verdict:
        return min(self.curve or [self.as_scored], key=lambda verdict: verdict.errors)

    def __str__(self) -> str:
        if not self.empty_images:
            missed = f"Nothing found in {self.as_scored.missed:,} of {count(self.other_images, 'image')} with a defect."
            return f"{missed} No image is empty, so this does not show its false alarms."
        text = f"False alarms on {self.as_scored.false_alarms:,} of {count(self.empty_images, 'empty image')}"
        if not self.other_images:
            return f"{text}. No image holds anything, so this does not show how many it would miss."
        text += f"; nothing found in {self.as_scored.missed:,} of the {self.other_images:,} that hold something."
        return text + ("" if self.auroc is None else f" Image AUROC {percent(self.auroc)}.")


class Calibration(Record):
    error: float
    """The expected calibration error of the pixels' confidence, in 15 bins."""
    bins: tuple[tuple[float, float, int], ...]
    """Each one's mean confidence, accuracy and pixels."""
    rank_correlation: float | None = None
    """Spearman's, of each image's confidence with its own mIoU, or its object F1."""
    least_sure: float | None = None
    others: float | None = None
    """The mean of that score over the fifth of the images with the least confidence, and over the rest."""

    def __str__(self) -> str:
        text = f"The calibration error of the pixels' confidence is {percent(self.error)} in 100."
        if self.least_sure is None:
            return text
        return f"{text} The least confident fifth of the images scores {percent(self.least_sure)}, and the rest {percent(self.others)}."


class Scores(Record):
    """From one confusion matrix at the labels' own size. A class in neither truth nor prediction scores None."""

    images: int
    miou: float | None
    mean_dice: float | None
    accuracy: float | None
    """Pixel accuracy. If `multi_label`: the fraction of the answers, one for each class at each pixel, that are right."""
    classes: tuple[ClassScore, ...]
    confusion: tuple[tuple[int, ...], ...]
    """Rows are truth. Empty if `multi_label`, where no class is taken for another."""
    unpredicted: tuple[int, ...]
    """By true class: labelled pixels that were predicted as no class. They count as misses."""
    interval: Interval | None = None
    """Of `miou`, at 95%."""
    dice_interval: Interval | None = None
    accuracy_interval: Interval | None = None
    case_dice: float | None = None
    """For volumes: the mean of the classes' `case_dice`, without the background."""
    case_dice_interval: Interval | None = None
    groups: int | None = None
    """What the intervals are drawn from: images, of which copies and related ones count as one, or parts of scenes."""
    parts: int = 0
    """If the images are scenes, of which only so many parts are scored."""
    part_kind: PartKind | None = None
    split: str | None = None
    held_out: bool | None = None
    """Whether the scored model trained on none of these labelled pixels, where that is known."""
    leak: str = ""
    """A warning, if it trained on relatives of these images."""
    folds: tuple[float | None, ...] = ()
    """After cross-validation, the mIoU of each fold."""
    note: str = ""
    background: str | None = None
    """The name of that class, if one is so called, or has the value 0 and either no name or images to itself."""
    objects: ObjectScores | None = None
    """If the labels are separate objects."""
    verdicts: Verdicts | None = None
    """If there is a background, and some images hold nothing else."""
    calibration: Calibration | None = None
    unfamiliar: tuple[str, ...] = ()
    """The images that are unlike those of training."""
    multi_label: bool = False
    """Whether classes may overlap. Each is then scored by itself, and none is a background."""

    @property
    def accuracy_name(self) -> str:
        return "multi-label accuracy" if self.multi_label else "pixel accuracy"

    @property
    def of_volumes(self) -> bool:
        return any(item.case_dice is not None for item in self.classes)

    @property
    def leads_with_verdicts(self) -> bool:
        """An anomaly detector's masks are coarse, and image-level labels have none."""
        names = (item.name for item in self.classes)
        return self.verdicts is not None and (are_anomalies(names) or self.verdicts.without_masks > 0)

    @property
    def has_only_verdicts(self) -> bool:
        """Then no defect has a mask, and the scores of pixels say nothing."""
        found = self.verdicts
        return found is not None and self.leads_with_verdicts and found.other_images == found.without_masks

    @property
    def scored(self) -> str:
        """Such as `12 val images`, or `13 val blocks of 1 image`."""
        if self.part_kind:
            parts = count(self.parts, f"{self.split or ''} {self.part_kind}".strip())
            return f"{parts} of {count(self.images, 'image')}"
        return count(self.images, f"{self.split or ''} {'volume' if self.of_volumes else 'image'}".strip())

    @property
    def training_warning(self) -> str:
        """It comes before all figures."""
        if self.held_out is not False:
            return ""
        return "There is no held-out score. The model has trained on these labels, so the figures below flatter it."

    @property
    def caveat(self) -> str:
        if self.groups is None or self.groups >= ENOUGH_GROUPS or self.leads_with_verdicts:
            return ""
        noun = "patient" if self.of_volumes else self.part_kind or ("group" if self.groups < self.images else "image")
        few = f"Too few {noun}s ({self.groups} distinct)"
        if self.groups < MIN_GROUPS:
            return f"{few} for an interval: others may score very differently."
        return f"{few} for a firm interval: take it as a rough guide."

    @property
    def reach(self) -> str:
        if not self.parts:
            return ""
        text = "The score holds for the labelled scenes. Another place or date may score less."
        if self.objects:
            text += f" Each {self.part_kind} counts as an image, with the whole of the objects that lie mostly in it."
        return text

    @property
    def absent(self) -> str:
        names = [item.name for item in self.classes if not item.pixels]
        return of_absent(names, self.split) if names and len(names) < len(self.classes) else ""

    def __str__(self) -> str:
        operating_point = self.verdicts and self.verdicts.at_miss_rate
        if self.leads_with_verdicts:
            table = [] if self.has_only_verdicts else ["By pixel, on the images with masks:", *self._class_table()]
            parts = self.training_warning, self.summary, self.leak, operating_point, *table
            return "\n".join(str(part) for part in parts if part)
        lines = [self.training_warning, *self._class_table(), self.summary, self.leak]
        lines += [str(part) for part in (self.objects, self.verdicts, operating_point, self.calibration) if part]
        if self.parts:
            lines.append("Precision is the user's accuracy, and recall is the producer's.")
        lines = [line for line in (*lines, self.absent, self.reach, self.caveat) if line]
        if self.multi_label:
            lines.append(
                "The classes may overlap: each pixel is scored once for each, and the means have no background."
            )
        if any(self.unpredicted):
            lines.append(
                f"{sum(self.unpredicted):,} {'labels of' if self.multi_label else 'labelled'} pixels were predicted as no class, and count as misses. "
                "If the images have no data there, give `score` the whole data set as TRUTH."
            )
        return "\n".join(lines)

    def _class_table(self) -> list[str]:
        width = max(len("class"), *(len(item.name) for item in self.classes))
        header = f"{'class':{width}}  {'IoU':>5}  {'Dice':>5}  precision  recall"
        header += f"  {'voxels' if self.of_volumes else 'pixels':>13}"
        if self.of_volumes:
            header += f"  {'case Dice':>9}"
        if any(item.boundaries for item in self.classes):
            header += f"  {'boundary IoU':>12}  {'HD95':>7}  {'surface Dice':>12}"
        lines = [header]
        for item in self.classes:
            line = f"{item.name:{width}}  {percent(item.iou):>5}  {percent(item.dice):>5}"
            line += f"  {percent(item.precision):>9}  {percent(item.recall):>6}  {item.pixels:>13,}"
            if self.of_volumes:
                line += f"  {percent(item.case_dice):>9}"
            if item.boundaries:
                line += _boundary_columns(item.boundaries)
            lines.append(line)
        return lines

    @property
    def summary(self) -> str:
        if self.leads_with_verdicts:
            return f"{self.verdicts} On {self.scored}. {self.note}".rstrip()
        miou = _with_interval(self.miou, self.interval)
        images = self.scored
        if self.of_volumes:
            case_dice = _with_interval(self.case_dice, self.case_dice_interval)
            return f"Case Dice {case_dice}, mIoU {miou} on {images}. {self.note}".rstrip()
        others = f"mean Dice {percent(self.mean_dice)}, {self.accuracy_name} {percent(self.accuracy)}"
        return f"mIoU {miou}, {others} on {images}. {self.note}".rstrip()


def _with_interval(score: float | None, interval: Interval | None) -> str:
    if interval is None:
        return percent(score)
    low, high = interval
    return f"{percent(score)} (95%: {percent(low)} to {percent(high)})"


def _boundary_columns(scores: Boundaries) -> str:
    hd95 = "-" if scores.hd95 is None else f"{scores.hd95:.4g}"
    return f"  {percent(scores.boundary_iou):>12}  {hd95:>7}  {percent(scores.surface_dice):>12}"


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
        return 2 * self.matched / (self.true + self.predicted) if self.true + self.predicted else None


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

    @property
    def merit(self) -> float:
        """What a report ranks images by."""
        f1 = self.objects.f1 if self.objects else None
        if any(self.labelled) and self.miou is None:  # It is rightly found empty, and has no background to score.
            return 1
        return (self.miou or 0) if f1 is None else f1

    @property
    def iou(self) -> list[float | None]:
        by_class = zip(self.right, self.true, self.predicted, strict=True)
        return [right / (true + predicted - right) if true + predicted else None for right, true, predicted in by_class]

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
            millilitres = [voxel and voxel * getattr(image, side)[index] for side, index in volumes]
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
