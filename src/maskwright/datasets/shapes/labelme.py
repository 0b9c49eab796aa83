"""LabelMe: one JSON file for each image, drawn in the file's order."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from maskwright.datasets.text import tidy
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape

_LINE_WIDTH = 10
_POINT_RADIUS = 5


def recognises(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("shapes"), list)


def read(path: Path, content: dict[str, Any], notes: Notes) -> Label:
    notes.assume("LabelMe shapes are drawn in the order of their file, later ones on top.")
    known = content.get("imageHeight") and content.get("imageWidth")
    size = (int(content["imageHeight"]), int(content["imageWidth"])) if known else None
    return Label(path, tuple(_shape(shape, notes) for shape in content["shapes"]), size)


def _shape(shape: dict[str, Any], notes: Notes) -> Shape:
    name, kind = tidy(str(shape["label"])), shape.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if not points or not all(abs(number) < 1e7 for point in points for number in point):
        raise ValueError(f"a shape of {name} has no points, or points far outside any image")
    (x, y), (x2, y2) = points[0], points[-1]
    if kind == "rectangle" and len(points) == 2:
        return Shape(name, "polygon", [(x, y), (x2, y), (x2, y2), (x, y2)])
    if kind in ("polygon", "rectangle", "rotation", "oriented_rectangle"):
        return Shape(name, "polygon", points * 2 if len(points) == 1 else points)
    if kind == "mask":
        bits = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]).convert("L")) > 0
        return Shape(name, "bitmap", (int(x), int(y), bits))
    if kind in ("line", "linestrip", "point"):
        notes.assume(
            f"Lines are drawn {_LINE_WIDTH} pixels wide and points with radius {_POINT_RADIUS}, as LabelMe does."
        )
    if kind in ("line", "linestrip"):
        return Shape(name, "line", (points, _LINE_WIDTH))
    if kind in ("circle", "point"):
        radius = math.hypot(x2 - x, y2 - y) if kind == "circle" else _POINT_RADIUS
        return Shape(name, "ellipse", [x - radius, y - radius, x + radius, y + radius])
    raise ValueError(f"the shape type {kind!r} is not known")
