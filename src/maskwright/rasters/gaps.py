"""Where an image has no data: by its nodata value, NaN, a mask band, or transparency."""

from collections.abc import Iterable

import numpy as np

from maskwright.rasters.base import Positions, Raster

_FLOAT_TOLERANCE = 4 * float(np.finfo(np.float32).eps)
"""Relative. GDAL allows this much, because the tag stores the value as decimal text."""
_END_OF_FLOATS = 1e38
ALSO_REAL_VALUES = (0, 255)
"""One band of a real pixel is often black or saturated. It is never -9999."""


def is_nodata(values: np.ndarray, nodata: float | None) -> np.ndarray:
    """Programs round the lowest float to -3.4e38, -3.40282e38 or -1.79e308 in the tag, and all mean the same."""
    if nodata is None:
        return np.zeros(values.shape, bool)
    if values.dtype.kind != "f":
        return values == nodata
    wanted = np.float64(nodata)
    if np.isnan(wanted):
        return np.isnan(values)
    if abs(wanted) > _END_OF_FLOATS:
        end = np.copysign(_END_OF_FLOATS, wanted)
        return values < end if wanted < 0 else values > end
    margin = _FLOAT_TOLERANCE * abs(wanted)
    return (values >= wanted - margin) & (values <= wanted + margin)


def nodata_of_bands(raster: Raster) -> tuple[float | None, ...]:
    return raster.band_nodata or (raster.nodata,) * raster.bands


def non_values(raster: Raster, pixels: np.ndarray) -> np.ndarray | None:
    """For each band of stored `pixels` [height, width, bands], where it contains no measurement, if it ever can."""
    gaps = ~np.isfinite(pixels) if pixels.dtype.kind == "f" else None
    markers = nodata_of_bands(raster)[: pixels.shape[2]]
    for band, nodata in enumerate(markers):
        if nodata is not None and nodata not in ALSO_REAL_VALUES:
            gaps = np.zeros(pixels.shape, bool) if gaps is None else gaps
            gaps[..., band] |= is_nodata(pixels[..., band], nodata)
    return gaps


def missing_by_value(raster: Raster, pixels: np.ndarray, positions: Positions) -> np.ndarray | None:
    """Where one of these bands of the stored `pixels` has no data.

    A nodata value of 0 or 255 counts only where all bands that have it hold it, chosen or not: pure red is no gap.
    """
    chosen = list(range(pixels.shape[2]) if positions is None else positions)
    gaps = []
    by_band = non_values(raster, pixels)
    if by_band is not None:
        gaps += [by_band[..., band] for band in chosen]
    markers = nodata_of_bands(raster)[: pixels.shape[2]]
    together = [band for band, nodata in enumerate(markers) if nodata in ALSO_REAL_VALUES]
    if set(together) & set(chosen):
        gaps.append(np.logical_and.reduce([pixels[..., band] == markers[band] for band in together]))
    return union(gaps)


def has_value(pixels: np.ndarray, values: Iterable[tuple[int, ...]]) -> np.ndarray | None:
    """Where `pixels` [height, width, bands] equal one of these levels or colours."""
    return union((pixels == value).all(2) for value in values)


def can_lack_data(raster: Raster) -> bool:
    has_nodata = any(nodata is not None for nodata in nodata_of_bands(raster))
    return has_nodata or raster.has_mask or raster.alpha or bool(raster.transparent) or raster.dtype.kind == "f"


def union(gaps: Iterable[np.ndarray | None]) -> np.ndarray | None:
    """None if no pixel is in any of them."""
    total = None
    for gap in gaps:
        if gap is not None and gap.any():
            total = gap if total is None else total | gap
    return total
