"""The features of vector files, and their place on an image. They are in any CRS, or in pixels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import shapely

from maskwright.data.formats import geometry as outlines
from maskwright.data.formats.base import Row, small_over_large
from maskwright.errors import FileError
from maskwright.io.gdal import gdal
from maskwright.io.geo import LONGITUDE_LATITUDE, parse_crs
from maskwright.io.raster import Raster
from maskwright.schema.sample import Label, Shape

_MIN_CORNERS = 3

Geometry = dict[str, Any]
"""As in GeoJSON."""


class Layer(NamedTuple):
    """What every vector format is read as."""

    name: str
    crs: str | None
    """A code such as `EPSG:32633`, or WKT."""
    geometries: list[Geometry | None]
    rows: list[Row]
    from_qupath: bool = False


class Frame(NamedTuple):
    """What a layer's coordinates mean."""

    crs: str | None
    may_be_degrees: bool


@dataclass(frozen=True, slots=True)
class Feature:
    """A shape's data until `fit_to_image` makes it drawable."""

    geometry: Geometry
    frame: Frame
    bounds: tuple[float, ...]


def drawable_parts(geometry: Geometry | None) -> Iterator[Geometry]:
    """The geometry, or the members of a collection: without heights, with closed rings, and none that is empty."""
    if not geometry:
        return
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from drawable_parts(member)
        return
    members = _flat(geometry["coordinates"])
    if not kind.startswith("Multi"):
        members = [members]
    kind = kind.removeprefix("Multi")
    if kind == "Polygon":
        members = [_closed(rings) for rings in members if rings and len(rings[0]) >= _MIN_CORNERS]
    elif kind == "LineString":
        members = [line for line in members if len(line) > 1]
    elif kind == "Point":
        members = [point for point in members if point]
    else:
        raise ValueError(f"the geometry type {kind!r} is not known")
    if members:
        yield {"type": f"Multi{kind}", "coordinates": members}


def _flat(coordinates: Any) -> list[Any]:
    if coordinates and not isinstance(coordinates[0], list):
        x, y, *_ = coordinates
        return [float(x), float(y)]
    return [_flat(part) for part in coordinates]


def _closed(rings: list[Any]) -> list[Any]:
    closed = (ring if ring[0] == ring[-1] else [*ring, ring[0]] for ring in rings if len(ring) >= _MIN_CORNERS)
    # rasterio passes over a ring of three points, and with it over every other part of the feature.
    return [ring if len(ring) > _MIN_CORNERS else [*ring, ring[0]] for ring in closed]


def bounds_of(geometry: Geometry) -> tuple[float, ...]:
    points = np.array(_points(geometry["coordinates"]), np.float64)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a finite number")
    return _bounds(points)


def _points(coordinates: Any) -> list[Any]:
    if coordinates and not isinstance(coordinates[0], list):
        return [coordinates]
    return [point for part in coordinates for point in _points(part)]


def _bounds(points: np.ndarray) -> tuple[float, ...]:
    return (*points.min(axis=0), *points.max(axis=0))


def may_be_degrees(boxes: np.ndarray) -> bool:
    """A file that names no CRS is in degrees if it can be, as at (15, 45). At (500000, 0) it is in the image's CRS."""
    return bool((np.abs(boxes) <= [180, 90, 180, 90]).all())


def has_map_features(label: Label) -> bool:
    """Whether the label holds features that are not yet fitted to an image."""
    return isinstance(label.shapes[0].data, Feature) if label.shapes else False


def fit_to_image(label: Label, image: Raster) -> Label:
    """The features that may touch `image`, in its own coordinates, and small over large. Each may have its own CRS."""
    if not label.shapes or not has_map_features(label):
        return replace(label, shapes=())
    by_frame: dict[Frame, list[Shape]] = defaultdict(list)
    for shape in label.shapes:
        by_frame[shape.data.frame].append(shape)
    fitted = []
    for frame, shapes in by_frame.items():
        boxes = np.array([shape.data.bounds for shape in shapes])
        _check_image_has_a_place(frame, boxes, label, image)
        fitted += _moved(shapes, boxes, frame, image)
    return replace(label, shapes=small_over_large((shape, shapely.geometry.shape(shape.data).area) for shape in fitted))


def _check_image_has_a_place(frame: Frame, boxes: np.ndarray, label: Label, image: Raster) -> None:
    """Features on the map must never be drawn as if their coordinates were pixels."""
    if image.geo and image.geo.transform:
        return
    name = image.path.name
    if image.geo and image.geo.gcps and (frame.crs or frame.may_be_degrees):
        cause = f"is on the map, but {name} has only control points. Warp it to a map grid first, as gdalwarp does."
        raise FileError(label.path, cause)
    if frame.crs:
        crs = "a CRS" if "[" in frame.crs else frame.crs
        raise FileError(label.path, f"is in {crs}, but {name} has no map transform. Georeference it.")
    extent = np.ptp(boxes.reshape(-1, 2), axis=0).max()
    if frame.may_be_degrees and 0 < extent <= 1:
        cause = f"would cover one pixel at most, so it seems to be in degrees, but {name} has no map transform."
        raise FileError(label.path, f"{cause} Georeference it.")


def _moved(shapes: list[Shape], boxes: np.ndarray, frame: Frame, image: Raster) -> list[Shape]:
    named = frame.crs or (LONGITUDE_LATITUDE if frame.may_be_degrees else None)
    image_crs = image.geo.crs if image.geo else None
    footprint = _footprint(image)
    with gdal():
        from rasterio.warp import transform_bounds, transform_geom

        label_crs = parse_crs(named) if named and image_crs else image_crs
        if label_crs != image_crs:
            footprint = transform_bounds(image_crs, label_crs, *footprint)
        shapes = [shapes[index] for index in np.flatnonzero(_touching(boxes, footprint))]
        geometries = [shape.data.geometry | ({} if image.geo else {"bbox": shape.data.bounds}) for shape in shapes]
        if label_crs != image_crs and geometries:
            geometries = transform_geom(label_crs, image_crs, geometries)
    return [replace(shape, data=geometry) for shape, geometry in zip(shapes, geometries, strict=True)]


def _footprint(image: Raster) -> tuple[float, ...]:
    """The image's bounds on the map, or in pixels if it has no place there."""
    corners = outlines.box(0, 0, image.width, image.height)
    if image.geo and image.geo.transform:
        matrix = np.reshape(image.geo.transform[:6], (2, 3))
        corners = corners @ matrix[:, :2].T + matrix[:, 2]
    return _bounds(corners)


def _touching(boxes: np.ndarray, bounds: tuple[float, ...]) -> np.ndarray:
    left, bottom, right, top = bounds
    box_left, box_bottom, box_right, box_top = boxes.T
    return (box_left <= right) & (box_right >= left) & (box_bottom <= top) & (box_top >= bottom)
