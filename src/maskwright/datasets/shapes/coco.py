"""COCO instances: polygons, and RLE as a list or as a string."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from maskwright.datasets.text import tidy
from maskwright.errors import count
from maskwright.rasters.drawing import run_lengths
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape


def recognises(content: Any) -> bool:
    notes = content.get("annotations") if isinstance(content, dict) and "images" in content else None
    return isinstance(notes, list) and any(isinstance(note, dict) and note.get("segmentation") for note in notes)


def is_pose(content: dict[str, Any]) -> bool:
    return all(category.get("keypoints") for category in content["categories"])


def read(path: Path, content: dict[str, Any], notes: Notes) -> tuple[dict[str, Label], list[str]]:
    """Each listed image's label, and the categories in the order of their ids."""
    categories = {str(item["id"]): tidy(str(item["name"])) for item in sorted(content["categories"], key=_id_order)}
    images = {str(image["id"]): image for image in content["images"]}
    if len(images) < len(content["images"]):
        raise ValueError("two images have the same id")
    drawn: dict[str, list[tuple[float, Shape]]] = defaultdict(list)
    dropped = crowds = 0
    for note in content["annotations"]:
        image, category = str(note["image_id"]), str(note["category_id"])
        if image not in images or category not in categories:
            raise ValueError(
                f"annotation {note.get('id')} has image {image} and category {category}; one is not listed"
            )
        outline = _outline(note.get("segmentation"))
        if outline:
            drawn[image].append((_area(outline), Shape(categories[category], "coco", outline)))
        dropped += not outline
        crowds += bool(outline and note.get("iscrowd"))
    if not is_pose(content):
        notes.assume(
            f"{notes.name(path)}: small shapes are drawn over large ones; {count(crowds, 'crowd region')} "
            f"kept as their class; {count(dropped, 'annotation')} without an outline dropped."
        )
    labels: dict[str, Label] = {}
    for key, image in images.items():
        if image["file_name"] in labels:
            raise ValueError(f"{image['file_name']} is listed twice")
        size = (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None
        shapes = tuple(shape for _, shape in sorted(drawn[key], key=lambda item: -item[0]))
        labels[image["file_name"]] = Label(path, shapes, size)
    used = {shape.name for shapes in drawn.values() for _, shape in shapes}
    parents = {item.get("supercategory") for item in content["categories"] if item.get("supercategory") != item["name"]}
    return labels, [name for name in categories.values() if name in used or name not in parents]


def _id_order(category: dict[str, Any]) -> tuple[int, str]:
    return len(str(category["id"])), str(category["id"])


def _outline(segmentation: Any) -> Any:
    if isinstance(segmentation, dict):
        return {"size": segmentation["size"], "counts": segmentation["counts"]}
    polygons = segmentation or []
    if polygons and not isinstance(polygons[0], list):
        polygons = [polygons]
    polygons = [[float(number) for number in polygon] for polygon in polygons if len(polygon) >= 6]
    if any(len(polygon) % 2 or not all(abs(number) < 1e6 for number in polygon) for polygon in polygons):
        raise ValueError("a polygon has an odd count of coordinates, or one beyond a million pixels")
    return polygons


def _area(outline: Any) -> float:
    """Measured, because exports often put 0 or the box's area in the field `area`."""
    if isinstance(outline, dict):
        return sum(run_lengths(outline)[1::2])
    return sum(abs(math.fsum(p[i - 2] * p[i + 1] - p[i] * p[i - 1] for i in range(0, len(p), 2))) / 2 for p in outline)
