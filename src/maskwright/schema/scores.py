"""Scores as users get them."""

from collections.abc import Iterator, Sequence

from maskwright.errors import count
from maskwright.schema.classes import Value
from maskwright.schema.record import Record

Interval = tuple[float, float]
LEAST_GROUPS = 5
"""With fewer distinct images there is no interval."""
ENOUGH_GROUPS = 30
"""With fewer, an interval holds the true score less often than it says."""


def percent(score: float | None) -> str:
    return "-" if score is None else f"{100 * score:.1f}"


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


class Scores(Record):
    """From one confusion matrix at the labels' own size. A class in neither truth nor prediction scores None."""

    images: int
    miou: float | None
    mean_dice: float | None
    accuracy: float | None
    classes: tuple[ClassScore, ...]
    confusion: tuple[tuple[int, ...], ...]
    """Rows are truth."""
    unpredicted: tuple[int, ...]
    """By true class: labelled pixels that were predicted as no class. They count as misses."""
    interval: Interval | None = None
    """Of `miou`, at 95%."""
    dice_interval: Interval | None = None
    accuracy_interval: Interval | None = None
    groups: int | None = None
    """The distinct images: copies of one picture count once."""
    split: str | None = None
    held_out: bool | None = None
    """Whether the scored model trained on none of these images, where that is known."""
    folds: tuple[float | None, ...] = ()
    """After cross-validation, the mIoU of each fold."""
    note: str = ""

    @property
    def caveat(self) -> str:
        if self.groups is None or self.groups >= ENOUGH_GROUPS:
            return ""
        few = f"Too few images ({self.groups} distinct)"
        if self.groups < LEAST_GROUPS:
            return f"{few} for an interval: other images may score very differently."
        return f"{few} for a firm interval: take it as a rough guide."

    def __str__(self) -> str:
        width = max(5, *(len(item.name) for item in self.classes))
        outlines = any(item.boundaries for item in self.classes)
        rows = [f"{'class':{width}}  {'IoU':>5}  {'Dice':>5}  {'pixels':>13}"]
        rows[0] += "  boundary IoU     HD95  surface Dice" * outlines
        for c in self.classes:
            rows.append(f"{c.name:{width}}  {percent(c.iou):>5}  {percent(c.dice):>5}  {c.pixels:>13,}")
            if own := c.boundaries:
                distance = "-" if own.hd95 is None else f"{own.hd95:.4g}"
                rows[-1] += f"  {percent(own.boundary_iou):>12}  {distance:>7}  {percent(own.surface_dice):>12}"
        where = count(self.images, f"{self.split or ''} image".strip())
        spread = " (95%: {} to {})".format(*map(percent, self.interval)) if self.interval else ""
        rows.append(
            f"mIoU {percent(self.miou)}{spread}, mean Dice {percent(self.mean_dice)}, "
            f"pixel accuracy {percent(self.accuracy)} on {where}. {self.note}".rstrip()
        )
        rows += filter(None, [self.caveat])
        if missed := sum(self.unpredicted):
            rows.append(
                f"{missed:,} labelled pixels were predicted as no class, and count as misses. "
                "If the images have no data there, give `score` the whole data set as TRUTH."
            )
        return "\n".join(rows)


class ImageCounts(Record):
    """One scored image, with its pixels by class."""

    name: str
    group: str
    digest: str
    right: tuple[int, ...]
    true: tuple[int, ...]
    predicted: tuple[int, ...]
    boundaries: tuple[Boundaries, ...] = ()

    @property
    def iou(self) -> list[float | None]:
        return [
            r / (t + p - r) if t + p else None for r, t, p in zip(self.right, self.true, self.predicted, strict=True)
        ]

    @property
    def miou(self) -> float | None:
        scored = [iou for iou in self.iou if iou is not None]
        return sum(scored) / len(scored) if scored else None

    @property
    def accuracy(self) -> float | None:
        return sum(self.right) / sum(self.true) if any(self.true) else None


class ImageScores(Record):
    """`images.json`: what `compare` and the report need of each scored image."""

    classes: tuple[str, ...]
    images: tuple[ImageCounts, ...]

    def table(self) -> Iterator[Sequence[object]]:
        """The rows of a CSV file. A score that is not defined is an empty cell."""
        outlines = list(Boundaries.model_fields) if any(image.boundaries for image in self.images) else []
        columns = (f"{kind} {name}" for kind in ("iou", "dice", *outlines) for name in self.classes)
        yield "image", "miou", "accuracy", "pixels", *columns
        for image in self.images:
            dice = (None if iou is None else 2 * iou / (1 + iou) for iou in image.iou)
            rest = (getattr(own, kind) for kind in outlines for own in image.boundaries)
            yield image.name, image.miou, image.accuracy, sum(image.true), *image.iou, *dice, *rest
