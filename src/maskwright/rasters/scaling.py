"""The scale and offset that a GeoTIFF states for each band. Stored numbers mean the same only if these are the same."""

from collections.abc import Sequence

import numpy as np

from maskwright.rasters.base import Raster
from maskwright.schema.bands import Bands

PLAIN = (1.0, 0.0)
_TOLERANCE = 1e-5
"""Relative. One program writes 0.0001 where another writes 9.9999997e-05."""


def scaling_of(raster: Raster) -> np.ndarray | None:
    """Scale and offset [bands, 2], without alpha. None if the file has no way to state them."""
    if raster.scaling is None or raster.palette is not None:
        return None
    return np.array(raster.scaling[: raster.bands - raster.alpha], np.float64)


def check_scaling(found: np.ndarray | None, positions: Sequence[int], bands: Bands) -> None:
    """ValueError says how the chosen bands, which lie at `positions` in the file, are scaled otherwise."""
    if found is None or bands.scaling is None:
        return
    expected = np.array(bands.scaling or [PLAIN] * bands.count)
    stated, wanted = found[list(positions)], expected[list(bands.chosen)]
    differs = ~np.isclose(stated, wanted, rtol=_TOLERANCE, atol=0).all(1)
    if not differs.any():
        return
    first = int(differs.argmax())
    (scale, offset), (wanted_scale, wanted_offset) = stated[first], wanted[first]
    raise ValueError(
        f"has the scale {scale:g} and the offset {offset:g} in band {positions[first] + 1}, where {wanted_scale:g} "
        f"and {wanted_offset:g} are expected, so its numbers mean something else. Convert all images, those for "
        "training too, with `gdal_translate -unscale -ot Float32`. If a file has only lost its scale and offset, "
        "first put them back with `gdal_edit -scale S -offset O`."
    )
