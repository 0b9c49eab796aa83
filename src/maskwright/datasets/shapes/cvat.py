"""CVAT's own XML for images: polygons, boxes, ellipses and brush masks."""

import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.text import MOST_JSON_BYTES, decode, read_text, tidy
from maskwright.errors import FileError
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape


def read(path: Path, drawings: Drawings, notes: Notes) -> None:
    """Add the file to `drawings` if it is one of CVAT's."""
    with path.open("rb") as stream:
        if "<annotations>" not in decode(stream.read(1024), partial=True):
            return
    text = read_text(path, MOST_JSON_BYTES)
    if "<!DOCTYPE" in text:
        raise FileError(path, "has a DOCTYPE, which CVAT does not write and which is not read. Export it again.")
    try:
        tree = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise FileError(path, f"is not valid XML ({error}). Export it again.") from None
    labels = {}
    for image in tree.iterfind("image"):
        size = (int(image.attrib["height"]), int(image.attrib["width"]))
        drawn = sorted(image, key=lambda element: int(element.get("z_order", 0)))
        labels[image.attrib["name"]] = Label(path, tuple(filter(None, (_shape(item, size) for item in drawn))), size)
    if any(label.shapes for label in labels.values()):
        notes.assume(
            "CVAT shapes are drawn by their z order. Its points, lines and tags cover no area and are left out."
        )
        drawings.listed[path] = labels
        drawings.categories[path] = [tidy(name.text or "") for name in tree.iterfind("meta//labels/label/name")]


def _shape(element: ElementTree.Element, size: tuple[int, int]) -> Shape | None:
    fields = element.attrib
    name = tidy(fields.get("label", ""))
    if element.tag == "mask":
        left, top, width, height = (int(fields[key]) for key in ("left", "top", "width", "height"))
        lengths = [int(text) for text in fields["rle"].split(",")]
        if sum(lengths) != width * height or width * height > size[0] * size[1]:
            raise ValueError(f"a mask of {name} does not fill its box")
        return Shape(
            name, "bitmap", (left, top, np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, -1))
        )
    if element.tag == "polygon":
        points = np.array([[float(text) for text in point.split(",")] for point in fields["points"].split(";")])
    elif element.tag == "box":
        x, y, x2, y2 = (float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
        points = np.array([[x, y], [x2, y], [x2, y2], [x, y2]])
    elif element.tag == "ellipse":
        x, y, across, down = (float(fields[key]) for key in ("cx", "cy", "rx", "ry"))
        turn = np.linspace(0, 2 * math.pi, 180, endpoint=False)
        points = np.stack([x + across * np.cos(turn), y + down * np.sin(turn)], 1)
    else:
        return None
    if angle := math.radians(float(fields.get("rotation", 0))):
        cos, sin = math.cos(angle), math.sin(angle)
        points = (points - points.mean(0)) @ np.array([[cos, sin], [-sin, cos]]) + points.mean(0)
    return Shape(name, "relative", (points / size[::-1]).tolist())
