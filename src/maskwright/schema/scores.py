"""Scores as users get them, and as `scores.json` stores them."""

from collections.abc import Iterable

from maskwright.errors import count
from maskwright.schema.classes import BACKGROUNDS, Value, is_background
from maskwright.schema.metrics import (
    AUROC,
    CASE_DICE,
    FALSE_ALARM_RATE,
    FOREGROUND_IOU,
    MIOU,
    MISS_RATE,
    OBJECT_F1,
    Interval,
    Metric,
    overlap_metric,
)
from maskwright.schema.plan import ANOMALY
from maskwright.schema.record import Record
from maskwright.schema.score_text import ScoreText, of_objects, of_operating_point
from maskwright.schema.splits import PartKind


def are_anomalies(names: Iterable[str]) -> bool:
    """Whether these are the classes of an anomaly detector."""
    return list(names) == [BACKGROUNDS[0], ANOMALY]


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
        return of_objects(self)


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
    """Both are Clopper and Pearson's, at 95%, with each group of related images as one trial."""
    needed: int
    """The fewest bad parts that can show such a rate at 95%, if none of them is missed."""
    too_few: bool

    def __str__(self) -> str:
        return of_operating_point(self)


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
        leading = overlap_metric(len(self.classes), len(self.foreground), of_volumes=self.case_dice is not None)
        if leading == CASE_DICE:
            overlaps[1:] = []
            found.append(Metric(CASE_DICE, self.case_dice, self.case_dice_interval))
        elif leading == FOREGROUND_IOU and (only := self.foreground[0]).pixels:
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
    def text(self) -> ScoreText:
        return ScoreText(self)

    def __str__(self) -> str:
        return str(self.text)
