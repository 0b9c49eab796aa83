"""Vector files: GeoJSON, shapefiles, also in a zip, and GeoPackages."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from maskwright.datasets.layout.content import look_of_files
from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.shapes import archives, ogr
from maskwright.datasets.shapes.base import Candidate, ShapeFormat
from maskwright.datasets.shapes.columns import Table, name_classes
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.shapes.features import Feature, Frame, Layer, bounds_of, drawable_parts, may_be_degrees
from maskwright.datasets.shapes.geojson import is_geojson, read_geojson
from maskwright.datasets.text import fold, read_within
from maskwright.errors import some
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape

_SHAPEFILE_EXTRAS = (".sbn", ".sbx", ".qix", ".qpj", ".qmd", ".qml", ".shp.xml", ".fix", ".idm", ".ind")
"""Indexes, styles and descriptions."""


class _Features(NamedTuple):
    """Those of one layer, each with its row of the table."""

    table: Table
    features: list[Feature]


class Vectors(ShapeFormat):
    def __init__(self, files: list[Path], drawings: Drawings, notes: Notes, class_field: str | None) -> None:
        super().__init__(files, drawings, notes, class_field)
        self._layers: list[_Features] = []

    def claims(self, file: Candidate) -> bool:
        if file.suffix == ".zip":
            return bool(_zipped_shapefiles(file.path))
        return file.suffix in (".shp", ".gpkg") or is_geojson(file)

    def comes_second(self, file: Candidate) -> bool:
        return file.suffix in (".shp", ".gpkg", ".zip")

    def read(self, file: Candidate) -> None:
        if file.suffix == ".zip" and self._is_unpacked(file.path):
            self.notes.leave_out("archive(s) whose shapefiles are also here unpacked", file.path)
            return
        if file.suffix in (".shp", ".gpkg") and self._gives_way_to_its_mask(file):
            return
        layers = self._read_layers(file)
        if not layers:
            self.notes.leave_out("GeoPackage(s) with no layer of features", file.path)
        if len(layers) > 1:
            names = some(layer.name for layer in layers)
            self.notes.assume(f"The layers of {self.notes.name(file.path)} are read together: {names}.")
            layers = [_with_its_name_as_a_column(layer) for layer in layers]
        self._layers += [self._features(file.path, layer) for layer in layers]

    def _is_unpacked(self, archive: Path) -> bool:
        here = {fold(path.name) for path in self.files if path.suffix.lower() == ".shp"}
        return all(fold(name.name) in here for name in _zipped_shapefiles(archive))

    def _gives_way_to_its_mask(self, file: Candidate) -> bool:
        """The mask `plots.tif` was made from `plots.shp`, and also says which pixels have no label."""
        masks = self._rasters_by_stem.get(file.path.with_suffix(""))
        if not masks or not self._has_other_rasters or look_of_files(masks) != "mask":
            return False
        suffix = file.path.suffix
        self.notes.assume(f"A {suffix} file gives way to the mask of its name. To use it, pass --masks '*{suffix}'.")
        parts = _beside(file.path, (*ogr.SHAPEFILE_PARTS, *_SHAPEFILE_EXTRAS)).values()
        self.notes.leave_out("vector file(s) with the same labels as a mask", file.path, *parts)
        return True

    @cached_property
    def _rasters_by_stem(self) -> dict[Path, list[Path]]:
        by_stem = defaultdict(list)
        for path in filter(is_raster, self.files):
            by_stem[path.with_suffix("")].append(path)
        return by_stem

    @cached_property
    def _has_other_rasters(self) -> bool:
        """If every raster has a vector file of its name, they are the images, however flat they look."""
        stems = {path.with_suffix("") for path in self.files if path.suffix.lower() in (".shp", ".gpkg")}
        return not stems.issuperset(self._rasters_by_stem)

    def _read_layers(self, file: Candidate) -> list[Layer]:
        if file.suffix == ".shp":
            return [self._read_shapefile(file.path)]
        if file.suffix == ".zip":
            return self._read_zip(file.path)
        if file.suffix == ".gpkg":
            return ogr.read_geopackage(file.path, self.notes)
        return [read_geojson(file)]

    def _read_shapefile(self, path: Path) -> Layer:
        paths = _beside(path, ogr.SHAPEFILE_PARTS) | {".shp": path}
        self.notes.consulted.update(part for part in paths.values() if part != path)
        self.notes.leave_out("index or style file(s) of shapefiles", *_beside(path, _SHAPEFILE_EXTRAS).values())
        parts = {suffix: read_within(part, ogr.MOST_BYTES) for suffix, part in paths.items()}
        return ogr.read_shapefile(path, path, parts, self.notes)

    def _read_zip(self, path: Path) -> list[Layer]:
        by_shapefile: dict[str, dict[str, bytes]] = defaultdict(dict)
        for name, content in archives.read_members(path, ogr.SHAPEFILE_PARTS, ogr.MOST_BYTES).items():
            by_shapefile[str(name.with_suffix(""))][name.suffix.lower()] = content
        return [
            ogr.read_shapefile(path, name, by_shapefile[str(name.with_suffix(""))], self.notes)
            for name in _zipped_shapefiles(path)
        ]

    def _features(self, path: Path, layer: Layer) -> _Features:
        geometries, rows = [], []
        for geometry, row in zip(layer.geometries, layer.rows, strict=True):
            parts = list(drawable_parts(geometry))
            if not parts:
                self.pass_over("empty feature", path)
            geometries += parts
            rows += [row] * len(parts)
        if any("Polygon" not in geometry["type"] for geometry in geometries):
            self.notes.assume(
                "Lines and points of vector files are drawn one pixel wide. Buffer them for wider labels."
            )
        if geometries and not layer.crs:
            self.notes.assume(
                "Features with no CRS are in degrees if they can be, and else in their image's CRS. "
                "On an image with no place on the map, they are in pixels."
            )
        boxes = [bounds_of(geometry) for geometry in geometries]
        frame = Frame(layer.crs, may_be_degrees(np.reshape(boxes, (-1, 4))))
        features = [Feature(geometry, frame, bounds) for geometry, bounds in zip(geometries, boxes, strict=True)]
        return _Features(Table(path, rows), features)

    def finish(self) -> None:
        """The class column is chosen over all files: each tile may hold only one of the classes."""
        names_by_layer = name_classes([layer.table for layer in self._layers], self.class_field, self.notes)
        shapes: dict[Path, list[Shape]] = defaultdict(list)
        for (table, features), names in zip(self._layers, names_by_layer, strict=True):
            shapes[table.path] += [Shape(name, "geometry", data) for name, data in zip(names, features, strict=True)]
        if any(shapes.values()):
            self.notes.assume("Small features are drawn over large ones.")
        self.drawings.by_file.update({path: Label(path, tuple(found)) for path, found in shapes.items()})


def _with_its_name_as_a_column(layer: Layer) -> Layer:
    """Layers may be classes, such as `water`, or only parts, such as `north`. As a column, they are asked about."""
    return layer._replace(rows=[row | {"layer": row.get("layer") or layer.name} for row in layer.rows])


def _zipped_shapefiles(path: Path) -> list[PurePosixPath]:
    return [name for name in archives.member_names(path) if name.suffix.lower() == ".shp"]


def _beside(path: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """The files with this one's stem, by suffix. They are looked up on the disk, as `--masks` names only the .shp."""
    found = {}
    for suffix in suffixes:
        for spelling in (suffix.upper(), suffix):
            part = path.with_name(path.stem + spelling)
            if part.is_file():
                found[suffix] = part
    return found
