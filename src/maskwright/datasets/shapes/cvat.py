"""CVAT's own XML for images: polygons, boxes, ellipses and brush masks."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from maskwright.datasets.shapes.base import Candidate, ShapeFormat
from maskwright.datasets.text import parse_xml, read_start, tidy
from maskwright.schema.sample import Label, Shape

_START_BYTES = 1024
"""Enough to reach the root element."""
_ELLIPSE_POINTS = 180


class Cvat(ShapeFormat):
    def claims(self, file: Candidate) -> bool:
        return file.suffix == ".xml" and "<annotations>" in read_start(file.path, _START_BYTES)

    def read(self, file: Candidate) -> None:
        tree = parse_xml(file.path, file.text)
        labels = {image.attrib["name"]: _label(file.path, image) for image in tree.iterfind("image")}
        if not any(label.shapes for label in labels.values()):
            return
        self.notes.assume(
            "CVAT shapes are drawn by their z order. Its points, lines and tags cover no area and are left out."
        )
        self.drawings.listed[file.path] = labels
        declared = tree.iterfind("meta//labels/label/name")
        self.drawings.categories[file.path] = [tidy(name.text or "") for name in declared]


def _label(path: Path, image: Element) -> Label:
    height, width = int(image.attrib["height"]), int(image.attrib["width"])
    shapes = []
    for element in sorted(image, key=lambda element: int(element.get("z_order", 0))):
        name = tidy(element.get("label", ""))
        if element.tag == "mask":
            shapes.append(_brush_mask(name, element.attrib, image_pixels=height * width))
        elif element.tag in _OUTLINES:
            points = _OUTLINES[element.tag](element.attrib)
            points = _rotated(points, degrees=float(element.get("rotation", 0)))
            shapes.append(Shape(name, "relative", (points / (width, height)).tolist()))
    return Label(path, tuple(shapes), (height, width))


def _brush_mask(name: str, fields: dict[str, str], image_pixels: int) -> Shape:
    """Runs along the rows of a box, by turns outside and inside the mask."""
    left, top, width, height = (int(fields[key]) for key in ("left", "top", "width", "height"))
    runs = [int(text) for text in fields["rle"].split(",")]
    if sum(runs) != width * height or width * height > image_pixels:
        raise ValueError(f"a mask of {name} does not fill its box")
    is_inside = np.arange(len(runs)) % 2 == 1
    return Shape(name, "bitmap", (left, top, np.repeat(is_inside, runs).reshape(height, -1)))


def _polygon(fields: dict[str, str]) -> np.ndarray:
    return np.array([[float(text) for text in point.split(",")] for point in fields["points"].split(";")])


def _box(fields: dict[str, str]) -> np.ndarray:
    left, top, right, bottom = (float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def _ellipse(fields: dict[str, str]) -> np.ndarray:
    x, y, radius_x, radius_y = (float(fields[key]) for key in ("cx", "cy", "rx", "ry"))
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_POINTS, endpoint=False)
    return np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], axis=1)


_OUTLINES = {"polygon": _polygon, "box": _box, "ellipse": _ellipse}


def _rotated(points: np.ndarray, degrees: float) -> np.ndarray:
    """Clockwise about their centre."""
    if not degrees:
        return points
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    centre = points.mean(axis=0)
    return (points - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre
