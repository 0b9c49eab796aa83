"""Counts over scored images, and the scores from them."""

from dataclasses import dataclass, field

import numpy as np

from maskwright import kit
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.scores import Boundaries, ClassScore, ImageCounts, ImageScores, Interval, Scores
from maskwright.scoring.boundaries import mean_boundaries
from maskwright.scoring.intervals import by_group, class_iou, intervals, overall

EXAMPLES = 6
"""Pictures are kept for this many of the best images, and as many of the worst."""


def new_matrix(classes: Classes) -> kit.ConfusionMatrix:
    return kit.ConfusionMatrix(len(classes), ignore_index=IGNORE)


@dataclass
class ScoreAccumulator:
    classes: Classes
    images: list[ImageCounts] = field(default_factory=list)
    examples: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """By image: small layers `photo`, `truth` and `predicted`."""

    def __post_init__(self) -> None:
        self.matrix = new_matrix(self.classes)

    def add(self, other: "ScoreAccumulator") -> None:
        self.matrix.add_state(other.matrix.state_dict())
        self.images += other.images
        self.examples |= other.examples
        if len(self.examples) > 2 * EXAMPLES:
            ranked = sorted((image.miou or 0, image.name) for image in self.images if image.name in self.examples)
            for _, name in ranked[EXAMPLES:-EXAMPLES]:
                del self.examples[name]

    def gathered(self) -> "ScoreAccumulator":
        """Over all processes, each of which must call."""
        total = ScoreAccumulator(self.classes)
        for part in kit.gather(self):
            total.add(part)
        return total

    def by_image(self) -> ImageScores:
        return ImageScores(
            classes=tuple(self.classes.names), images=tuple(sorted(self.images, key=lambda own: own.name))
        )

    def scores(self) -> Scores:
        metrics, number = self.matrix.compute(all_processes=False), len(self.classes)
        spans: list[Interval | None] = [None] * (3 + number)
        if len(groups := by_group(self.images)):
            spans = intervals(groups[:, 0], lambda totals: np.concatenate([overall(totals), class_iou(totals)], -1))
        outlines: list[Boundaries | None] = [
            mean_boundaries(each) for each in zip(*(image.boundaries for image in self.images), strict=True)
        ]
        by_class = zip(
            self.classes.items,
            metrics.iou,
            metrics.dice,
            metrics.target_area.tolist(),
            spans[3:],
            outlines or [None] * number,
            strict=True,
        )
        return Scores(
            images=len(self.images),
            miou=metrics.miou,
            mean_dice=metrics.mean_dice,
            accuracy=metrics.accuracy,
            classes=tuple(
                ClassScore(name=c.name, value=c.value, iou=iou, dice=dice, pixels=n, interval=span, boundaries=outline)
                for c, iou, dice, n, span, outline in by_class
            ),
            confusion=tuple(map(tuple, metrics.counts.tolist())),
            unpredicted=tuple(metrics.unpredicted.tolist()),
            interval=spans[0],
            dice_interval=spans[1],
            accuracy_interval=spans[2],
            groups=len(groups) or None,
        )
