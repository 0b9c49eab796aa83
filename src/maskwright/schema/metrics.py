"""The names of the overall metrics, which one fits a task, and how one is printed."""

from typing import NamedTuple

Interval = tuple[float, float]
MIN_GROUPS = 5
"""With fewer distinct images there is no interval."""
ENOUGH_GROUPS = 30
"""With fewer, an interval holds the true score less often than it says."""
MIOU, FOREGROUND_IOU, CASE_DICE, OBJECT_F1 = "mIoU", "foreground IoU", "case Dice", "object F1"
AUROC, MISS_RATE, FALSE_ALARM_RATE = "image AUROC", "miss rate", "false alarm rate"
ERROR_RATES = (MISS_RATE, FALSE_ALARM_RATE)
"""The metrics of which less is better."""


def overlap_metric(classes: int, foreground: int, *, of_volumes: bool) -> str:
    """The metric of masks that leads, for so many classes, of which `foreground` are no background."""
    return CASE_DICE if of_volumes else FOREGROUND_IOU if (classes, foreground) == (2, 1) else MIOU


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
