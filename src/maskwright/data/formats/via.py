"""The VGG Image Annotator, versions 1 and 2: its projects, and its regions as JSON or CSV."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.formats import geometry as outlines
from maskwright.data.formats.base import (
    Candidate,
    DrawnShape,
    Row,
    ShapeFile,
    ShapeFormat,
    Table,
    class_name,
    own_tables,
    read_records,
)
from maskwright.data.text import read_start
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

_START_BYTES = 4096
_SHAPE_COLUMN = "regionshapeattributes"
_UNDEFINED = re.compile(r"(?<=:)\s*undefined(?=\s*[,}])")
"""VIA writes this into the JSON of a CSV cell, for an attribute that was never set."""
_CLOSED_GAP = 0.1
"""A polyline whose ends are closer than this fraction of its length was meant as an outline."""
_FILLED_ATTRIBUTE = "attribute"


class _Region(NamedTuple):
    geometry: dict[str, Any]
    attributes: Row


Regions = dict[str, list[_Region]]
"""By the name of their image."""


def _is_via(file: Candidate) -> bool:
    if file.suffix in (".csv", ".tsv"):
        return re.search("(?i)region.shape.attributes", read_start(file.path, _START_BYTES)) is not None
    return file.may_be_json_with("shape_attributes", "_via_img_metadata") and bool(_entries(file.json))


def regions_by_image(file: Candidate) -> Regions:
    return _from_json(file.json) if file.suffix == ".json" else _from_csv(file)


def _read_via(file: Candidate, _: LabelFormat) -> ShapeFile:
    """VIA lists every image that was opened, so one with no region counts as not yet labelled."""
    rows: list[Row] = []
    found = ShapeFile(file.path, tables=[Table(file.path, rows)])
    for image, regions in regions_by_image(file).items():
        for geometry, attributes in regions:
            if geometry["name"] == "point":
                found.passed_over["point"] += 1
                continue
            found.regions.append(DrawnShape(*_shape(geometry), image))
            rows.append(attributes)
            if geometry["name"] == "polyline":
                notes.assume(
                    f"VIA polylines are filled if their ends meet, and else drawn {outlines.LINE_WIDTH} pixels wide."
                )
    found.images = {region.image: None for region in found.regions if region.image is not None}
    if not found.regions:
        notes.leave_out("VIA file(s) without a region that has an area", file.path)
    return found


def _shape(fields: dict[str, Any]) -> tuple[Shape, float]:
    points = outlines.checked(_outline(fields))
    if len(points) < 3 or (fields["name"] == "polyline" and not ends_meet(points)):
        return outlines.line("", points), 0.0
    return Shape("", "pixels", outlines.polygon([points])), outlines.area(points)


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


def with_filled_attribute(files: Sequence[ShapeFile], image: Path) -> list[Table]:
    """The tables with one more field, which holds the name of the attribute that a region fills in."""
    tables = own_tables(files, image)
    return [Table(path, [{_FILLED_ATTRIBUTE: list(row)} | row for row in rows]) for path, rows in tables]


VIA = ShapeFormat(_is_via, _read_via, with_filled_attribute, lists_images=True, comes_second=lambda _: True)
