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
    case_dice: float | None = None
    """For volumes: the mean of each one's own Dice, over those that have the class or are predicted to."""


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
    case_dice: float | None = None
    """For volumes: the mean of the classes' `case_dice`, without the background."""
    case_dice_interval: Interval | None = None
    groups: int | None = None
    """The distinct images: copies of one picture count once."""
    split: str | None = None
    held_out: bool | None = None
    """Whether the scored model trained on none of these images, where that is known."""
    folds: tuple[float | None, ...] = ()
    """After cross-validation, the mIoU of each fold."""
    note: str = ""

    @property
    def of_volumes(self) -> bool:
        return any(item.case_dice is not None for item in self.classes)

    @property
    def caveat(self) -> str:
        if self.groups is None or self.groups >= ENOUGH_GROUPS:
            return ""
        few = f"Too few {'patients' if self.of_volumes else 'images'} ({self.groups} distinct)"
        if self.groups < LEAST_GROUPS:
            return f"{few} for an interval: other images may score very differently."
        return f"{few} for a firm interval: take it as a rough guide."

    def __str__(self) -> str:
        lines = [*self._class_table(), self._summary()]
        if self.caveat:
            lines.append(self.caveat)
        if any(self.unpredicted):
            lines.append(
                f"{sum(self.unpredicted):,} labelled pixels were predicted as no class, and count as misses. "
                "If the images have no data there, give `score` the whole data set as TRUTH."
            )
        return "\n".join(lines)

    def _class_table(self) -> list[str]:
        width = max(len("class"), *(len(item.name) for item in self.classes))
        header = f"{'class':{width}}  {'IoU':>5}  {'Dice':>5}  {'voxels' if self.of_volumes else 'pixels':>13}"
        if self.of_volumes:
            header += f"  {'case Dice':>9}"
        if any(item.boundaries for item in self.classes):
            header += f"  {'boundary IoU':>12}  {'HD95':>7}  {'surface Dice':>12}"
        lines = [header]
        for item in self.classes:
            line = f"{item.name:{width}}  {percent(item.iou):>5}  {percent(item.dice):>5}  {item.pixels:>13,}"
            if self.of_volumes:
                line += f"  {percent(item.case_dice):>9}"
            if item.boundaries:
                line += _boundary_columns(item.boundaries)
            lines.append(line)
        return lines

    def _summary(self) -> str:
        miou = _with_interval(self.miou, self.interval)
        images = count(self.images, f"{self.split or ''} {'volume' if self.of_volumes else 'image'}".strip())
        if self.of_volumes:
            case_dice = _with_interval(self.case_dice, self.case_dice_interval)
            return f"Case Dice {case_dice}, mIoU {miou} on {images}. {self.note}".rstrip()
        others = f"mean Dice {percent(self.mean_dice)}, pixel accuracy {percent(self.accuracy)}"
        return f"mIoU {miou}, {others} on {images}. {self.note}".rstrip()


def _with_interval(score: float | None, interval: Interval | None) -> str:
    if interval is None:
        return percent(score)
    low, high = interval
    return f"{percent(score)} (95%: {percent(low)} to {percent(high)})"


def _boundary_columns(scores: Boundaries) -> str:
    hd95 = "-" if scores.hd95 is None else f"{scores.hd95:.4g}"
    return f"  {percent(scores.boundary_iou):>12}  {hd95:>7}  {percent(scores.surface_dice):>12}"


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
        return sum(self.right) / sum(self.true) if any(self.true) else None


class ImageScores(Record):
    """`images.json`: what `compare` and the report need of each scored image."""

    classes: tuple[str, ...]
    images: tuple[ImageCounts, ...]

    def table(self) -> Iterator[Sequence[object]]:
        """The rows of a CSV file. A score that is not defined is an empty cell."""
        has_boundaries = any(image.boundaries for image in self.images)
        boundary_metrics = list(Boundaries.model_fields) if has_boundaries else []
        columns = [f"{metric} {name}" for metric in ("iou", "dice", *boundary_metrics) for name in self.classes]
        yield "image", "miou", "accuracy", "pixels", *columns
        for image in self.images:
            boundaries = [getattr(scores, metric) for metric in boundary_metrics for scores in image.boundaries]
            yield image.name, image.miou, image.accuracy, sum(image.true), *image.iou, *image.dice, *boundaries
