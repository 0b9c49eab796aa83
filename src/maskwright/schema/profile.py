"""What planning needs to know about the data."""

from dataclasses import dataclass

Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class Profile:
    sizes: tuple[Size, ...]
    """Of each training image."""
    validation_sizes: tuple[Size, ...]
    may_refit: bool
    """Whether the validation images were taken from the training images, and not set apart by the user."""
    shares: tuple[float, ...]
    """By class: its share of the labelled training pixels."""
    thickness: tuple[float | None, ...]
    """By class: about how many pixels wide its regions are."""
    upright: float
    """How much the labels depend on the height in the image: near 0 for views from above or under a microscope."""
