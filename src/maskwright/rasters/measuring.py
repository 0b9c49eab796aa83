"""A written mask as polygons, and as areas."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from maskwright.errors import FileError
from maskwright.rasters.labels import read_indices
from maskwright.rasters.raster import Geo, Raster, gdal
from maskwright.schema.classes import Classes, is_background
from maskwright.schema.window import Window, blocks
from maskwright.support.files import atomic
from maskwright.support.runlength import histogram

_POLYGON_BLOCK = 4096
_EARTH_CENTRED = "EPSG:4978"
_TRUE_ENOUGH = 0.01


def _on_earth(geo: Geo | None) -> bool:
    return bool(geo and geo.transform and geo.crs and (geo.crs.is_geographic or geo.crs.is_projected))


@contextmanager
def _placing(mask: Raster) -> Iterator[None]:
    from rasterio._err import CPLE_BaseError

    try:
        yield
    except CPLE_BaseError:
        raise FileError(
            mask.path, "cannot be put in longitude and latitude. Reproject the image, or leave out --polygons."
        ) from None


def write_polygons(path: Path, mask: Raster, classes: Classes) -> None:
    """GeoJSON in longitude and latitude, or in pixels if the mask has no CRS. Regions of "background" are left out."""
    with _placing(mask), atomic(path, durable=False) as temporary, temporary.open("w", encoding="utf-8") as stream:
        stream.write('{"type": "FeatureCollection", "features": [')
        for number, feature in enumerate(_features(mask, classes.as_written())):
            stream.write(("," if number else "") + "\n" + json.dumps(feature))
        stream.write("\n]}\n")


def _features(mask: Raster, classes: Classes) -> Iterator[dict[str, Any]]:
    from rasterio import Affine, features, warp, windows

    geo = mask.geo if _on_earth(mask.geo) else None
    wanted = np.array([*(not is_background(name) for name in classes.names), False])
    for window in blocks(mask.height, mask.width, _POLYGON_BLOCK):
        indices = read_indices(mask, classes, window)
        transform = windows.transform(
            windows.Window.from_slices(*window.slices), geo.transform if geo else Affine.identity()
        )
        with gdal():
            found = list(features.shapes(indices, wanted[indices], transform=transform))
            geometries = [geometry for geometry, _ in found]
            if geo and geometries:
                geometries = warp.transform_geom(geo.crs, "EPSG:4326", geometries)
        for geometry, (_, index) in zip(geometries, found, strict=True):
            item = classes.items[int(index)]
            yield {"type": "Feature", "properties": {"class": item.name, "value": item.value}, "geometry": geometry}


def _ground_areas(geo: Geo, window: Window, points: int) -> np.ndarray:
    """Square metres on the ellipsoid of one pixel, at the centres of `points` x `points` cells of the window."""
    from rasterio import warp

    rows, columns = (np.mgrid[:points, :points].reshape(2, -1) + 0.5) / points
    rows, columns = window.top + rows * window.height, window.left + columns * window.width

    def place(down: float, across: float) -> np.ndarray:
        x, y = np.reshape(geo.transform[:6], (2, 3)) @ [columns + across, rows + down, np.ones(len(rows))]
        with gdal():
            longitude, latitude = warp.transform(geo.crs, "EPSG:4326", x, y)
            return np.array(warp.transform("EPSG:4979", _EARTH_CENTRED, longitude, latitude, np.zeros(len(x)))).T

    sides = np.cross(place(0.5, 0) - place(-0.5, 0), place(0, 0.5) - place(0, -0.5))
    return np.linalg.norm(sides, axis=1).reshape(points, points)


def _pixel_area(mask: Raster) -> float | None:
    """One area for all pixels, if the map's is within 1% of the ground's. It is in UTM, but not in Web Mercator."""
    assert mask.geo is not None
    if not mask.geo.crs.is_projected:
        return None
    area = abs(mask.geo.transform.determinant) * mask.geo.crs.linear_units_factor[1] ** 2
    return area if np.abs(_ground_areas(mask.geo, mask.whole, 3) / area - 1).max() <= _TRUE_ENOUGH else None


def class_areas(mask: Raster, classes: Classes) -> tuple[np.ndarray, np.ndarray | None]:
    """By class: int64 pixels, and square metres if all of the mask has a place on the Earth."""
    classes = classes.as_written()
    with suppress(FileError), _placing(mask):
        if _on_earth(mask.geo):
            return _areas(mask, classes, mask.geo)
    return _areas(mask, classes, None)


def _areas(mask: Raster, classes: Classes, geo: Geo | None) -> tuple[np.ndarray, np.ndarray | None]:
    each = _pixel_area(mask) if geo else None
    pixels, metres = np.zeros(len(classes) + 1, np.int64), np.zeros(len(classes) + 1)
    for window in blocks(mask.height, mask.width, 1024):
        indices = read_indices(mask, classes, window) + 1
        values, counts = histogram(indices)
        pixels[values] += counts
        if geo and each is None:
            areas = cv2.resize(_ground_areas(geo, window, 32), (window.width, window.height))
            metres += np.bincount(indices.ravel(), areas.ravel(), len(metres))
    known = geo and np.isfinite(metres[1:]).all()
    return pixels[1:], (metres if each is None else pixels * each)[1:] if known else None
