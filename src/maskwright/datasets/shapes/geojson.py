"""GeoJSON features in any CRS, or in pixels for an image that has no place on the map."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.datasets.text import tidy, whole_number
from maskwright.errors import FileError
from maskwright.rasters.raster import Raster, gdal
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape

_CLASS_FIELDS = ("class", "classname", "classification", "label", "category", "landcover", "classid", "classvalue")


@dataclass(frozen=True, slots=True)
class _Feature:
    geometry: dict[str, Any]
    epsg: int | None
    bounds: tuple[float, ...]


def recognises(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, dict) and first.get("type") in ("FeatureCollection", "Feature")


def read(path: Path, content: Any, notes: Notes) -> Label:
    """The features as they are stored. `fit_to_image` makes them drawable."""
    features = content if isinstance(content, list) else content.get("features", [content])
    features = [feature for feature in features if feature.get("geometry")]
    epsg = _epsg(content.get("crs")) if isinstance(content, dict) else None
    fields = [{re.sub(r"[\W_]", "", k.lower()): v for k, v in (f.get("properties") or {}).items()} for f in features]
    field = next((name for name in _CLASS_FIELDS if any(row.get(name) not in (None, "") for row in fields)), None)
    if field:
        notes.assume(f"GeoJSON classes come from the property {field!r}.")
    shapes = []
    for feature, row in zip(features, fields, strict=True):
        value = row.get(field or "")
        value = value.get("name") if isinstance(value, dict) else value
        name = "" if value is None else tidy(str(value)) if whole_number(value) is None else str(whole_number(value))
        for geometry in feature["geometry"].get("geometries", [feature["geometry"]]):
            geometry = {"type": geometry["type"], "coordinates": _numbers(geometry["coordinates"])}
            points = np.array(_points(geometry["coordinates"]), np.float64)
            if not len(points):
                continue
            if not np.isfinite(points).all():
                raise ValueError("a coordinate is not a finite number")
            if "Polygon" not in geometry["type"]:
                notes.assume("GeoJSON lines and points are drawn one pixel wide. Buffer them for wider labels.")
            shapes.append(Shape(name, "geometry", _Feature(geometry, epsg, (*points.min(0), *points.max(0)))))
    return Label(path, tuple(sorted(shapes, key=lambda shape: -_extent(shape.data.bounds))))


def name_the_rest(labels: dict[Path, Label], notes: Notes) -> None:
    """Features without a class are the one class `object`, or no label if other features have a class."""
    files = {path: label.shapes or () for path, label in labels.items() if is_geojson(label)}
    named = {bool(shape.name) for shapes in files.values() for shape in shapes}
    if named:
        notes.assume("Small GeoJSON features are drawn over large ones.")
    if named == {False}:
        notes.assume("GeoJSON features are all one class, `object`. For several, give them a property `class`.")
    elif False in named:
        unnamed = (path for path, shapes in files.items() if not all(shape.name for shape in shapes))
        notes.warn("classes", "Some features have no class, although others do. Their pixels get no label.", *unnamed)
    for path, shapes in files.items() if False in named else ():
        rest = "__ignore__" if True in named else "object"
        labels[path] = Label(path, tuple(replace(shape, name=shape.name or rest) for shape in shapes))


def _extent(bounds: tuple[float, ...]) -> float:
    return (bounds[2] - bounds[0]) * (bounds[3] - bounds[1])


def _numbers(coordinates: Any) -> Any:
    return [_numbers(part) for part in coordinates] if isinstance(coordinates, list) else float(coordinates)


def _epsg(crs: Any) -> int | None:
    """Only a code is taken from the file: GDAL would open a name that is a path or an address."""
    if not crs:
        return None
    name = str(crs["properties"].get("name") or f"EPSG:{crs['properties'].get('code')}")
    if name.upper().endswith("CRS84"):
        return 4326
    if match := re.search(r"EPSG\b.*?(\d+)$", name, re.IGNORECASE):
        return int(match[1])
    raise ValueError(f"the CRS {name!r} is not an EPSG code")


def _points(coordinates: Any) -> list[Any]:
    if coordinates and not isinstance(coordinates[0], list):
        return [coordinates[:2]]
    return [point for part in coordinates for point in _points(part)]


def is_geojson(label: Label) -> bool:
    return bool(label.shapes) and isinstance(label.shapes[0].data, _Feature)  # type: ignore[index]


def fit_to_image(label: Label, image: Raster) -> Label:
    """The features that may touch `image`, in its own coordinates."""
    if not label.shapes or not is_geojson(label):
        return replace(label, shapes=())
    boxes = np.array([shape.data.bounds for shape in label.shapes])
    corners = np.array([[0, 0], [image.width, 0], [0, image.height], [image.width, image.height]], np.float64)
    epsg, target = label.shapes[0].data.epsg, image.geo.crs if image.geo else None
    if image.geo and image.geo.transform:
        matrix = np.reshape(image.geo.transform[:6], (2, 3))
        corners = corners @ matrix[:, :2].T + matrix[:, 2]
    elif epsg:
        raise FileError(label.path, f"is in EPSG:{epsg}, but {image.path.name} has no map transform. Georeference it.")
    if epsg is None and target and (np.abs(boxes) <= [180, 90, 180, 90]).all():
        epsg = 4326  # The standard's default.
    area = (*corners.min(0), *corners.max(0))
    with gdal() as rasterio:
        from rasterio.warp import transform_bounds, transform_geom

        source = rasterio.CRS.from_epsg(epsg) if epsg and target else target
        if source != target:
            area = transform_bounds(target, source, *area)
        near = (boxes[:, :2] <= area[2:]).all(1) & (boxes[:, 2:] >= area[:2]).all(1)
        shapes = [label.shapes[index] for index in np.flatnonzero(near)]
        geometries = [shape.data.geometry for shape in shapes]
        if source != target and geometries:
            geometries = transform_geom(source, target, geometries)
    return replace(label, shapes=tuple(replace(s, data=g) for s, g in zip(shapes, geometries, strict=True)))
