"""Whether two rasters cover the same ground."""

import re
from functools import cache
from typing import Any

import numpy as np

from maskwright.rasters.base import Geo, Raster
from maskwright.rasters.gdal_files import gdal
from maskwright.schema.traces import Footprint

MOST_SHIFT = 1.5
"""In pixels. Programs disagree by half a pixel about where a grid starts."""
_MOST_DATUM_SHIFT = 3.0
"""In metres. Editions of one datum, as in EPSG:3358 and EPSG:32119, differ by less, and files mix them up."""


def corners(raster: Raster) -> np.ndarray:
    """Columns and rows [2, 4], clockwise from the top left."""
    return np.array([[0, raster.width, raster.width, 0], [0, 0, raster.height, raster.height]], np.float64)


def corners_on(image: Raster, other: Raster) -> np.ndarray | None:
    """The corners of `other` in the pixels of `image`. None unless both have a place on the map."""
    if image.geo is None or other.geo is None or bool(image.geo.gcps) != bool(other.geo.gcps):
        return None
    image_to_map, other_to_map = _to_map(image, image.geo), _to_map(other, other.geo)
    if image_to_map is None or other_to_map is None:
        return None
    on_map = other_to_map[:, :2] @ corners(other) + other_to_map[:, 2:]
    on_map = _in_crs(on_map, other.geo.crs, image.geo.crs)
    return np.linalg.solve(image_to_map[:, :2], on_map - image_to_map[:, 2:])


def shift_on_map(image: Raster, other: Raster) -> float:
    """How many of the image's pixels lie between its corners and the other's. 0 unless both have a place."""
    found = corners_on(image, other)
    return 0.0 if found is None else float(np.abs(found - corners(image)).max())


def crs_remark(image: Raster, other: Raster) -> str:
    """For a message about a shift: both CRSs, if they differ."""
    if not (image.geo and image.geo.crs and other.geo and other.geo.crs) or image.geo.crs == other.geo.crs:
        return ""
    return f" (it is in {_crs_name(other.geo.crs)}, and that in {_crs_name(image.geo.crs)})"


def _crs_name(crs: Any) -> str:
    authority = crs.to_authority()
    return ":".join(authority) if authority else "a CRS of its own"


def _to_map(raster: Raster, geo: Geo) -> np.ndarray | None:
    """The matrix [2, 3] from pixels to the map. Without a CRS, one that only flips the pixels is no place."""
    transform = geo.transform
    if geo.gcps:
        with gdal() as rasterio:
            transform = rasterio.transform.from_gcps(geo.gcps)
    if transform is None or transform.is_degenerate:
        return None
    matrix = np.reshape(transform[:6], (2, 3))
    counts_pixels = abs(transform.a) == 1 and np.abs(matrix[:, 2]).max() <= max(raster.height, raster.width)
    return None if counts_pixels and not geo.crs else matrix


def _in_crs(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """Where there is no way from one CRS to the other, as from a local one, only the numbers can be compared."""
    if not source or not target or source == target:
        return points
    from rasterio.warp import transform

    try:
        with gdal():
            moved = np.array(transform(source, target, *points))
    except Exception:  # PROJ's errors have no public type.
        return points
    is_same_grid = target.is_projected and np.abs(moved - points).max() < _MOST_DATUM_SHIFT
    return points if is_same_grid or not np.isfinite(moved).all() else moved


def footprint_of(raster: Raster) -> Footprint | None:
    matrix = _to_map(raster, raster.geo) if raster.geo else None
    if raster.geo is None or matrix is None:
        return None
    crs = raster.geo.crs.to_string() if raster.geo.crs else ""
    return Footprint(crs, tuple((matrix * [raster.width, raster.height, 1]).ravel().tolist()))


def moved_between(points: np.ndarray, source: str, target: str) -> np.ndarray:
    """Points [2, n] from the CRS of one Footprint to that of another."""
    if not source or not target or source == target:
        return points
    return _in_crs(points, parse_crs(source), parse_crs(target))


@cache
def parse_crs(crs: str) -> Any:
    """Only as a code or as WKT: for other text, GDAL would open a path or an address."""
    from rasterio.crs import CRS

    code = re.fullmatch(r"([A-Z_0-9]+):(\w+)", crs)
    return CRS.from_authority(*code.groups()) if code else CRS.from_wkt(crs)
