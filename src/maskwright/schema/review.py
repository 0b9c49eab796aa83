"""What `review` found."""

from maskwright.schema.record import Record


class Suspect(Record):
    image: str
    score: float
    """Higher is more likely wrong. It is no probability."""
    reason: str
    box: tuple[int, int, int, int] | None
    """Top, left, height and width of the largest region in doubt."""
    picture: str | None = None
    """Under the run's folder, for the first few."""


class Pick(Record):
    image: str
    score: float
    """The model's doubt, times how unlike the labelled images and the earlier picks it is."""
    picture: str | None = None


class Review(Record):
    """`review.json`. Both lists have the most urgent first."""

    suspects: tuple[Suspect, ...]
    label_next: tuple[Pick, ...] = ()
