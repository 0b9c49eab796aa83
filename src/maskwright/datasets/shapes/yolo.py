"""YOLO: one text file for each image, with a class number and a polygon on each line."""

import re
from pathlib import Path

import numpy as np

from maskwright.datasets.text import decode, fold, read_text, whole_number
from maskwright.errors import FileError
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape

_LINE = re.compile(r"\s*\d+(?:\.0+)?((?:[ \t]+[-+]?[\d.,]+(?:[eE][-+]?\d*)?){4,})")


def label_files(files: list[Path], stems: set[str], notes: Notes) -> list[Path]:
    """The text files that are YOLO labels. An empty one counts where others beside it hold polygons."""
    numbers = {path: _first_line(path) for path in files if path.suffix.lower() == ".txt"}
    drawn = [path for path, found in numbers.items() if found]
    if not any(numbers[path] > 5 or _has_polygon(path) for path in drawn):
        if drawn:
            notes.warn("unsupported", "These YOLO files hold only boxes. Export polygons to use them.", *drawn)
        return []
    folders = {path.parent.name for path in drawn}
    return [
        path
        for path, found in numbers.items()
        if found
        or (path.parent.name in folders and (fold(path.stem) in stems or (not stems and not path.stat().st_size)))
    ]


def _first_line(path: Path) -> int:
    try:
        with path.open("rb") as stream:
            match = _LINE.match(decode(stream.read(512), partial=True))
    except OSError:
        return 0
    return len(match[1].split()) if match and re.search("[.,]", match[1]) else 0


def _has_polygon(path: Path) -> bool:
    return any(len(line.split()) > 6 for line in read_text(path).split("\n"))


def read(path: Path, notes: Notes) -> Label:
    shapes = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first, *rest = line.replace(",", ".").split()
        category, values = whole_number(first), np.array([float(text) for text in rest])
        if len(values) == 4:
            notes.assume("Boxes among the YOLO polygons are drawn as filled rectangles.")
            values = (values[:2] + values[2:] / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])).ravel()
        if category is None or category < 0 or len(values) < 6 or len(values) % 2 or not (abs(values - 0.5) < 1).all():
            raise FileError(path, f"has no class number and x y pairs from 0 to 1 on line {number}. Export it again.")
        x, y = values[::2], values[1::2]
        area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1))
        shapes.append((area, Shape(str(category), "relative", values.reshape(-1, 2).tolist())))
    notes.assume("YOLO polygons: class 0 is the first class after background; small shapes are drawn over large ones.")
    return Label(path, tuple(shape for _, shape in sorted(shapes, key=lambda item: -item[0])))
