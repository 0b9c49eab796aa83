"""Scores as users get them."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from maskwright.errors import count, some
from maskwright.schema.classes import BACKGROUNDS, IGNORE, Value, is_background
from maskwright.schema.plan import ANOMALY
from maskwright.schema.record import Record
from maskwright.schema.splits import PartKind

Interval = tuple[float, float]
MIN_GROUPS = 5
"""With fewer distinct images there is no interval."""
ENOUGH_GROUPS = 30
"""With fewer, an interval holds the true score less often than it says."""
MIOU, FOREGROUND_IOU, CASE_DICE, OBJECT_F1 = "mIoU", "foreground IoU", "case Dice", "object F1"
AUROC, MISS_RATE, FALSE_ALARM_RATE = "image AUROC", "miss rate", "false alarm rate"
ERROR_RATES = (MISS_RATE, FALSE_ALARM_RATE)
"""The metrics of which less is better."""
_SPLIT_WORDS = {"val": "validation", "train": "training"}


def percent(score: float | None) -> str:
    return "-" if score is None else f"{100 * score:.1f}"


class Metric(NamedTuple):
    """A named score from 0 to 1. It prints as `case Dice 77.5 (95% CI 74.0 to 81.0)`."""

    name: str
    value: float | None
    interval: Interval | None = None

    @property
    def label(self) -> str:
        """Its name at the start of a sentence."""
        return self.name if self.name == MIOU else self.name[0].upper() + self.name[1:]

    @property
    def figure(self) -> str:
        return percent(self.value) + "%" * (self.value is not None and self.name.endswith(("rate", "error")))

    @property
    def short(self) -> str:
        return f"{self.name} {self.figure}"

    @property
    def span(self) -> str:
        """Empty also where all images score alike: the bootstrap then claims a certainty that is not there."""
        low, high = map(percent, self.interval or (0, 0))
        return "" if low == high else f"{low} to {high}"

    def __str__(self) -> str:
        return f"{self.short} (95% CI {self.span})" if self.span else self.short


def are_anomalies(names: Iterable[str]) -> bool:
    """Whether these are the classes of an anomaly detector."""
    return list(names) == [BACKGROUNDS[0], ANOMALY]


def of_absent(names: Iterable[str], split: str | None) -> str:
    """The one explanation of classes that the scored labels lack."""
    return (
        f"The {_SPLIT_WORDS.get(split or '', split or 'scored')} labels lack these classes: {some(names, 8)}. "
        "Each is left out of the mIoU, unless it is predicted there: then it counts with an IoU of 0."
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

    @property
    def miscount(self) -> Metric:
        return Metric("count error", self.count_error, self.intervals["count_error"])

    def __str__(self) -> str:
        return (
            f"Objects: {self.predicted:,} predicted, {self.true:,} labelled, {self.miscount}.\n"
            f"Object precision {percent(self.precision)}, recall {percent(self.recall)}, panoptic quality "
            f"{percent(self.panoptic_quality)}; {count(self.splits, 'split')} and {count(self.merges, 'merge')}."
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

    def __str__(self) -> str:
        return f"{count(self.missed, 'miss')} and {count(self.false_alarms, 'false alarm')}"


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
        misses = Metric(MISS_RATE, self.miss_rate, self.miss_interval)
        alarms = Metric(FALSE_ALARM_RATE, self.false_alarm_rate, self.false_alarm_interval)
        asked = f"a miss rate of {100 * self.asked:g}%"
        lines = [f"No threshold reaches {asked}."] * (self.miss_rate > self.asked)
        lines.append(f"With --threshold {self.threshold} --min-size {self.min_size}: {misses}, {alarms}.")
        if self.too_few:
            lines.append(f"There are too few bad parts to confirm {asked}: that takes at least {self.needed:,}.")
        elif self.miss_rate <= self.asked < self.miss_interval[1]:
            lines.append(f"The interval reaches above {asked}. Ask for a lower one to be sure.")
        return "\n".join([*lines, "These flags were tuned on these images, so check them on others."])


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
    """The chance that a positive image has a higher `score` than an empty one."""
    at_miss_rate: OperatingPoint | None = None

    @property
    def fewest_errors(self) -> Verdict:
        return min(self.curve or [self.as_scored], key=lambda verdict: verdict.errors)

    @property
    def metrics(self) -> list[Metric]:
        """Those that are defined."""
        rates = (
            (MISS_RATE, self.as_scored.missed, self.other_images),
            (FALSE_ALARM_RATE, self.as_scored.false_alarms, self.empty_images),
        )
        found = [Metric(AUROC, self.auroc)] * (self.auroc is not None)
        return found + [Metric(name, wrong / total) for name, wrong, total in rates if total]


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
    def of_volumes(self) -> bool:
        return any(item.case_dice is not None for item in self.classes)

    @property
    def foreground(self) -> list[ClassScore]:
        """The classes but the background. Scores of format 1 do not name that."""
        return [item for item in self.classes if item.name != self.background and not is_background(item.name)]

    @property
    def of_defects(self) -> bool:
        """Whether images are known to be good or defective: for an anomaly detector, or by image-level labels."""
        names = (item.name for item in self.classes)
        return self.verdicts is not None and (are_anomalies(names) or self.verdicts.without_masks > 0)

    @property
    def has_only_verdicts(self) -> bool:
        """Then no mask holds a class, and the scores of pixels say nothing."""
        return self.verdicts is not None and self.verdicts.other_images == self.verdicts.without_masks

    @property
    def leads_with_verdicts(self) -> bool:
        """An anomaly detector's masks are coarse, and image-level labels have none."""
        return self.of_defects or self.has_only_verdicts

    @property
    def metrics(self) -> list[Metric]:
        """The overall scores that mean something for this task, from the most fitting."""
        found = self.verdicts.metrics if self.verdicts and self.leads_with_verdicts else []
        if self.has_only_verdicts:
            return found
        if self.objects and self.objects.f1 is not None:
            found.append(Metric(OBJECT_F1, self.objects.f1, self.objects.intervals["f1"]))
        overlaps = [Metric(MIOU, self.miou, self.interval), Metric("mean Dice", self.mean_dice, self.dice_interval)]
        if self.case_dice is not None:
            overlaps[1:] = []
            found.append(Metric(CASE_DICE, self.case_dice, self.case_dice_interval))
        elif len(self.classes) == 2 and len(self.foreground) == 1 and (only := self.foreground[0]).pixels:
            overlaps[1:] = []
            low, high = (2 * end / (1 + end) for end in only.interval or (0, 0))
            found.append(Metric(FOREGROUND_IOU, only.iou, only.interval))
            found.append(Metric("foreground Dice", only.dice, only.interval and (low, high)))
        accuracy = f"{'multi-label' if self.multi_label else 'voxel' if self.of_volumes else 'pixel'} accuracy"
        return [*found, *overlaps, Metric(accuracy, self.accuracy, self.accuracy_interval)]

    @property
    def headline(self) -> Metric:
        """The one metric that leads everywhere."""
        return self.metrics[0]

    @property
    def noun(self) -> str:
        return "volume" if self.of_volumes else "image"

    @property
    def split_name(self) -> str | None:
        """Data without splits is all `train`, also for a model that never saw it."""
        return None if self.split in (None, "train") else _SPLIT_WORDS.get(self.split or "", self.split)

    @property
    def scored(self) -> str:
        """Such as `12 held-out test images`, or `13 validation blocks of 1 image`."""
        words = "held-out" if self.held_out else None, self.split_name, self.part_kind or self.noun
        what = count(self.parts or self.images, " ".join(filter(None, words)))
        return f"{what} of {count(self.images, 'image')}" if self.part_kind else what

    @property
    def remarks(self) -> str:
        """What the note adds to `scored`."""
        return self.note.removeprefix("Held out.").strip()

    @property
    def verdict_words(self) -> tuple[str, str]:
        """For the images whose labels hold a class, and for the others."""
        is_inspection = self.of_defects or (self.verdicts and self.verdicts.at_miss_rate)
        return ("defective", "good") if is_inspection else ("positive", "empty")

    @property
    def verdict_line(self) -> str:
        if not (found := self.verdicts):
            return ""
        positive, negative = (f"{word} {self.noun}" for word in self.verdict_words)
        missed = f"Missed {found.as_scored.missed:,} of {count(found.other_images, positive)}"
        alarms = f"alarms on {found.as_scored.false_alarms:,} of {count(found.empty_images, negative)}"
        if not found.empty_images:
            return f"{missed}. Without {negative}s, its false alarms are unknown."
        if not found.other_images:
            return f"False {alarms}. Without {positive}s, it is unknown how many it would miss."
        is_auroc_said = found.auroc is None or self.leads_with_verdicts
        return f"{missed}; false {alarms}{'' if is_auroc_said else f'; {AUROC} {percent(found.auroc)}'}."

    @property
    def training_warning(self) -> str:
        """It comes before all figures."""
        return "There is no held-out score, so the figures below are optimistic." * (self.held_out is False)

    @property
    def caveat(self) -> str:
        if self.verdicts and self.leads_with_verdicts:
            sizes = zip(self.verdict_words, (self.verdicts.other_images, self.verdicts.empty_images), strict=True)
            few = " and ".join(f"{size} {word}" for word, size in sizes if 0 < size < ENOUGH_GROUPS)
            return few and f"Too few {self.noun}s ({few}) for firm rates: take them as a rough guide."
        if self.groups is None or self.groups >= ENOUGH_GROUPS:
            return ""
        noun = "patient" if self.of_volumes else self.part_kind or ("group" if self.groups < self.images else "image")
        few = f"Too few {noun}s ({self.groups})"
        if self.groups < MIN_GROUPS:
            return f"{few} for a confidence interval: others may score very differently."
        return f"{few} for a firm confidence interval: take it as a rough guide."

    @property
    def reach(self) -> str:
        text = f"The {self.part_kind}s come from images that the model also trained on, so a new image may score less."
        return text if self.parts and self.held_out else ""

    @property
    def absent(self) -> str:
        names = [item.name for item in self.classes if not item.pixels]
        is_some = 0 < len(names) < len(self.classes) and not self.has_only_verdicts
        return of_absent(names, self.split_name) if is_some else ""

    @property
    def summary(self) -> str:
        """The headline, and what it was measured on."""
        lead = self.headline
        return f"{lead.label}{str(lead).removeprefix(lead.name)} on {self.scored}. {self.remarks}".rstrip()

    def __str__(self) -> str:
        others = [] if self.leads_with_verdicts else [one.short for one in self.metrics[1:]]
        if self.calibration and others:
            others.append(Metric("expected calibration error", self.calibration.error).short)
        table = "" if self.has_only_verdicts else "\n".join([*self._class_table(), ""])
        lines: list[object] = [self.training_warning, table, self.summary, others and f"Also: {', '.join(others)}."]
        lines += [self.objects, self.verdict_line, self.verdicts and self.verdicts.at_miss_rate]
        lines += [self.leak, self.absent, self.reach, self.caveat]
        if any(self.unpredicted):
            lines.append(
                f"{sum(self.unpredicted):,} {'labels of' if self.multi_label else 'labelled'} pixels were predicted as no class, and count as misses. "
                "If the images have no data there, give `score` the whole data set as TRUTH."
            )
        return "\n".join(str(line) for line in lines if line)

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
