"""Counts over scored images, and the scores from them: IoU, Dice and the Dice of each case."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from maskwright.models.targets import Target
from maskwright.schema.classes import IGNORE
from maskwright.schema.counts import ImageCounts, ImageScores
from maskwright.schema.metrics import CASE_DICE, Interval
from maskwright.schema.scores import Boundaries, ClassScore, Scores, are_anomalies
from maskwright.scoring.boundaries import mean_boundaries
from maskwright.scoring.calibration import BINS, calibration
from maskwright.scoring.intervals import by_group, class_iou, class_mean, intervals, overall, ratio, sum_by_group
from maskwright.scoring.matching import object_scores
from maskwright.scoring.verdicts import verdicts
from maskwright.support.processes import gather

EXAMPLES = 6
"""Previews are kept for this many of the best images, and as many of the worst."""


class CaseDice(NamedTuple):
    by_class: list[float | None]
    mean: float | None = None
    """Over the classes but the background."""
    interval: Interval | None = None


def case_dice(cases: Sequence[ImageCounts], classes: int, background: int) -> CaseDice:
    """A class that is in neither a case's truth nor its prediction has no Dice there. 2-D images have none at all."""
    if not any(case.is_volume for case in cases):
        return CaseDice([None] * classes)

    by_name = sorted(cases, key=lambda case: case.name)
    groups = sum_by_group((case.group, case.fractions(CASE_DICE, range(classes))) for case in by_name)
    is_counted = np.arange(classes) != background

    def mean(totals: np.ndarray) -> np.ndarray:
        return class_mean(ratio(totals[:, 0], totals[:, 1])[:, is_counted])[:, None]

    totals = groups.sum(0)
    scores = [*ratio(*totals).tolist(), mean(totals[None]).item()]
    *by_class, overall = (None if np.isnan(score) else score for score in scores)
    (interval,) = intervals(groups, mean)
    return CaseDice(by_class, overall, interval)


class _Intervals(NamedTuple):
    class_iou: list[Interval | None]
    miou: Interval | None = None
    mean_dice: Interval | None = None
    accuracy: Interval | None = None
    groups: int | None = None


@dataclass
class ScoreAccumulator:
    """One confusion matrix, each image's counts, and a few previews."""

    target: Target
    """Of the labels."""
    images: list[ImageCounts] = field(default_factory=list)
    examples: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """By image: small layers `photo`, `truth` and `predicted`, and those of any objects."""

    def __post_init__(self) -> None:
        self.classes, self.matrix = self.target.classes, self.target.confusion_matrix()
        self.reliability = np.zeros((3, BINS))

    def add(self, other: "ScoreAccumulator") -> None:
        self.matrix.add_state(other.matrix.state_dict())
        self.reliability += other.reliability
        self.images += other.images
        self.examples |= other.examples
        if len(self.examples) > 2 * EXAMPLES:
            self._drop_middling_examples()

    def _drop_middling_examples(self) -> None:
        ranked = sorted((image.merit, image.name) for image in self.images if image.name in self.examples)
        for _, name in ranked[EXAMPLES:-EXAMPLES]:
            del self.examples[name]

    def gathered(self) -> "ScoreAccumulator":
        """Over all processes, each of which must call."""
        total = ScoreAccumulator(self.target)
        for of_process in gather(self):
            total.add(of_process)
        return total

    def by_image(self) -> ImageScores:
        images = sorted(self.images, key=lambda image: image.name)
        return ImageScores(classes=tuple(self.classes.names), images=tuple(images))

    def scores(self) -> Scores:
        metrics = self.matrix.compute(all_processes=False)
        bootstrap = self._intervals()
        cases = case_dice(self.images, len(self.classes), self.classes.background)
        pixels = metrics.target_area.tolist()
        iou, dice, precision, recall = metrics.iou, metrics.dice, metrics.precision, metrics.recall
        parts = [image.part_of for image in self.images if image.part_of]
        by_image = (
            None
            if parts
            else verdicts(self.images, self.classes.background, of_anomalies=are_anomalies(self.classes.names))
        )
        class_scores = tuple(
            ClassScore(
                name=item.name,
                value=item.value,
                iou=iou[index],
                dice=dice[index],
                pixels=pixels[index],
                interval=bootstrap.class_iou[index],
                boundaries=self._boundaries(index),
                case_dice=cases.by_class[index],
                precision=precision[index],
                recall=recall[index],
                missed_images=sum(bool(one.true[index] and not one.predicted[index]) for one in self.images),
                false_alarm_images=sum(bool(one.predicted[index] and not one.true[index]) for one in self.images),
            )
            for index, item in enumerate(self.classes.items)
        )
        return Scores(
            images=len(self.images) - len(parts) + len({part.scene for part in parts}),
            parts=len(parts),
            part_kind=parts[0].kind if parts else None,
            miou=metrics.miou,
            mean_dice=metrics.mean_dice,
            accuracy=metrics.accuracy,
            classes=class_scores,
            confusion=() if self.classes.overlap else tuple(map(tuple, metrics.counts.tolist())),
            unpredicted=tuple(metrics.unpredicted.tolist()),
            interval=bootstrap.miou,
            dice_interval=bootstrap.mean_dice,
            accuracy_interval=bootstrap.accuracy,
            case_dice=cases.mean,
            case_dice_interval=cases.interval,
            groups=bootstrap.groups,
            background=self._background(has_empty_images=by_image is not None),
            objects=object_scores(self.images),
            verdicts=by_image,
            calibration=calibration(self.reliability, self.images),
            unfamiliar=tuple(sorted(image.name for image in self.images if image.unfamiliar)),
            multi_label=self.classes.overlap,
        )

    def _background(self, *, has_empty_images: bool) -> str | None:
        index = self.classes.background if has_empty_images else self.classes.sure_background
        return None if index == IGNORE else self.classes.names[index]

    def _intervals(self) -> _Intervals:
        if not self.images:
            return _Intervals([None] * len(self.classes))
        groups = by_group(self.images)
        miou, mean_dice, accuracy, *by_class = intervals(groups, _all_scores)
        groups_with_class = (groups[:, 1] > 0).sum(0)
        by_class = [one if number > 1 else None for one, number in zip(by_class, groups_with_class, strict=True)]
        return _Intervals(by_class, miou=miou, mean_dice=mean_dice, accuracy=accuracy, groups=len(groups))

    def _boundaries(self, index: int) -> Boundaries | None:
        measured = [image.boundaries[index] for image in self.images if image.boundaries]
        return mean_boundaries(measured) if measured else None


def _all_scores(totals: np.ndarray) -> np.ndarray:
    """mIoU, mean Dice, accuracy, and then each class's IoU."""
    return np.concatenate([overall(totals), class_iou(totals)], -1)
