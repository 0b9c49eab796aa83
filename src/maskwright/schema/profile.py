"""What planning needs to know about the data."""

from dataclasses import dataclass, field
from typing import Literal

from maskwright.schema.volume import Shape3, VolumeSpec

Size = tuple[int, int]
"""Height and width."""
Imagery = Literal["map", "slide", "grey", "multi-band", "photo"]
"""A map is georeferenced, and a photo has three 8-bit bands that differ."""


@dataclass(frozen=True)
class VolumeProfile:
    spec: VolumeSpec
    shapes: tuple[Shape3, ...]
    """Of each training volume, as the model sees it."""
    validation_cases: int
    keeps_a_side: str | None
    """A class that nearly always lies to the same side of the middle, or of another class."""


@dataclass(frozen=True)
class Profile:
    sizes: tuple[Size, ...]
    """Of each training image."""
    validation_sizes: tuple[Size, ...]
    may_refit: bool
    """Whether the validation images were taken from the training images, and not set apart by the user."""
    fractions: tuple[float, ...]
    """By class: its fraction of the labelled training pixels."""
    thickness: tuple[float | None, ...]
    """By class: about how many pixels wide its regions are."""
    upright: float | None
    """How much the labels depend on the height in the image: near 0 for views from above or under a microscope.

    None if the images are too few to tell.
    """
    imagery: Imagery = "photo"
    bands: int = 3
    """That the files hold. All are read before some are chosen."""
    named_sides: tuple[str, str] | None = None
    """Two classes whose names differ only in left and right."""
    side_by_side: tuple[str, str] | None = None
    """Two numbered classes of like size, of which the same one is nearly always on the left."""
    stacked: tuple[str, str] | None = None
    """Two such classes, of which the same one is nearly always on top."""
    is_cut: bool = False
    """Whether the validation labels lie in the training images, as parts of scenes."""
    needs_refit: bool = False
    """Whether training lacks whole groups or parts, which may be unlike the rest."""
    is_sparse: bool = False
    """Whether the labels are strokes or sample patches, whose widths say nothing of the things that they lie on."""
    has_objects: bool = False
    """Whether the labels are separate objects."""
    is_for_anomalies: bool = False
    """Whether only good images are learned from."""
    unlabelled_pixels: int = 0
    """Of the images that `--unlabelled` adds."""
    volume: VolumeProfile | None = None
    """The images are then slices, or for a 3-D network all slices of a volume, one below the other."""
    level: tuple[float | None, float] | None = None
    """Of slides, the microns and the downsample. The images are then pieces of them at that level."""
    reasons: dict[str, str] = field(default_factory=dict)
    """For what was settled in order to measure the data, such as the spacing of voxels."""

    @property
    def sizes_for_refit(self) -> tuple[Size, ...]:
        """Of the images that a refit adds."""
        return () if self.is_cut else self.validation_sizes

    @property
    def values_per_pixel(self) -> int:
        """Its bands and its logits."""
        return self.bands + len(self.fractions)

    @property
    def cases(self) -> int:
        """The training images, or volumes."""
        return len(self.volume.shapes if self.volume else self.sizes)
