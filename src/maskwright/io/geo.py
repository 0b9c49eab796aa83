"""Rasters on a map: whether two cover the same ground, and a mask's polygons and areas."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from maskwright.errors import FileError
from maskwright.io.gdal import gdal, window_transform
from maskwright.io.raster import Geo, Raster
from maskwright.io.volume import VolumeRaster
from maskwright.schema.classes import Classes
from maskwright.schema.splits import Footprint
from maskwright.schema.window import Window
from maskwright.support.codecs import histogram

MAX_SHIFT = 1.5
"""In pixels. Programs disagree by half a pixel about where a grid starts."""
_MAX_DATUM_SHIFT = 3.0
"""In metres. Editions of one datum, as in EPSG:3358 and EPSG:32119, differ by less, and files mix them up."""
LONGITUDE_LATITUDE = "EPSG:4326"
_LONGITUDE_LATITUDE_HEIGHT = "EPSG:4979"
_EARTH_CENTRED = "EPSG:4978"
_MAP_AREA_TOLERANCE = 0.01
"""A map's areas are taken as they are if they are this close to the ground's."""
_CUBIC_MILLIMETRES_IN_A_MILLILITRE = 1000
_POINTS_TO_TEST_MAP = 3
_POINTS_TO_INTERPOLATE = 32
"""Along each side of a window. A pixel's area changes slowly, so it is measured at these and interpolated."""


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
    is_same_grid = target.is_projected and np.abs(moved - points).max() < _MAX_DATUM_SHIFT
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


def _place_on_earth(mask: Raster) -> Geo | None:
    geo = mask.geo
    if geo and geo.transform and geo.crs and (geo.crs.is_geographic or geo.crs.is_projected):
        return geo
    return None


@contextmanager
def _reprojecting(mask: Raster) -> Iterator[None]:
    from rasterio._err import CPLE_BaseError

    try:
        yield
    except CPLE_BaseError:
        raise FileError(
            mask.path, "cannot be put in longitude and latitude. Reproject the image, or leave out --polygons."
        ) from None


def polygon_features(mask: Raster, classes: Classes, window: Window, indices: np.ndarray) -> Iterator[dict[str, Any]]:
    """GeoJSON in longitude and latitude, or in pixels if the mask has no CRS. Regions of "background" are left out."""
    is_traced = np.isin(range(len(classes) + 1), classes.shown(with_unnamed_zero=True))  # IGNORE picks the last.
    for geometry, index in traced(mask, window, indices, is_traced[indices]):
        item = classes.items[index]
        yield {"type": "Feature", "properties": {"class": item.name, "value": item.value}, "geometry": geometry}


def traced(mask: Raster, window: Window, values: np.ndarray, where: np.ndarray) -> list[tuple[dict[str, Any], int]]:
    """A polygon for each region of one value whose pixels share sides, with that value."""
    from rasterio import Affine, features, warp

    geo = _place_on_earth(mask)
    transform = window_transform(geo.transform if geo else Affine.identity(), window)
    with _reprojecting(mask), gdal():
        shapes = list(features.shapes(values, where, transform=transform))
        geometries = [geometry for geometry, _ in shapes]
        if geo and geometries:
            geometries = warp.transform_geom(geo.crs, LONGITUDE_LATITUDE, geometries)
    return [(geometry, int(value)) for geometry, (_, value) in zip(geometries, shapes, strict=True)]


class OnTheGround(NamedTuple):
    """For each of some points."""

    longitude: np.ndarray
    latitude: np.ndarray
    steps: np.ndarray
    """[points, 2, any]: one pixel down and one to the right, as vectors in metres."""


def on_the_ground(mask: Raster, rows: np.ndarray, columns: np.ndarray) -> OnTheGround | None:
    """None if the mask has no place on the Earth. Points count from the corners of pixels."""
    geo = _place_on_earth(mask)
    if geo is None or not len(rows):
        return None
    with suppress(FileError), _reprojecting(mask):
        if _uniform_pixel_area(geo, mask.whole) is None:
            steps = np.stack(_ground_steps(geo, rows, columns), 1)
        else:
            (a, b, _), (d, e, _) = np.reshape(geo.transform[:6], (2, 3)) * geo.crs.linear_units_factor[1]
            steps = np.broadcast_to([[b, e], [a, d]], (len(rows), 2, 2))
        return OnTheGround(*_longitude_latitude(geo, rows, columns), steps) if np.isfinite(steps).all() else None
    return None


def millilitres_of_voxel(image: Raster) -> float | None:
    if isinstance(image, VolumeRaster) and image.is_measured:
        return image.cubic_millimetres / _CUBIC_MILLIMETRES_IN_A_MILLILITRE
    return None


class ClassAreas(NamedTuple):
    pixels: np.ndarray
    """int64, by class."""
    sizes: np.ndarray | None
    """Square metres, if all of the mask has a place on the Earth. Millilitres, if it is a volume that has a spacing."""


class AreaCounter:
    """Sums each class's area over the windows of a mask."""

    def __init__(self, mask: Raster, num_classes: int) -> None:
        self._mask = mask
        self._geo = _place_on_earth(mask)
        # Bin 0 is for IGNORE, which is -1.
        self._pixels = np.zeros(num_classes + 1, np.int64)
        self._square_metres = np.zeros(num_classes + 1)
        self._pixel_area = None
        if self._geo:
            with self._forgetting_place_on_failure():
                self._pixel_area = _uniform_pixel_area(self._geo, mask.whole)

    @contextmanager
    def _forgetting_place_on_failure(self) -> Iterator[None]:
        """A mask that cannot be put on the Earth, such as one of Mars, still has its pixels counted."""
        try:
            with _reprojecting(self._mask):
                yield
        except FileError:
            self._geo = None

    def add(self, window: Window, indices: np.ndarray) -> None:
        bins = indices + 1
        present, counts = histogram(bins)
        self._pixels[present] += counts
        if self._geo and self._pixel_area is None:
            with self._forgetting_place_on_failure():
                coarse = _ground_areas(self._geo, window, _POINTS_TO_INTERPOLATE)
                pixel_areas = cv2.resize(coarse, (window.width, window.height))
                self._square_metres += np.bincount(bins.ravel(), pixel_areas.ravel(), len(self._square_metres))

    def areas(self) -> ClassAreas:
        pixels = self._pixels[1:]
        square_metres = self._square_metres[1:]
        if millilitres := millilitres_of_voxel(self._mask):
            return ClassAreas(pixels, pixels * millilitres)
        if self._geo is None or not np.isfinite(square_metres).all():
            return ClassAreas(pixels, None)
        if self._pixel_area is not None:
            return ClassAreas(pixels, pixels * self._pixel_area)
        return ClassAreas(pixels, square_metres)


def _uniform_pixel_area(geo: Geo, whole: Window) -> float | None:
    """One area for all pixels, if the map's is close to the ground's. It is in UTM, but not in Web Mercator."""
    if not geo.crs.is_projected:
        return None
    _, metres_per_unit = geo.crs.linear_units_factor
    map_area = abs(geo.transform.determinant) * metres_per_unit**2
    error = np.abs(_ground_areas(geo, whole, _POINTS_TO_TEST_MAP) / map_area - 1).max()
    return map_area if error <= _MAP_AREA_TOLERANCE else None


def _ground_areas(geo: Geo, window: Window, points: int) -> np.ndarray:
    """Square metres on the ellipsoid of one pixel, at the centres of `points` x `points` cells of the window."""
    down, across = (np.mgrid[:points, :points].reshape(2, -1) + 0.5) / points
    rows = window.top + down * window.height
    columns = window.left + across * window.width
    return np.linalg.norm(np.cross(*_ground_steps(geo, rows, columns)), axis=1).reshape(points, points)


def _ground_steps(geo: Geo, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    vertical = _earth_centred(geo, rows + 0.5, columns) - _earth_centred(geo, rows - 0.5, columns)
    horizontal = _earth_centred(geo, rows, columns + 0.5) - _earth_centred(geo, rows, columns - 0.5)
    return vertical, horizontal


def _longitude_latitude(geo: Geo, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from rasterio import warp

    x, y = np.reshape(geo.transform[:6], (2, 3)) @ [columns, rows, np.ones(len(rows))]
    with gdal():
        longitude, latitude = warp.transform(geo.crs, LONGITUDE_LATITUDE, x, y)
    return np.array(longitude), np.array(latitude)


def _earth_centred(geo: Geo, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """[points, 3], in metres from the Earth's centre."""
    from rasterio import warp

    longitude, latitude = _longitude_latitude(geo, rows, columns)
    with gdal():
        heights = np.zeros(len(rows))
        return np.array(warp.transform(_LONGITUDE_LATITUDE_HEIGHT, _EARTH_CENTRED, longitude, latitude, heights)).T
