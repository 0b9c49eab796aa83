"""YOLO: one text file for each image, with a class number and a polygon on each line."""

import re
from pathlib import Path

import numpy as np

from maskwright.data import notes
from maskwright.data.formats import geometry
from maskwright.data.formats.base import Candidate, DrawnShape, ShapeFile, ShapeFormat
from maskwright.data.text import read_start, read_text, whole_number
from maskwright.errors import FileError
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

_LINE = re.compile(r"\s*\d+(?:\.0+)?(?P<coordinates>(?:[ \t]+[-+]?[\d.,]+(?:[eE][-+]?\d*)?){4,})")
_START_BYTES = 512
_BOX_COORDINATES = 4
_MIN_POLYGON_COORDINATES = 6
_OVERHANG = 0.5
"""How far past the image's edge a point may lie, as a fraction of its size. Beyond that, the numbers are pixels."""


def _is_yolo(file: Candidate) -> bool:
    return file.suffix == ".txt" and starts_with_a_shape(read_start(file.path, _START_BYTES))


def _read_yolo(file: Candidate, _: LabelFormat) -> ShapeFile:
    regions = []
    for line_number, line in enumerate(read_text(file.path).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first, *rest = line.replace(",", ".").split()
        class_number = whole_number(first)
        coordinates = np.array([float(text) for text in rest])
        if len(coordinates) == _BOX_COORDINATES:
            notes.assume("Boxes among the YOLO polygons are drawn as filled rectangles.")
            centre, half = coordinates[:2], coordinates[2:] / 2
            coordinates = geometry.box(*(centre - half), *(centre + half)).ravel()
        if class_number is None or class_number < 0 or not is_relative_polygon(coordinates):
            raise FileError(
                file.path, f"has no class number and x y pairs from 0 to 1 on line {line_number}. Export it again."
            )
        points = coordinates.reshape(-1, 2)
        regions.append(DrawnShape(Shape(str(class_number), "relative", points.tolist()), geometry.area(points)))
    notes.assume("YOLO polygons: class 0 is the first class after background; small shapes are drawn over large ones.")
    return ShapeFile(file.path, regions)


def starts_with_a_shape(text: str) -> bool:
    """A class number and four or more coordinates with a fraction: `0 0.5 0.5 0.1 0.1`, but not `1 128 64 128 255`."""
    match = _LINE.match(text)
    return match is not None and re.search("[.,]", match["coordinates"]) is not None


def is_relative_polygon(coordinates: np.ndarray) -> bool:
    """Three or more x y pairs, from about 0 to about 1: `0 0 1.02 0 1 1`, but not `0 0 640 0 640 480`."""
    if len(coordinates) < _MIN_POLYGON_COORDINATES or len(coordinates) % 2:
        return False
    return bool(((coordinates > -_OVERHANG) & (coordinates < 1 + _OVERHANG)).all())


def may_hold_a_polygon(path: Path) -> bool:
    try:
        lines = read_text(path).split("\n")
    except FileError:
        return True  # So that it is claimed, and its fault reported.
    return any(len(line.split()[1:]) >= _MIN_POLYGON_COORDINATES for line in lines)


YOLO = ShapeFormat(_is_yolo, _read_yolo)
