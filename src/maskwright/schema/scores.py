"""Scores as users get them."""

from maskwright.schema.classes import Value
from maskwright.schema.record import Record


class ClassScore(Record):
    name: str
    value: Value
    iou: float | None
    dice: float | None
    pixels: int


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
    split: str | None = None
    held_out: bool | None = None
    """Whether the scored model trained on none of these images, where that is known."""
    folds: tuple[float | None, ...] = ()
    """After cross-validation, the mIoU of each fold."""
    note: str = ""

    def __str__(self) -> str:
        def percent(score: float | None) -> str:
            return "-" if score is None else f"{100 * score:.1f}"

        width = max(5, *(len(item.name) for item in self.classes))
        rows = [f"{'class':{width}}  {'IoU':>5}  {'Dice':>5}  {'pixels':>13}"]
        rows += [f"{c.name:{width}}  {percent(c.iou):>5}  {percent(c.dice):>5}  {c.pixels:>13,}" for c in self.classes]
        where = f"{self.images} {self.split or ''} image{'s' * (self.images != 1)}".replace("  ", " ")
        rows.append(
            f"mIoU {percent(self.miou)}, mean Dice {percent(self.mean_dice)}, "
            f"pixel accuracy {percent(self.accuracy)} on {where}. {self.note}".rstrip()
        )
        if missed := sum(self.unpredicted):
            rows.append(
                f"{missed:,} labelled pixels were predicted as no class, and count as misses. "
                "If the images have no data there, give `score` the whole data set as TRUTH."
            )
        return "\n".join(rows)
