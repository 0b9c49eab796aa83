"""GeoJSON features in any CRS, or in pixels for an image that has no place on the map."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from maskwright.datasets.shapes.base import Candidate, ShapeFormat, small_over_large
from maskwright.datasets.text import tidy, whole_number
from maskwright.errors import FileError
from maskwright.rasters.raster import Raster, gdal
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape

_TYPES = ("FeatureCollection", "Feature")
_CLASS_FIELDS = ("class", "classname", "classification", "label", "category", "landcover", "classid", "classvalue")
"""In order of preference."""
_LONGITUDE_LATITUDE = 4326
"""The EPSG code of the standard's default."""


@dataclass(frozen=True, slots=True)
class _Feature:
    """A shape's data until `fit_to_image` makes it drawable."""

    geometry: dict[str, Any]
    epsg: int | None
    bounds: tuple[float, ...]

    @property
    def box_area(self) -> float:
        left, bottom, right, top = self.bounds
        return (right - left) * (top - bottom)


class GeoJson(ShapeFormat):
    def claims(self, file: Candidate) -> bool:
        if not file.may_be_json_with(*_TYPES):
            return False
        content = file.json
        first = content[0] if isinstance(content, list) and content else content  # QuPath writes a bare list.
        return isinstance(first, dict) and first.get("type") in _TYPES

    def read(self, file: Candidate) -> None:
        content = file.json
        if isinstance(content, list):
            features, epsg = content, None
        else:
            features, epsg = content.get("features", [content]), epsg_code(content.get("crs"))
        self.drawings.by_file[file.path] = Label(file.path, shapes_of_features(features, epsg, self.notes))

    def finish(self) -> None:
        """Features without a class are the one class `object`, or no label if other features have a class."""
        files = {path: label.shapes or () for path, label in self.drawings.by_file.items() if is_geojson(label)}
        if not files:
            return
        self.notes.assume("Small GeoJSON features are drawn over large ones.")
        with_unnamed = [path for path, shapes in files.items() if not all(shape.name for shape in shapes)]
        if not with_unnamed:
            return
        if any(shape.name for shapes in files.values() for shape in shapes):
            default = "__ignore__"
            message = "Some features have no class, although others do. Their pixels get no label."
            self.notes.warn("classes", message, *with_unnamed)
        else:
            default = "object"
            self.notes.assume(
                "GeoJSON features are all one class, `object`. For several, give them a property `class`."
            )
        for path in with_unnamed:
            named = tuple(replace(shape, name=shape.name or default) for shape in files[path])
            self.drawings.by_file[path] = Label(path, named)


def shapes_of_features(features: list[dict[str, Any]], epsg: int | None, notes: Notes) -> tuple[Shape, ...]:
    """The shapes of one file's features, in its coordinates. Those without a class have the name ""."""
    features = [feature for feature in features if feature.get("geometry")]
    properties = [_plain_keys(feature.get("properties") or {}) for feature in features]
    field = class_field(properties)
    if field:
        notes.assume(f"GeoJSON classes come from the property {field!r}.")
    shapes = []
    for feature, row in zip(features, properties, strict=True):
        name = class_name(row.get(field)) if field else ""
        for part in _parts(feature["geometry"], epsg):
            if "Polygon" not in part.geometry["type"]:
                notes.assume("GeoJSON lines and points are drawn one pixel wide. Buffer them for wider labels.")
            shapes.append((Shape(name, "geometry", part), part.box_area))
    return small_over_large(shapes)


def class_field(properties: list[dict[str, Any]]) -> str | None:
    """The first of the usual properties that any feature fills in: `label`, if `class` is empty everywhere."""
    for field in _CLASS_FIELDS:
        if any(row.get(field) not in (None, "") for row in properties):
            return field
    return None


def class_name(value: Any) -> str:
    """`3` for 3.0, and `tumour` for QuPath's `{"name": "tumour"}`."""
    if isinstance(value, dict):
        value = value.get("name")
    if value is None:
        return ""
    number = whole_number(value)
    return tidy(str(value)) if number is None else str(number)


def epsg_code(crs: Any) -> int | None:
    """32633 for `urn:ogc:def:crs:EPSG::32633`. Only a code is taken: GDAL would open a path or an address."""
    if not crs:
        return None
    name = str(crs["properties"].get("name") or f"EPSG:{crs['properties'].get('code')}")
    if name.upper().endswith("CRS84"):
        return _LONGITUDE_LATITUDE
    match = re.search(r"EPSG\b.*?(\d+)$", name, re.IGNORECASE)
    if not match:
        raise ValueError(f"the CRS {name!r} is not an EPSG code")
    return int(match[1])


def _plain_keys(properties: dict[str, Any]) -> dict[str, Any]:
    return {re.sub(r"[\W_]", "", key.lower()): value for key, value in properties.items()}


def _parts(geometry: dict[str, Any], epsg: int | None) -> list[_Feature]:
    """The geometry, or the members of a collection, without those that are empty."""
    parts = []
    for member in geometry.get("geometries", [geometry]):
        kind, coordinates = member["type"], _as_floats(member["coordinates"])
        points = np.array(_points(coordinates), np.float64)
        if not len(points):
            continue
        if not np.isfinite(points).all():
            raise ValueError("a coordinate is not a finite number")
        parts.append(_Feature({"type": kind, "coordinates": coordinates}, epsg, _bounds(points)))
    return parts


def _as_floats(coordinates: Any) -> Any:
    return [_as_floats(part) for part in coordinates] if isinstance(coordinates, list) else float(coordinates)


def _points(coordinates: Any) -> list[Any]:
    if coordinates and not isinstance(coordinates[0], list):
        return [coordinates[:2]]
    return [point for part in coordinates for point in _points(part)]


def _bounds(points: np.ndarray) -> tuple[float, ...]:
    return (*points.min(axis=0), *points.max(axis=0))


def is_geojson(label: Label) -> bool:
    """Whether the label holds features that are not yet fitted to an image."""
    if not label.shapes:
        return False
    return isinstance(label.shapes[0].data, _Feature)


def fit_to_image(label: Label, image: Raster) -> Label:
    """The features that may touch `image`, in its own coordinates."""
    if not label.shapes or not is_geojson(label):
        return replace(label, shapes=())
    boxes = np.array([shape.data.bounds for shape in label.shapes])
    epsg = label.shapes[0].data.epsg
    if epsg and not (image.geo and image.geo.transform):
        raise FileError(label.path, f"is in EPSG:{epsg}, but {image.path.name} has no map transform. Georeference it.")
    if epsg is None and may_be_degrees(boxes):
        epsg = _LONGITUDE_LATITUDE
    image_crs = image.geo.crs if image.geo else None
    footprint = _footprint(image)
    with gdal() as rasterio:
        from rasterio.warp import transform_bounds, transform_geom

        label_crs = rasterio.CRS.from_epsg(epsg) if epsg and image_crs else image_crs
        if label_crs != image_crs:
            footprint = transform_bounds(image_crs, label_crs, *footprint)
        shapes = [label.shapes[index] for index in np.flatnonzero(_touching(boxes, footprint))]
        geometries = [shape.data.geometry for shape in shapes]
        if label_crs != image_crs and geometries:
            geometries = transform_geom(label_crs, image_crs, geometries)
    fitted = (replace(shape, data=geometry) for shape, geometry in zip(shapes, geometries, strict=True))
    return replace(label, shapes=tuple(fitted))


def may_be_degrees(boxes: np.ndarray) -> bool:
    """A file that names no CRS is in degrees if it can be, as at (15, 45). At (500000, 0) it is in the image's CRS."""
    return bool((np.abs(boxes) <= [180, 90, 180, 90]).all())


def _footprint(image: Raster) -> tuple[float, ...]:
    """The image's bounds on the map, or in pixels if it has no place there."""
    corners = np.array([[0, 0], [image.width, 0], [0, image.height], [image.width, image.height]], np.float64)
    if image.geo and image.geo.transform:
        matrix = np.reshape(image.geo.transform[:6], (2, 3))
        corners = corners @ matrix[:, :2].T + matrix[:, 2]
    return _bounds(corners)


def _touching(boxes: np.ndarray, bounds: tuple[float, ...]) -> np.ndarray:
    left, bottom, right, top = bounds
    box_left, box_bottom, box_right, box_top = boxes.T
    return (box_left <= right) & (box_right >= left) & (box_bottom <= top) & (box_top >= bottom)
