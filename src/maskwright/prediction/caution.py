"""The settings of post-processing."""

from dataclasses import dataclass
from numbers import Integral, Real

from maskwright.errors import MaskwrightError
from maskwright.schema.classes import IGNORE, Classes


@dataclass(frozen=True)
class Caution:
    """`--threshold` and `--min-size`: how much it takes for a pixel to leave the background."""

    threshold: float | None = None
    """None takes the likeliest class."""
    min_size: int = 0

    def __post_init__(self) -> None:
        threshold, min_size = self.threshold, self.min_size
        if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise MaskwrightError(f"--threshold is a probability from 0 to 1, such as 0.9, and not {threshold!r}.")
        if not isinstance(min_size, Integral) or min_size < 0:
            raise MaskwrightError(f"--min-size is a whole number of pixels, such as 20, and not {min_size!r}.")

    def __str__(self) -> str:
        """As flags. It is empty if none is set."""
        flags = [f"--threshold {self.threshold}"] if self.threshold is not None else []
        if self.min_size > 1:
            flags.append(f"--min-size {self.min_size}")
        return " ".join(flags)

    def check(self, classes: Classes) -> None:
        if str(self) and classes.background == IGNORE:
            raise MaskwrightError(
                f"{self} needs a background, and this model has no class of that name or with the value 0. "
                "Leave it out, or name one `background` with --classes and train again."
            )
