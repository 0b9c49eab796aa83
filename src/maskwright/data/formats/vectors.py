"""Vector files: GeoJSON, shapefiles, also in a zip, and GeoPackages."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from maskwright.data import notes
from maskwright.data.formats import base, ogr, qupath
from maskwright.data.formats.base import Candidate, DrawnShape, ShapeFile, ShapeFormat, Table, own_tables
from maskwright.data.formats.features import Feature, Frame, Layer, bounds_of, drawable_parts, may_be_degrees
from maskwright.data.text import read_within
from maskwright.errors import some
from maskwright.io.geo import LONGITUDE_LATITUDE
from maskwright.schema.classes import IGNORE_NAME, MODEL_MADE
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

_TYPES = ("FeatureCollection", "Feature")
_WKT = re.compile(r"(PROJ|GEOG|GEOD|COMPD_|COMPOUND|BOUND)CR?S\[")
_SHAPEFILE_EXTRAS = (".sbn", ".sbx", ".qix", ".qpj", ".qmd", ".qml", ".shp.xml", ".fix", ".idm", ".ind")
"""Indexes, styles and descriptions."""


def is_geojson(file: Candidate) -> bool:
    if not file.may_be_json_with(*_TYPES):
        return False
    content = file.json
    first = content[0] if isinstance(content, list) and content else content  # QuPath writes a bare list.
    return isinstance(first, dict) and first.get("type") in _TYPES


def _read_geojson(file: Candidate, found: ShapeFile) -> Layer:
    content = file.json
    if isinstance(content, list):
        features, crs = content, None
    else:
        features, crs = content.get("features", [content]), named_crs(content.get("crs"))
        found.is_model_made = content.get("description") == MODEL_MADE
    objects = None if crs else qupath.sort_objects(features)
    if objects:
        features = objects.labels
        _add_from_qupath(found, objects)
    geometries = [feature.get("geometry") for feature in features]
    rows = [dict(feature.get("properties") or {}) for feature in features]
    return Layer(file.path.stem, crs, geometries, rows, from_qupath=bool(objects))


def _add_from_qupath(file: ShapeFile, objects: qupath.Sorted) -> None:
    file.is_bounded, file.colors = objects.is_bounded, qupath.colors_of(objects.labels)
    for part in (part for geometry in objects.unlabelled for part in drawable_parts(geometry)):
        feature = Feature(part, Frame(None, may_be_degrees=False), bounds_of(part))
        file.unlabelled.append(DrawnShape(Shape(IGNORE_NAME, "geometry", feature)))
    if objects.is_bounded:
        notes.assume("Inside QuPath's regions, what is not drawn is background. Outside of them there is no label.")
    if objects.has_rectangles:
        notes.assume("Pixels outside QuPath's unclassified rectangles have no label.")
    for kind in sorted(objects.passed_over):
        notes.assume(f"Left out QuPath's {kind}.")


def named_crs(crs: Any) -> str | None:
    """`EPSG:32633` for `urn:ogc:def:crs:EPSG::32633`. Only a code or WKT is taken: GDAL would open a path."""
    if not crs:
        return None
    name = str(crs["properties"].get("name") or f"EPSG:{crs['properties'].get('code')}")
    if _WKT.match(name):
        return name
    if name.upper().endswith("CRS84"):
        return LONGITUDE_LATITUDE
    match = re.search(r"(EPSG|ESRI)\b.*?(\d+)$", name.upper())
    if not match:
        raise ValueError(f"the CRS {name!r} is not an EPSG code")
    return f"{match[1]}:{match[2]}"


def _is_vector_file(file: Candidate) -> bool:
    if file.suffix == ".zip":
        return bool(zipped_shapefiles(file.path))
    return file.suffix in (".shp", ".gpkg") or is_geojson(file)


def _read_vectors(file: Candidate, _: LabelFormat) -> ShapeFile:
    found = ShapeFile(file.path)
    layers = _read_layers(file, found)
    if not layers:
        notes.leave_out("GeoPackage(s) with no layer of features", file.path)
    if len(layers) > 1:
        names = some(layer.name for layer in layers)
        notes.assume(f"The layers of {notes.name(file.path)} are read together: {names}.")
        layers = [_with_its_name_as_a_column(layer) for layer in layers]
    for layer in layers:
        _add_layer(found, layer)
    return found


def _read_layers(file: Candidate, found: ShapeFile) -> list[Layer]:
    if file.suffix == ".shp":
        return [_read_shapefile(file.path)]
    if file.suffix == ".zip":
        return _read_zip(file.path)
    if file.suffix == ".gpkg":
        return ogr.read_geopackage(file.path)
    return [_read_geojson(file, found)]


def _read_shapefile(path: Path) -> Layer:
    paths = _beside(path, ogr.SHAPEFILE_PARTS) | {".shp": path}
    notes.consult(*(part for part in paths.values() if part != path))
    notes.leave_out("index or style file(s) of shapefiles", *_beside(path, _SHAPEFILE_EXTRAS).values())
    parts = {suffix: read_within(part, ogr.MAX_BYTES) for suffix, part in paths.items()}
    return ogr.read_shapefile(path, path, parts)


def _read_zip(path: Path) -> list[Layer]:
    by_shapefile: dict[str, dict[str, bytes]] = defaultdict(dict)
    for name, content in base.read_members(path, ogr.SHAPEFILE_PARTS, ogr.MAX_BYTES).items():
        by_shapefile[str(name.with_suffix(""))][name.suffix.lower()] = content
    return [ogr.read_shapefile(path, name, by_shapefile[str(name.with_suffix(""))]) for name in zipped_shapefiles(path)]


def _add_layer(file: ShapeFile, layer: Layer) -> None:
    geometries, rows = [], []
    for geometry, row in zip(layer.geometries, layer.rows, strict=True):
        parts = list(drawable_parts(geometry))
        if not parts:
            file.passed_over["empty feature"] += 1
        geometries += parts
        rows += [row] * len(parts)
    if any("Polygon" not in geometry["type"] for geometry in geometries):
        notes.assume("Lines and points of vector files are drawn one pixel wide. Buffer them for wider labels.")
    if geometries and not layer.crs and not layer.from_qupath:
        notes.assume(
            "Features with no CRS are in degrees if they can be, and else in their image's CRS. "
            "On an image with no place on the map, they are in pixels."
        )
    boxes = [bounds_of(geometry) for geometry in geometries]
    frame = Frame(layer.crs, may_be_degrees(np.reshape(boxes, (-1, 4))))
    features = (Feature(geometry, frame, bounds) for geometry, bounds in zip(geometries, boxes, strict=True))
    file.regions += [DrawnShape(Shape("", "geometry", feature)) for feature in features]
    file.tables.append(Table(file.path, rows))


def companion_files(path: Path) -> list[Path]:
    """The parts, indexes and styles of a shapefile of this name."""
    return list(_beside(path, (*ogr.SHAPEFILE_PARTS, *_SHAPEFILE_EXTRAS)).values())


def _with_its_name_as_a_column(layer: Layer) -> Layer:
    """Layers may be classes, such as `water`, or only parts, such as `north`. As a column, they are asked about."""
    return layer._replace(rows=[row | {"layer": row.get("layer") or layer.name} for row in layer.rows])


def zipped_shapefiles(path: Path) -> list[PurePosixPath]:
    return [name for name in base.member_names(path) if name.suffix.lower() == ".shp"]


def _beside(path: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """The files with this one's stem, by suffix. They are looked up on the disk, as `--masks` names only the .shp."""
    found = {}
    for suffix in suffixes:
        for spelling in (suffix.upper(), suffix):
            part = path.with_name(path.stem + spelling)
            if part.is_file():
                found[suffix] = part
    return found


VECTORS = ShapeFormat(
    _is_vector_file, _read_vectors, own_tables, comes_second=lambda file: file.suffix in (".shp", ".gpkg", ".zip")
)
