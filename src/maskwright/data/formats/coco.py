"""COCO instances: polygons, and RLE as a list or as a string."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from maskwright.data import notes
from maskwright.data.formats import geometry
from maskwright.data.formats.base import Candidate, DrawnShape, ShapeFile, ShapeFormat, Size, required_name, stated_size
from maskwright.errors import FileError, count
from maskwright.io.rasterise import run_lengths
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

_MIN_COORDINATES = 6
"""Three points. Fewer enclose nothing."""
_FARTHEST_PIXEL = 1e6
"""pycocotools takes memory in proportion to a polygon's length."""


def _read_coco(file: Candidate, _: LabelFormat) -> ShapeFile:
    content = file.json
    if not has_outlines(content):
        raise FileError(file.path, "contains no outlines. Export polygons or masks.")
    names = _names_by_id(content["categories"])
    images = _images_by_id(content["images"])
    found = ShapeFile(file.path, is_model_made=content.get("info") == {"description": MODEL_MADE})
    dropped = crowds = 0
    for annotation in content["annotations"]:
        image_id, category_id = str(annotation["image_id"]), str(annotation["category_id"])
        if image_id not in images or category_id not in names:
            raise ValueError(
                f"annotation {annotation.get('id')} has image {image_id} and category {category_id}; one is not listed"
            )
        outline = _outline(annotation.get("segmentation"))
        if not outline and _box(annotation):
            outline = _outline(_box(annotation))
            found.boxes += 1
        if not outline:
            dropped += 1
            continue
        shape = Shape(names[category_id], "coco", outline, is_crowd=bool(annotation.get("iscrowd")))
        found.regions.append(DrawnShape(shape, _area(outline), images[image_id]["file_name"]))
        crowds += shape.is_crowd

    found.images = _sizes_by_name(images.values())
    headings = supercategories(content["categories"]) - {region.shape.name for region in found.regions}
    found.categories = [name for name in names.values() if name not in headings]
    if not is_pose(content["categories"]):
        notes.assume(
            f"{notes.name(file.path)}: small shapes are drawn over large ones; "
            f"{count(crowds, 'crowd region')} kept as their class; "
            f"{count(dropped, 'annotation')} without an outline dropped."
        )
    return found


def _is_coco(file: Candidate) -> bool:
    content = file.may_be_json_with("images", "annotations") and file.json
    if not isinstance(content, dict) or "images" not in content or not isinstance(content.get("annotations"), list):
        return False
    return all(isinstance(item, dict) for item in content["annotations"])


def has_outlines(content: Any) -> bool:
    """Whether this COCO file has a `segmentation`. Files of captions or boxes have none."""
    return any(annotation.get("segmentation") for annotation in content["annotations"])


def _box(annotation: dict[str, Any]) -> list[float]:
    """As a flat polygon. Empty if there is none."""
    left, top, width, height = map(float, (annotation.get("bbox") or [0] * 4)[:4])
    if width <= 0 or height <= 0:
        return []
    return geometry.box(left, top, left + width, top + height).ravel().tolist()


def is_pose(categories: list[dict[str, Any]]) -> bool:
    """Whether every category has key points, as in `person_keypoints.json`."""
    return all(category.get("keypoints") for category in categories)


def supercategories(categories: list[dict[str, Any]]) -> set[str | None]:
    """The names that other categories are filed under. Roboflow lists `animals` as a category beside `cat`."""
    return {item.get("supercategory") for item in categories if item.get("supercategory") != item["name"]}


def _names_by_id(categories: list[dict[str, Any]]) -> dict[str, str]:
    """In the order of the ids, which may be numbers or text: 2 comes before 10."""
    names: dict[str, str] = {}
    for category in categories:
        key, name = str(category["id"]), required_name(category["name"])
        if names.setdefault(key, name) != name:
            raise ValueError(f"the categories {names[key]!r} and {name!r} have the same id")
    return {key: names[key] for key in sorted(names, key=lambda key: (len(key), key))}


def _images_by_id(images: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    by_id = {str(image["id"]): image for image in images}
    if len(by_id) < len(images):
        raise ValueError("two images have the same id")
    return by_id


def _sizes_by_name(images: Iterable[dict[str, Any]]) -> dict[str, Size | None]:
    sizes: dict[str, Size | None] = {}
    for image in images:
        if image["file_name"] in sizes:
            raise ValueError(f"{image['file_name']} is listed twice")
        sizes[image["file_name"]] = stated_size(image, "height", "width")
    return sizes


def _outline(segmentation: Any) -> Any:
    """An RLE, or a list of polygons that may be empty."""
    if isinstance(segmentation, dict):
        return {"size": segmentation["size"], "counts": segmentation["counts"]}
    if not segmentation:
        return []
    if not isinstance(segmentation[0], list):  # One polygon, without the list around it.
        segmentation = [segmentation]
    polygons = [list(map(float, polygon)) for polygon in segmentation if len(polygon) >= _MIN_COORDINATES]
    for polygon in polygons:
        if len(polygon) % 2 or not all(abs(number) < _FARTHEST_PIXEL for number in polygon):
            raise ValueError("a polygon has an odd count of coordinates, or one beyond a million pixels")
    return polygons


def _area(outline: Any) -> float:
    """Measured, because exports often put 0 or the box's area in the field `area`."""
    if isinstance(outline, dict):
        runs_inside = run_lengths(outline)[1::2]
        return sum(runs_inside)
    return sum(geometry.area(np.reshape(polygon, (-1, 2))) for polygon in outline)


COCO = ShapeFormat(_is_coco, _read_coco, lists_images=True)
