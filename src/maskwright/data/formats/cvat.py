"""CVAT's own XML for images: polygons, boxes, ellipses, lines and brush masks."""

from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from maskwright.data import notes
from maskwright.data.formats import geometry
from maskwright.data.formats.base import (
    Candidate,
    DrawnShape,
    ShapeFile,
    ShapeFormat,
    Size,
    check_bitmap_size,
    required_name,
)
from maskwright.data.text import parse_xml, read_start
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

_START_BYTES = 1024
"""Enough to reach the root element."""
_WITHOUT_AREA = {"points": "point set", "skeleton": "skeleton", "cuboid": "cuboid"}


def _is_cvat(file: Candidate) -> bool:
    return file.suffix == ".xml" and "<annotations>" in read_start(file.path, _START_BYTES)


def _read_cvat(file: Candidate, _: LabelFormat) -> ShapeFile:
    tree = parse_xml(file.path, file.text)
    sizes: dict[str, Size | None] = {}
    found = ShapeFile(file.path, images=sizes, is_model_made=tree.findtext("meta/task/name") == MODEL_MADE)
    for image in tree.iterfind("image"):
        name = image.attrib["name"]
        if image.get("subset") and "/" not in name:  # A project's export has a folder for each subset.
            name = f"{image.attrib['subset']}/{name}"
        if name in sizes:
            raise ValueError(f"{name} is listed twice")
        sizes[name] = size = int(image.attrib["height"]), int(image.attrib["width"])
        found.regions += [DrawnShape(shape, image=name) for shape in _shapes(image, size, found.passed_over)]
    if not found.regions:
        return found

    notes.assume("CVAT shapes are drawn by their z order. Its tags describe whole images, and are not used.")
    if tree.find("track") is not None:
        message = 'The tracks in this file are not read, so their objects would be background. Export all of it as "CVAT for images 1.1".'
        notes.stop_new_runs("unsupported", message, file.path)
    found.categories = [required_name(name.text) for name in tree.iterfind("meta//labels/label/name")]
    return found


def _shapes(image: Element, size: Size, passed_over: Counter[str]) -> Iterator[Shape]:
    height, width = size
    for element in sorted(image, key=lambda element: int(element.get("z_order", 0))):
        if element.tag == "tag":
            continue
        name = required_name(element.get("label"))
        if element.tag == "mask":
            yield _brush_mask(name, element.attrib, image_pixels=height * width)
        elif element.tag == "polyline":
            notes.assume(f"CVAT polylines have no width, and are drawn {geometry.LINE_WIDTH} pixels wide.")
            yield geometry.line(name, _polygon(element.attrib))
        elif element.tag in _OUTLINES:
            points = _OUTLINES[element.tag](element.attrib)
            points = geometry.rotated(points, degrees=float(element.get("rotation", 0)))
            yield Shape(name, "relative", (points / (width, height)).tolist())
        else:
            passed_over[_WITHOUT_AREA.get(element.tag, element.tag)] += 1


def _brush_mask(name: str, fields: dict[str, str], image_pixels: int) -> Shape:
    """Runs along the rows of a box, by turns outside and inside the mask."""
    left, top, width, height = (int(fields[key]) for key in ("left", "top", "width", "height"))
    runs = [int(text) for text in fields["rle"].split(",")]
    check_bitmap_size(name, height, width)
    if sum(runs) != width * height or width * height > image_pixels:
        raise ValueError(f"a mask of {name} does not fill its box, or is larger than its image")
    is_inside = np.arange(len(runs)) % 2 == 1
    return Shape(name, "bitmap", (left, top, np.repeat(is_inside, runs).reshape(height, -1)))


def _polygon(fields: dict[str, str]) -> np.ndarray:
    return geometry.checked([[float(text) for text in point.split(",")] for point in fields["points"].split(";")])


def _box(fields: dict[str, str]) -> np.ndarray:
    return geometry.box(*(float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr")))


def _ellipse(fields: dict[str, str]) -> np.ndarray:
    return geometry.ellipse(*(float(fields[key]) for key in ("cx", "cy", "rx", "ry")))


_OUTLINES = {"polygon": _polygon, "box": _box, "ellipse": _ellipse}
CVAT = ShapeFormat(_is_cvat, _read_cvat, lists_images=True)
