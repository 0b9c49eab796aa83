"""What planning needs to know about the data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    sizes: tuple[tuple[int, int], ...]
    """The height and width of each training image."""
    validation_sizes: tuple[tuple[int, int], ...]
    may_refit: bool
    """Whether the validation images were taken from the training images, and not set apart by the user."""
    shares: tuple[float, ...]
    """By class: its share of the labelled training pixels."""
    thickness: tuple[float | None, ...]
    upright: float
    """How much the labels depend on the height in the image: near 0 for views from above or under a microscope."""
