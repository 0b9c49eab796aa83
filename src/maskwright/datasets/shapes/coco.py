"""COCO instances: polygons, and RLE as a list or as a string."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.datasets.shapes import outlines
from maskwright.datasets.shapes.base import Candidate, ShapeFormat, as_model_made, required_name, small_over_large
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.errors import count
from maskwright.rasters.drawing import run_lengths
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.sample import Label, Shape

_LEAST_COORDINATES = 6
"""Three points. Fewer enclose nothing."""
_FARTHEST_PIXEL = 1e6
"""pycocotools takes memory in proportion to a polygon's length."""


class Coco(ShapeFormat):
    def __init__(self, files: list[Path], drawings: Drawings, notes: Notes, class_field: str | None) -> None:
        super().__init__(files, drawings, notes, class_field)
        self._pose_files: list[Path] = []
        self._boxes: dict[Path, int] = {}
        """By each file that was read: how many of its annotations have a box and no outline."""

    def claims(self, file: Candidate) -> bool:
        return file.may_be_json_with("images", "annotations") and is_coco(file.json)

    def read(self, file: Candidate) -> None:
        content = file.json
        if not has_outlines(content):
            self._leave_out(file.path, content["annotations"])
            return
        names = _names_by_id(content["categories"])
        images = _images_by_id(content["images"])
        shapes: dict[str, list[tuple[Shape, float]]] = defaultdict(list)
        dropped = crowds = boxes = 0
        for annotation in content["annotations"]:
            image_id, category_id = str(annotation["image_id"]), str(annotation["category_id"])
            if image_id not in images or category_id not in names:
                raise ValueError(
                    f"annotation {annotation.get('id')} has image {image_id} and category {category_id}; "
                    "one is not listed"
                )
            outline = _outline(annotation.get("segmentation"))
            if not outline and _box(annotation):
                outline = _outline(_box(annotation))
                boxes += 1
            if not outline:
                dropped += 1
                continue
            shape = Shape(names[category_id], "coco", outline, is_crowd=bool(annotation.get("iscrowd")))
            shapes[image_id].append((shape, _area(outline)))
            crowds += shape.is_crowd

        labels = _labels_by_name(file.path, images, shapes)
        drawn = {shape.name for label in labels.values() for shape in label.shapes or ()}
        headings = supercategories(content["categories"]) - drawn
        is_marked = content.get("info") == {"description": MODEL_MADE}
        self.drawings.listed[file.path] = as_model_made(labels) if is_marked else labels
        self._boxes[file.path] = boxes
        self.drawings.categories[file.path] = [name for name in names.values() if name not in headings]
        if is_pose(content["categories"]):
            self._pose_files.append(file.path)
        else:
            self.notes.assume(
                f"{self.notes.name(file.path)}: small shapes are drawn over large ones; "
                f"{count(crowds, 'crowd region')} kept as their class; "
                f"{count(dropped, 'annotation')} without an outline dropped."
            )

    def _leave_out(self, path: Path, annotations: list[dict[str, Any]]) -> None:
        if any("segments_info" in annotation for annotation in annotations):
            return  # The panoptic form is described with the other formats that are not read.
        if not any("bbox" in annotation for annotation in annotations):
            self.notes.leave_out("COCO file(s) without shapes", path)
            return
        message = "This COCO file holds only boxes, which do not outline objects. Export polygons or masks to use it."
        self.notes.warn("unsupported", message, path)
        self.notes.leave_out("COCO file(s) of boxes alone", path)

    def finish(self) -> None:
        """`person_keypoints.json` repeats some outlines of `instances.json`, so it counts only where it is alone."""
        if len(self._pose_files) < len(self._boxes):
            for path in self._pose_files:
                del self.drawings.listed[path], self._boxes[path]
                self.notes.assume(f"{self.notes.name(path)} holds key points, and gives way to the other annotations.")
                self.notes.leave_out("COCO file(s) of key points", path)
        for path, boxes in self._boxes.items():
            if boxes:
                message = f"{count(boxes, 'annotation')} with a box and no outline: drawn as filled rectangles."
                self.notes.warn("shapes", f"{message} Outline them for exact labels.", path)


def is_coco(content: Any) -> bool:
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
    return outlines.box(left, top, left + width, top + height).ravel().tolist()


def is_pose(categories: list[dict[str, Any]]) -> bool:
    """Whether every category has key points, as in `person_keypoints.json`."""
    return all(category.get("keypoints") for category in categories)


def supercategories(categories: list[dict[str, Any]]) -> set[str | None]:
    """The names that other categories are filed under. Roboflow lists `animals` as a category beside `cat`."""
    return {item.get("supercategory") for item in categories if item.get("supercategory") != item["name"]}


def _names_by_id(categories: list[dict[str, Any]]) -> dict[str, str]:
    """In the order of the ids, which may be numbers or text: 2 comes before 10."""
    names = {str(category["id"]): required_name(category["name"]) for category in categories}
    return {key: names[key] for key in sorted(names, key=lambda key: (len(key), key))}


def _images_by_id(images: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    by_id = {str(image["id"]): image for image in images}
    if len(by_id) < len(images):
        raise ValueError("two images have the same id")
    return by_id


def _labels_by_name(
    path: Path, images: dict[str, dict[str, Any]], shapes: dict[str, list[tuple[Shape, float]]]
) -> dict[str, Label]:
    labels = {}
    for image_id, image in images.items():
        if image["file_name"] in labels:
            raise ValueError(f"{image['file_name']} is listed twice")
        has_size = image.get("height") and image.get("width")
        size = (int(image["height"]), int(image["width"])) if has_size else None
        labels[image["file_name"]] = Label(path, small_over_large(shapes.get(image_id, [])), size)
    return labels


def _outline(segmentation: Any) -> Any:
    """An RLE, or a list of polygons that may be empty."""
    if isinstance(segmentation, dict):
        return {"size": segmentation["size"], "counts": segmentation["counts"]}
    if not segmentation:
        return []
    if not isinstance(segmentation[0], list):  # One polygon, without the list around it.
        segmentation = [segmentation]
    polygons = [list(map(float, polygon)) for polygon in segmentation if len(polygon) >= _LEAST_COORDINATES]
    for polygon in polygons:
        if len(polygon) % 2 or not all(abs(number) < _FARTHEST_PIXEL for number in polygon):
            raise ValueError("a polygon has an odd count of coordinates, or one beyond a million pixels")
    return polygons


def _area(outline: Any) -> float:
    """Measured, because exports often put 0 or the box's area in the field `area`."""
    if isinstance(outline, dict):
        runs_inside = run_lengths(outline)[1::2]
        return sum(runs_inside)
    return sum(outlines.area(np.reshape(polygon, (-1, 2))) for polygon in outline)
