"""YOLO: one text file for each image, with a class number and a polygon on each line."""

import re
from pathlib import Path

import numpy as np

from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.shapes import outlines
from maskwright.datasets.shapes.base import Candidate, ShapeFormat, small_over_large
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.shapes.yolo_pose import are_poses
from maskwright.datasets.text import read_start, read_text, whole_number
from maskwright.errors import FileError
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape

_LINE = re.compile(r"\s*\d+(?:\.0+)?(?P<coordinates>(?:[ \t]+[-+]?[\d.,]+(?:[eE][-+]?\d*)?){4,})")
_START_BYTES = 512
_BOX_COORDINATES = 4
_LEAST_POLYGON_COORDINATES = 6
_OVERHANG = 0.5
"""How far past the image's edge a point may lie, as a share of its size. Beyond that, the numbers are pixels."""
_CORNER_DIRECTIONS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


class Yolo(ShapeFormat):
    """Nothing in a YOLO file names the format, so it is known by all of the folder's text files together."""

    def __init__(self, files: list[Path], drawings: Drawings, notes: Notes, class_field: str | None) -> None:
        super().__init__(files, drawings, notes, class_field)
        texts = (path for path in files if path.suffix.lower() == ".txt")
        self._with_shapes = dict.fromkeys(path for path in texts if starts_with_a_shape(read_start(path, _START_BYTES)))
        self._folder_names = {path.parent.name for path in self._with_shapes}
        self._has_polygons = any(map(_may_hold_a_polygon, self._with_shapes))
        self._are_poses = self._has_polygons and are_poses(self._with_shapes, files)
        self._has_images = any(map(is_raster, files))

    def claims(self, file: Candidate) -> bool:
        if file.suffix != ".txt" or not self._has_polygons or self._are_poses:
            return False
        return file.path in self._with_shapes or self._stands_among_labels(file)

    def _stands_among_labels(self, file: Candidate) -> bool:
        """An empty `labels/b.txt` is the label of `b.png` if `labels/a.txt` holds shapes. `labels/notes.txt` is not."""
        if file.path.parent.name not in self._folder_names:
            return False
        if self._has_images:
            return file.is_named_like_an_image
        return file.path.stat().st_size == 0  # --masks chose these files, so there are no images to compare with.

    def read(self, file: Candidate) -> None:
        shapes = []
        for line_number, line in enumerate(read_text(file.path).split("\n"), 1):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            first, *rest = line.replace(",", ".").split()
            class_number = whole_number(first)
            coordinates = np.array([float(text) for text in rest])
            if len(coordinates) == _BOX_COORDINATES:
                self.notes.assume("Boxes among the YOLO polygons are drawn as filled rectangles.")
                coordinates = _corners_of_box(coordinates)
            if class_number is None or class_number < 0 or not is_relative_polygon(coordinates):
                raise FileError(
                    file.path, f"has no class number and x y pairs from 0 to 1 on line {line_number}. Export it again."
                )
            points = coordinates.reshape(-1, 2)
            shapes.append((Shape(str(class_number), "relative", points.tolist()), outlines.area(points)))
        self.notes.assume(
            "YOLO polygons: class 0 is the first class after background; small shapes are drawn over large ones."
        )
        self.drawings.by_file[file.path] = Label(file.path, small_over_large(shapes))

    def finish(self) -> None:
        if self._with_shapes and not self._has_polygons:
            message = "These YOLO files hold only boxes. Export polygons to use them."
            self.notes.warn("unsupported", message, *self._with_shapes)
            self.notes.leave_out("YOLO file(s) of boxes alone", *self._with_shapes)
        if self._are_poses:
            message = "These YOLO pose files hold boxes and key points, and no outlines. Export polygons to use them."
            self.notes.error("unsupported", message, *self._with_shapes)
            self.notes.leave_out("YOLO pose file(s)", *self._with_shapes)


def starts_with_a_shape(text: str) -> bool:
    """A class number and four or more coordinates with a fraction: `0 0.5 0.5 0.1 0.1`, but not `1 128 64 128 255`."""
    match = _LINE.match(text)
    return match is not None and re.search("[.,]", match["coordinates"]) is not None


def is_relative_polygon(coordinates: np.ndarray) -> bool:
    """Three or more x y pairs, from about 0 to about 1: `0 0 1.02 0 1 1`, but not `0 0 640 0 640 480`."""
    if len(coordinates) < _LEAST_POLYGON_COORDINATES or len(coordinates) % 2:
        return False
    return bool(((coordinates > -_OVERHANG) & (coordinates < 1 + _OVERHANG)).all())


def _may_hold_a_polygon(path: Path) -> bool:
    try:
        lines = read_text(path).split("\n")
    except FileError:
        return True  # So that it is claimed, and its fault reported.
    return any(len(line.split()[1:]) >= _LEAST_POLYGON_COORDINATES for line in lines)


def _corners_of_box(box: np.ndarray) -> np.ndarray:
    centre, size = box[:2], box[2:]
    return (centre + size / 2 * _CORNER_DIRECTIONS).ravel()
