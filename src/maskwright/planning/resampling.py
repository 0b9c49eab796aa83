"""How a model sees volumes: in 3-D or in slices, at which spacing, and standardised in which way."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from pydantic import ValidationError

from maskwright.planning.draft import Reasons
from maskwright.schema.catalog import Catalog
from maskwright.schema.request import Request
from maskwright.schema.volume import (
    AIR,
    NEAR_CUBIC,
    Intensities,
    Scan,
    Spacing,
    VolumeSpec,
    show_spacing,
    thick_axes_of,
    usual_spacing,
)

_VOXELS_PER_SECOND = 2_800
_PIXELS_PER_SECOND = 170
"""Of the budget on a laptop: how large a volume, or a slice, can be learned in that time."""
_VOXELS_IN_ANY_TIME = 650_000
"""Both come to about twenty patches. A patch that shows less takes other tissue for the organs."""
_LEAST_WIDTH = 5
"""In voxels, of the thinnest class, when they are made larger."""
_WORTH_RESAMPLING = 1.15
_CLIPPED_PERCENT = 0.5
_LEAST_CT_DEVIATION = 20.0
_CT_REACH = 3
"""Deviations on either side of the mean that are never clipped."""
_WHOLE_CT_RANGE = Intensities(low=-1000, high=1000, mean=0, std=500)
_PREFIX = "model.volume."


def choose_resampling(
    catalog: Catalog, request: Request, *, in_3d: bool | None, seconds: float
) -> tuple[VolumeSpec, Reasons]:
    """`in_3d` is None unless the request names a model. `seconds` is what a laptop would need for the same work."""
    scans = [sample.scan for sample in catalog.split("train") if sample.scan]
    usual = usual_spacing(scans)
    as_scanned = VolumeSpec(
        spacing=usual,
        thick_axes=thick_axes_of(scans),
        ct=tuple(_ct_range(scans, band) if band in catalog.ct_bands else None for band in catalog.bands.chosen),
        usual_spacing=usual,
        given_spacing=catalog.options.spacing,
        is_placed=2 * sum(scan.is_placed for scan in scans) > len(scans),
    )
    extent = np.median([as_scanned.prepared_shape(scan) for scan in scans], axis=0) * usual
    widest = _thinnest_class(catalog, usual) / _LEAST_WIDTH

    spacing = _coarsened(usual, extent, range(3), max(_VOXELS_PER_SECOND * seconds, _VOXELS_IN_ANY_TIME), widest)
    if in_3d is None:
        in_3d = max(spacing) <= NEAR_CUBIC * min(spacing)
    if not in_3d:
        spacing = _coarsened(usual, extent, (1, 2), _PIXELS_PER_SECOND * seconds, widest)

    spec = as_scanned.replace(spacing=spacing, in_slices=not in_3d)
    changes = request.changes_under(_PREFIX)
    with suppress(ValidationError):  # Plan.override says what is wrong.
        spec = spec.replace(**changes)
    return spec, {} if "spacing" in changes else {"spacing": _spacing_reason(spec)}


def _thinnest_class(catalog: Catalog, usual: Spacing) -> float:
    """In millimetres."""
    widths = [width for width in catalog.thickness if width]
    return min(widths, default=math.inf) * min(usual)


def _coarsened(usual: Spacing, extent: np.ndarray, axes: Sequence[int], most: float, widest: float) -> Spacing:
    """The finest of these axes grow together, until they have at most so many voxels or are as wide as they may be."""
    spacing, axes = np.array(usual), list(axes)
    finest = least = spacing[axes].min()
    while np.prod(extent[axes] / spacing[axes].clip(min=least)) > most and least * 2 ** (1 / 8) <= widest:
        least *= 2 ** (1 / 8)
    if least >= _WORTH_RESAMPLING * finest:
        spacing[axes] = spacing[axes].clip(min=float(f"{least:.3g}"))
    slices, rows, columns = spacing.tolist()
    return slices, rows, columns


def _ct_range(scans: Sequence[Scan], band: int) -> Intensities:
    """Each volume counts alike."""
    values = np.ravel([scan.foreground[band] for scan in scans if scan.foreground])
    if not len(values):
        return _WHOLE_CT_RANGE
    low, high = np.percentile(values, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT])
    mean, std = float(values.clip(low, high).mean()), float(values.clip(low, high).std())
    # What lies around a uniform class must stay apart from it.
    std = max(std, _LEAST_CT_DEVIATION)
    return Intensities(
        low=min(low, mean - _CT_REACH * std),
        high=max(high, mean + _CT_REACH * std),
        mean=mean,
        std=std,
        has_air=bool(np.median([scan.lows[band] for scan in scans]) <= AIR),
    )


def _spacing_reason(spec: VolumeSpec) -> str:
    if spec.spacing == spec.usual_spacing:
        return f"volumes are resampled to the usual voxel of this data, {show_spacing(spec.spacing)} mm."
    return (
        f"volumes are resampled to voxels of {show_spacing(spec.spacing)} mm, so that there is time to learn them. "
        f"A longer --time would keep more of the usual {show_spacing(spec.usual_spacing)} mm."
    )
