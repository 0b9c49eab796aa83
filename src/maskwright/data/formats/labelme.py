"""LabelMe: one JSON file for each image, drawn in the file's order."""

import base64
import io
import math
from typing import Any

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from maskwright.data import notes
from maskwright.data.formats import base
from maskwright.data.formats.base import Candidate, DrawnShape, ShapeFile, ShapeFormat, check_bitmap_size, required_name
from maskwright.data.formats.geometry import checked
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

_LINE_WIDTH = 10
_POINT_RADIUS = 5
_POLYGONS = ("polygon", "rectangle", "rotation", "oriented_rectangle")
_LINES = ("line", "linestrip")


def _is_labelme(file: Candidate) -> bool:
    if not file.may_be_json_with("shapes"):
        return False
    return isinstance(file.json, dict) and isinstance(file.json.get("shapes"), list)


def _read_labelme(file: Candidate, _: LabelFormat) -> ShapeFile:
    notes.assume("LabelMe shapes are drawn in the order of their file, later ones on top.")
    content = file.json
    size = base.stated_size(content, "imageHeight", "imageWidth")
    regions = [DrawnShape(_shape(fields)) for fields in content["shapes"]]
    if any(fields.get("shape_type") in (*_LINES, "point") for fields in content["shapes"]):
        notes.assume(
            f"Lines are drawn {_LINE_WIDTH} pixels wide and points with radius {_POINT_RADIUS}, as LabelMe does."
        )
    is_marked = isinstance(content.get("flags"), dict) and bool(content["flags"].get(MODEL_MADE))
    return ShapeFile(file.path, regions, size, is_model_made=is_marked)


def _shape(fields: dict[str, Any]) -> Shape:
    name = required_name(fields["label"])
    kind = fields.get("shape_type") or "polygon"
    points = [(x, y) for x, y in checked(fields["points"]).tolist()]
    (x, y), (last_x, last_y) = points[0], points[-1]
    if kind == "rectangle" and len(points) == 2:
        return Shape(name, "polygon", [(x, y), (last_x, y), (last_x, last_y), (x, last_y)])
    if kind in _POLYGONS:
        return Shape(name, "polygon", points * 2 if len(points) == 1 else points)  # Pillow needs two points.
    if kind in _LINES:
        return Shape(name, "line", (points, _LINE_WIDTH))
    if kind == "circle":
        return _disc(name, x, y, radius=math.hypot(last_x - x, last_y - y))
    if kind == "point":
        return _disc(name, x, y, radius=_POINT_RADIUS)
    if kind == "mask":
        bitmap = PngImageFile(io.BytesIO(base64.b64decode(fields["mask"])))
        check_bitmap_size(name, bitmap.height, bitmap.width)
        return Shape(name, "bitmap", (int(x), int(y), np.asarray(bitmap.convert("L")) > 0))
    raise ValueError(f"the shape type {kind!r} is not known")


def _disc(name: str, x: float, y: float, radius: float) -> Shape:
    return Shape(name, "ellipse", [x - radius, y - radius, x + radius, y + radius])


LABELME = ShapeFormat(_is_labelme, _read_labelme)
