"""The VGG Image Annotator, versions 1 and 2: its projects, and its regions as JSON or CSV."""

import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright.datasets.shapes import outlines
from maskwright.datasets.shapes.base import Candidate, ShapeFormat, small_over_large
from maskwright.datasets.shapes.columns import USUAL, Row, Table, class_name, could_be_classes, name_classes
from maskwright.datasets.shapes.drawings import Drawings, Pairing
from maskwright.datasets.shapes.overhang import warn_of_overhang
from maskwright.datasets.shapes.tables import read_records
from maskwright.datasets.text import read_start
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape

_START_BYTES = 4096
_SHAPE_COLUMN = "regionshapeattributes"
_UNDEFINED = re.compile(r"(?<=:)\s*undefined(?=\s*[,}])")
"""VIA writes this into the JSON of a CSV cell, for an attribute that was never set."""
_CLOSED_GAP = 0.1
"""A polyline whose ends are closer than this share of its length was meant as an outline."""
_FILLED_ATTRIBUTE = "attribute"


class _Region(NamedTuple):
    geometry: dict[str, Any]
    attributes: Row


Regions = dict[str, list[_Region]]
"""By the name of their image."""


class Via(ShapeFormat):
    def __init__(self, files: list[Path], drawings: Drawings, notes: Notes, class_field: str | None) -> None:
        super().__init__(files, drawings, notes, class_field)
        self._regions: dict[Path, Regions] = {}
        self._shapes: dict[Path, list[tuple[str, Shape, float]]] = {}
        """With the name of each one's image, and its area."""
        self._rows: dict[Path, list[Row]] = {}

    def claims(self, file: Candidate) -> bool:
        if file.suffix in (".csv", ".tsv"):
            return re.search("(?i)region.shape.attributes", read_start(file.path, _START_BYTES)) is not None
        return file.may_be_json_with("shape_attributes", "_via_img_metadata") and bool(_entries(file.json))

    def comes_second(self, file: Candidate) -> bool:
        return True

    def read(self, file: Candidate) -> None:
        regions = _from_json(file.json) if file.suffix == ".json" else _from_csv(file)
        shapes, rows = [], []
        for image, found in regions.items():
            for region in found:
                shape_and_area = self._shape(region.geometry)
                if shape_and_area is None:
                    self.pass_over("point", file.path)
                else:
                    shapes.append((image, *shape_and_area))
                    rows.append(region.attributes)
        if shapes:
            self._regions[file.path], self._shapes[file.path], self._rows[file.path] = regions, shapes, rows
        else:
            self.notes.leave_out("VIA file(s) without a region that has an area", file.path)

    def _shape(self, fields: dict[str, Any]) -> tuple[Shape, float] | None:
        if fields["name"] == "point":
            return None
        points = outlines.checked(_outline(fields))
        if fields["name"] == "polyline":
            self.notes.assume(
                f"VIA polylines are filled if their ends meet, and else drawn {outlines.LINE_WIDTH} pixels wide."
            )
        if len(points) < 3 or (fields["name"] == "polyline" and not ends_meet(points)):
            return outlines.line("", points), 0.0
        return Shape("", "pixels", outlines.polygon([points])), outlines.area(points)

    def finish(self) -> None:
        tables = [Table(path, self._rows[path]) for path in self._without_copies()]
        if not tables:
            return
        self.notes.assume("VIA regions are filled, small over large.")
        tables = _with_filled_attribute(tables)
        names_by_file = name_classes(tables, self.class_field, self.notes, (*USUAL, *_only_attribute(tables)))
        for (path, _), names in zip(tables, names_by_file, strict=True):
            by_image = defaultdict(list)
            for (image, shape, area), name in zip(self._shapes[path], names, strict=True):
                by_image[image].append((replace(shape, name=name), area))
            self.drawings.listed[path] = {image: Label(path, small_over_large(by_image[image])) for image in by_image}
            untouched = len(self._regions[path]) - len(by_image)
            if untouched:  # VIA lists every image that was opened, whether or not anyone looked at it.
                images = count(untouched, "image")
                self.notes.assume(f"{self.notes.name(path)} lists {images} with no region, taken as not yet labelled.")
        self.drawings.last_steps.append(self._check_sizes)

    def _without_copies(self) -> list[Path]:
        """People keep a project beside its JSON and its CSV. The one whose name other folders share is kept."""
        uses = Counter(path.name for path in self._regions)
        kept: list[Path] = []
        for path in sorted(self._regions, key=lambda path: (-uses[path.name], path.suffix.lower() != ".json")):
            if any(other.parent == path.parent and self._regions[other] == self._regions[path] for other in kept):
                self.notes.leave_out("VIA file(s) with the same regions as another", path)
            else:
                kept.append(path)
        return sorted(kept, key=str)

    def _check_sizes(self, pairing: Pairing) -> None:
        pairs = {image: label for path in self._regions for image, label in pairing.labels_from(path).items()}
        warn_of_overhang(pairs, self.notes)


def _entries(content: Any) -> list[dict[str, Any]]:
    """One for each image."""
    if isinstance(content, dict):
        content = list(content.get("_via_img_metadata", content).values())
    if not isinstance(content, list):
        return []
    return [entry for entry in content if isinstance(entry, dict) and {"filename", "regions"} <= entry.keys()]


def _from_json(content: Any) -> Regions:
    by_image: Regions = {}
    for entry in _entries(content):
        name, regions = entry["filename"], entry["regions"] or []
        if isinstance(regions, dict):  # Version 1 numbers them.
            regions = regions.values()
        found = [_region(region["shape_attributes"], region.get("region_attributes")) for region in regions if region]
        if found and by_image.get(name) not in (None, [], found):
            raise ValueError(f"{name} is listed twice, with different regions")
        by_image[name] = found or by_image.get(name, [])
    return by_image


def _from_csv(file: Candidate) -> Regions:
    by_image: Regions = {}
    sizes: dict[str, str] = {}
    for record in read_records(file, {_SHAPE_COLUMN}).rows_by_plain_names():
        regions = by_image.setdefault(record["filename"], [])
        geometry, attributes = _cell(record[_SHAPE_COLUMN]), _cell(record["regionattributes"])
        if geometry:
            regions.append(_region(geometry, attributes))
            name, size = record["filename"], record.get("filesize", "")
            if sizes.setdefault(name, size) != size:
                raise ValueError(f"two images of different sizes are both called {name}")
    return by_image


def _cell(text: str) -> Any:
    try:
        return json.loads(_UNDEFINED.sub("null", text) or "{}")
    except ValueError:
        raise ValueError(f"the cell {text[:40]!r} is not JSON") from None


def _region(geometry: dict[str, Any], attributes: Row | None) -> _Region:
    """With the attributes that are filled in. A checkbox has `{"cat": true}` for `cat`."""
    row = {}
    for key, value in (attributes or {}).items():
        if isinstance(value, dict):
            value = sorted(option for option, is_ticked in value.items() if is_ticked)
        if class_name(value):
            row[key] = class_name(value)
    return _Region(geometry, row)


def _outline(fields: dict[str, Any]) -> Any:
    kind = fields["name"]
    if kind in ("polygon", "polyline"):
        return list(zip(fields["all_points_x"], fields["all_points_y"], strict=True))
    if kind == "rect":
        return outlines.box(0, 0, fields["width"], fields["height"]) + np.array([fields["x"], fields["y"]], float)
    if kind == "circle":
        return outlines.ellipse(fields["cx"], fields["cy"], fields["r"], fields["r"])
    if kind == "ellipse":
        points = outlines.ellipse(fields["cx"], fields["cy"], fields["rx"], fields["ry"])
        return outlines.rotated(points, math.degrees(fields.get("theta") or 0))
    raise ValueError(f"the region shape {kind!r} is not known")


def ends_meet(points: np.ndarray) -> bool:
    length = np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
    return bool(np.linalg.norm(points[-1] - points[0]) <= _CLOSED_GAP * length)


def _only_attribute(tables: list[Table]) -> list[str]:
    """People make VIA's attributes for the purpose, so a lone one is the class, unless it only numbers the regions."""
    columns = {column for table in tables for column in table.columns}
    if len(columns) != 1:
        return []
    (column,) = columns
    values = [table.values(column) for table in tables]
    is_one_name = len({value for found in values for value in found}) == 1
    is_on_all = all(row for table in tables for row in table.rows)
    return [column] if (is_one_name and is_on_all) or could_be_classes(column, values) else []


def _with_filled_attribute(tables: list[Table]) -> list[Table]:
    """With `cat: yes` on some regions and `dog: yes` on the others, the attribute's name may be the class."""
    if any(len(row) > 1 for table in tables for row in table.rows):
        return tables
    if len({column for table in tables for column in table.columns}) < 2:
        return tables
    return [Table(path, [{_FILLED_ATTRIBUTE: list(row)} | row for row in rows]) for path, rows in tables]
