"""Volumes: their spacing, what a scan finds in them, and how a model sees them.

Axes are always in the order of an array: slices, rows, columns.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, TypeVar

import numpy as np
from pydantic import Field

from maskwright.errors import MaskwrightError
from maskwright.schema.record import Record

Shape3 = tuple[int, int, int]
Length = Annotated[float, Field(gt=0)]
Spacing = tuple[Length, Length, Length]
"""The size of a voxel in millimetres, where that is known."""
T = TypeVar("T")

_THICKER = 1.2
UNIT: Spacing = (1.0, 1.0, 1.0)
AIR = -800
"""In Hounsfield units. Nearly every CT has values below this, and no other kind of scan does."""
NEAR_CUBIC = 2.5
"""The longest side of such a voxel is at most this many times its shortest."""
NEIGHBOURS = 3
"""A model of slices sees each one between the two beside it."""


def show_spacing(spacing: Spacing) -> str:
    return " x ".join(f"{side:.3g}" for side in spacing)


class Scan(Record):
    """What is kept of a volume once it has been read. Its axes are reordered to run upward, backward and leftward."""

    shape: Shape3
    spacing: Spacing
    is_placed: bool
    is_measured: bool
    modality: str = ""
    patient: str = ""
    lows: tuple[float, ...] = ()
    """The low end of each band's values."""
    foreground: tuple[tuple[float, ...], ...] = ()
    """For each band, evenly spread quantiles of its values under the label."""
    across: tuple[tuple[int, float, float], ...] = ()
    """Each code of the label, with the mean and the deviation of its columns as fractions of the width."""
    warnings: tuple[str, ...] = ()
    """Where headers disagree, with the reading that was taken."""
    label_was_resampled: bool = False


def thick_axis(spacing: Spacing, times: float = _THICKER) -> int | None:
    return int(np.argmax(spacing)) if max(spacing) > times * min(spacing) else None


def with_first(sides: Sequence[T], axis: int) -> tuple[T, T, T]:
    first, second = (side for at, side in enumerate(sides) if at != axis)
    return sides[axis], first, second


def with_first_back(sides: Sequence[T], axis: int) -> tuple[T, T, T]:
    others = list(sides[1:])
    others.insert(axis, sides[0])
    return others[0], others[1], others[2]


def thick_axes_of(scans: Sequence[Scan]) -> tuple[int, ...]:
    """If most have thick slices: the axes that those lie across, the commonest first. Oblique slices vary in this."""
    axes = [thick_axis(scan.spacing, NEAR_CUBIC) for scan in scans if scan.is_measured]
    found = Counter(axis for axis in axes if axis is not None)
    return tuple(axis for axis, _ in found.most_common()) if 2 * found.total() > len(axes) else ()


def slice_axis_of(spacing: Spacing, thick_axes: Sequence[int]) -> int:
    own = thick_axis(spacing)
    return own if own is not None and own in thick_axes else next(iter(thick_axes), 0)


def usual_spacing(scans: Sequence[Scan]) -> Spacing:
    """The median of those that state theirs, with the thick axis first."""
    axes = thick_axes_of(scans)
    stated = [with_first(scan.spacing, slice_axis_of(scan.spacing, axes)) for scan in scans if scan.is_measured]
    slices, rows, columns = np.median(stated or [UNIT], axis=0).tolist()
    return slices, rows, columns


def parse_spacing(spacing: str | float | Sequence[float] | None) -> tuple[float, ...]:
    """The sides that `--spacing` gives: none, or one to three."""
    if spacing is None:
        return ()
    try:
        sides = tuple(map(float, spacing.split(",") if isinstance(spacing, str) else np.atleast_1d(spacing)))
    except ValueError:
        sides = ()
    if len(sides) not in (1, 2, 3) or not all(0 < side < math.inf for side in sides):
        raise MaskwrightError(
            "--spacing is a pixel's size, such as 0.5, or its height and width, such as 0.5,0.8. "
            "For a volume it is three sides in millimetres, from slice to slice first: 2,0.5,0.5."
        )
    return sides


def voxel_spacing(spacing: str | float | Sequence[float] | None) -> Spacing | None:
    """From a `--spacing` that can only be that of a volume."""
    sides = parse_spacing(spacing)
    if len(sides) in (1, 2):
        raise MaskwrightError(
            "--spacing is a voxel's three sides in millimetres, from slice to slice first: 2,0.5,0.5."
        )
    return (sides[0], sides[1], sides[2]) if sides else None


class Intensities(Record):
    """Values are clipped to `low` and `high`, and then standardised."""

    low: float
    high: float
    mean: float
    std: Length
    has_air: bool = False
    """Whether the training volumes had values as low as air's, by which a new one shows that it is on their scale."""


class VolumeSpec(Record):
    """How a volume is converted to the form that a model sees. There, the axis across its thick slices is first."""

    spacing: Spacing
    """It is resampled to this."""
    in_slices: bool = False
    """Whether a 2-D network takes the slices one by one. They then stay as far apart as they are."""
    thick_axes: tuple[Annotated[int, Field(ge=0, le=2)], ...] = ()
    """The axes across the training volumes' thick slices, the commonest first."""
    depth: Annotated[int, Field(ge=1, le=4096)] = 64
    """The slices in a tile of a 3-D network."""
    ct: tuple[Intensities | None, ...]
    """For each CT band, its clipping range, mean and standard deviation. None where each volume is z-scored alone."""
    usual_spacing: Spacing
    """Of the training volumes. It is assumed for a file that states none."""
    given_spacing: Spacing | None = None
    """From `--spacing`."""
    is_placed: bool = True
    """Whether the training volumes said which way they lie."""
    may_have_itk_spacing: bool = False
    """True up to format 2. A file gets ITK's spacing (1 mm for many multi-frame DICOMs) if the model trained on that."""

    @property
    def assumed_spacing(self) -> Spacing:
        """The usual one, in a volume's own order."""
        return with_first_back(self.usual_spacing, next(iter(self.thick_axes), 0))

    def spacing_of(self, scan: Scan) -> Spacing:
        return scan.spacing if scan.is_measured else self.assumed_spacing

    def slice_axis(self, spacing: Spacing) -> int:
        """A model of thick slices takes them as they were scanned, even across an axis that it has not met."""
        own = thick_axis(spacing, NEAR_CUBIC) if self.in_slices and self.thick_axes else None
        return slice_axis_of(spacing, self.thick_axes) if own is None else own

    def resampled_shape(self, shape: Shape3, spacing: Spacing) -> Shape3:
        """In the volume's own order."""
        axis = self.slice_axis(spacing)
        wanted = (spacing[axis], *self.spacing[1:]) if self.in_slices else self.spacing
        sides = np.multiply(shape, spacing) / with_first_back(wanted, axis)
        slices, rows, columns = (max(1, round(side)) for side in sides.tolist())
        return slices, rows, columns

    def prepared_shape(self, scan: Scan) -> Shape3:
        spacing = self.spacing_of(scan)
        return with_first(self.resampled_shape(scan.shape, spacing), self.slice_axis(spacing))
