"""Label Studio's exports, JSON and JSON-MIN."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.formats import geometry
from maskwright.data.formats.base import (
    Candidate,
    DrawnShape,
    Row,
    ShapeFile,
    ShapeFormat,
    Size,
    Table,
    class_name,
    file_name,
    own_tables,
    stated_size,
)
from maskwright.data.listing import is_raster
from maskwright.errors import count
from maskwright.io.rasterise import Runs
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

GEOMETRY_KEYS = ("rle", "points", "x", "y", "width", "height", "radiusX", "radiusY", "rotation")
_UNREAD_TOOLS = {"imageDataURL": "Bitmask", "vertices": "Vector"}
_CHANNELS = 4
"""A brush stores RGBA, and its stroke is in the alpha."""
Json = dict[str, Any]
_SIZE_KEYS = ("original_height", "original_width")


def has_geometry(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in ("rle", "points", "x", *_UNREAD_TOOLS))


def shape_of(value: dict[str, Any]) -> tuple[Shape, float] | None:
    """The region without a name, and its fraction of the image. None if it has no area."""
    for key, tool in _UNREAD_TOOLS.items():
        if key in value:
            raise ValueError(f"regions of the {tool} tool are not read, though a COCO or PNG export of them is")
    if "rle" in value:
        height, width = _needed_size(value)
        runs = brush_runs(bytes(list(value["rle"])), height * width)
        return (Shape("", "runs", runs), runs.area / (height * width)) if runs.area else None
    points = _outline(value)
    if points is None:
        return None
    return Shape("", "relative", (points / 100).tolist()), geometry.area(points / 100)


def _outline(value: dict[str, Any]) -> np.ndarray | None:
    """A rectangle turns about its top left corner, and an ellipse about its centre. Both are at `x` and `y`."""
    if "points" in value:
        return geometry.checked(value["points"]) if len(value["points"]) > 2 else None
    x, y = float(value["x"]), float(value["y"])
    if "radiusX" in value:
        points = geometry.ellipse(x, y, value["radiusX"], value["radiusY"])
    elif "height" in value:
        points = geometry.box(x, y, x + value["width"], y + value["height"])
    else:
        return None
    if value.get("rotation"):
        scale = np.array(_needed_size(value)[::-1])  # Angles hold in pixels, and not in percentages.
        points = geometry.rotated(points * scale, value["rotation"], about=scale * (x, y)) / scale
    return geometry.checked(points)


def _needed_size(value: dict[str, Any]) -> tuple[int, int]:
    size = stated_size(value, *_SIZE_KEYS)
    if size is None:
        raise KeyError("original_width")
    return size


def brush_runs(data: bytes, pixels: int) -> Runs:
    """Where a brush is over half as opaque as at its most. Its edges are smoothed, so that is its true outline."""
    start, spans = 0, []
    for level, length in _levels(data, pixels * _CHANNELS):
        first, end = start // _CHANNELS, (start + length) // _CHANNELS  # The pixels whose alpha is among these.
        if level and end > first:
            spans.append((first, end - first, level))
        start += length
    starts, lengths, levels = np.array(spans, np.int64).reshape(-1, 3).T
    inside = 2 * levels > levels.max(initial=0)
    return Runs(starts[inside], lengths[inside], down_columns=False)


def _levels(data: bytes, expected: int) -> Iterator[tuple[int, int]]:
    """Each value, and how often it repeats.

    The stream of bits starts with the count of values, the bits of a value, and four choices for the bits of a length.
    Each block then says whether it repeats one value or lists several, which choice it takes, and its length.
    """
    bits = _Bits(data)
    if bits.take(32) != expected:
        raise ValueError("a brush mask does not have the size of its image")
    value_bits = bits.take(5) + 1
    length_bits = [bits.take(4) + 1 for _ in range(4)]
    done = 0
    while done < expected:
        repeats = bits.take(1)
        length = bits.take(length_bits[bits.take(2)]) + 1
        if repeats:
            yield bits.take(value_bits), length
        else:
            yield from ((bits.take(value_bits), 1) for _ in range(length))
        done += length


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._digits = (np.unpackbits(np.frombuffer(data, np.uint8)) + ord("0")).tobytes()
        self._place = 0

    def take(self, number: int) -> int:
        digits = self._digits[self._place : self._place + number]
        if len(digits) < number:
            raise ValueError("a brush mask is cut short")
        self._place += number
        return int(digits, 2)


class _Result(NamedTuple):
    control: str
    """The name of the tool or of the list of labels that made it."""
    value: Json
    """With the image's size, as in JSON-MIN."""


class _Annotation(NamedTuple):
    image: str
    results: list[_Result]
    rank: tuple[bool, str]
    """Whether it is marked as the ground truth, and when it was last changed."""


def _is_label_studio(file: Candidate) -> bool:
    if not file.may_be_json_with("from_name", "annotation_id"):
        return False
    return any(_is_task(record) or _is_min_record(record) for record in _records(file.json))


def _read_label_studio(file: Candidate, _: LabelFormat) -> ShapeFile:
    records = _records(file.json)
    is_model_made = all(map(_is_from_predict, records))
    if is_model_made:
        records = [record | {"annotations": record["predictions"]} for record in records]
    by_image: dict[str, list[_Annotation]] = defaultdict(list)
    unfinished = 0
    for record in records:
        annotations = list(_annotations(record))
        unfinished += not annotations
        for annotation in annotations:
            by_image[annotation.image].append(annotation)

    sizes: dict[str, Size | None] = dict.fromkeys(by_image)
    rows: list[Row] = []
    found = ShapeFile(file.path, images=sizes, tables=[Table(file.path, rows)], is_model_made=is_model_made)
    for image, annotations in by_image.items():
        for results in _regions(_best(annotations).results):
            sizes[image] = sizes[image] or stated_size(results[0].value, *_SIZE_KEYS)
            shape_and_area = shape_of(results[0].value)
            if shape_and_area is None:
                found.passed_over["key point or empty region"] += 1
            else:
                found.regions.append(DrawnShape(*shape_and_area, image))
                rows.append(_attributes(results))
    if not found.regions:
        message = "No submitted annotation in this Label Studio export has a region. Predictions are not labels."
        notes.warn("unsupported", message, file.path)
        notes.leave_out("Label Studio export(s) without submitted regions", file.path)
        return found

    notes.assume("Label Studio regions are filled, small over large. A brush counts where it is half opaque.")
    if unfinished:
        notes.assume(
            f"{notes.name(file.path)}: {count(unfinished, 'task')} with no submitted annotation left out. "
            "Drafts, predictions and skipped tasks are not labels."
        )
    contested = [image for image, annotations in by_image.items() if len(annotations) > 1]
    if contested:
        message = (
            f"Several annotations label {count(len(contested), 'image')}, such as {file_name(contested[0])}. "
            "The one marked as ground truth is used, or else the latest."
        )
        notes.warn("duplicate", message, file.path)
    return found


def _records(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _is_task(record: Any) -> bool:
    if not isinstance(record, dict) or not isinstance(record.get("data"), dict):
        return False
    return any(isinstance(record.get(key), list) for key in ("annotations", "completions", "predictions"))


def _is_from_predict(record: Any) -> bool:
    """A task as `predict` wrote it. Once Label Studio has exported it, only its annotations count."""
    is_bare = isinstance(record, dict) and record.keys() == {"data", "predictions"}
    return is_bare and [one.get("model_version") for one in record["predictions"]] == [MODEL_MADE]


def _is_min_record(record: Any) -> bool:
    return isinstance(record, dict) and "annotation_id" in record and "annotator" in record


def _annotations(record: Json) -> Iterator[_Annotation]:
    """Those that were submitted. A record of JSON-MIN is one annotation, with a list for each control."""
    if not _is_task(record):
        if record.get("annotation_id") and not record.get("was_cancelled"):
            lists = {control: values for control, values in record.items() if isinstance(values, list)}
            results = [_Result(control, value) for control in lists for value in lists[control] if has_geometry(value)]
            yield _Annotation(_image(record, set()), results, _rank(record))
        return
    for annotation in record.get("annotations") or record.get("completions") or ():
        if annotation.get("was_cancelled") or annotation.get("skipped"):
            continue
        regions = [result for result in annotation["result"] if has_geometry(result.get("value"))]
        if any(result.get("item_index") for result in regions):
            raise ValueError("a task has regions on several images, and only one image for each task is read")
        results = [
            _Result(str(result["from_name"]), result["value"] | {key: result.get(key) for key in _SIZE_KEYS})
            for result in regions
        ]
        targets = {result.get("to_name") for result in regions}
        yield _Annotation(_image(record["data"], targets), results, _rank(annotation))


def _rank(annotation: Json) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or annotation.get("created_at") or "")


def _best(annotations: list[_Annotation]) -> _Annotation:
    return max(reversed(annotations), key=lambda annotation: annotation.rank)


def _image(data: Json, targets: set[str]) -> str:
    """The field of a task that is its image: the only one, the one that the regions point to, or `image`."""
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    images = {key: value for key, value in texts.items() if is_raster(Path(file_name(value)))}
    if len(targets) > 1:
        raise ValueError("a task has regions on several images, and only one image for each task is read")
    if len(images) == 1:
        return next(iter(images.values()))
    for key in (*targets, "image", "img"):
        if key in texts:
            return texts[key]
    raise ValueError(f"none of a task's fields ({', '.join(data)}) is clearly its image, so call that one `image`")


def _regions(results: list[_Result]) -> list[list[_Result]]:
    """The tool, the labels and each choice give a result for one region, and all repeat its geometry."""
    by_geometry = defaultdict(list)
    for result in results:
        by_geometry[json.dumps([result.value.get(key) for key in GEOMETRY_KEYS])].append(result)
    return list(by_geometry.values())


def _attributes(results: list[_Result]) -> Row:
    """A field for each control. Where one list of labels speaks, that is the `class`, whatever it is called."""
    labels: dict[str, set[str]] = defaultdict(set)
    choices: Row = {}
    for control, value in results:
        for key, chosen in value.items():
            if key.endswith("labels") and chosen:
                labels[control].update(map(class_name, chosen))
            elif key in ("choices", "taxonomy", "text"):
                choices[control] = chosen
    row = choices | {control: sorted(names) for control, names in labels.items()}
    if len(labels) == 1:
        row["class"] = sorted(*labels.values())
    return row


LABEL_STUDIO = ShapeFormat(
    _is_label_studio, _read_label_studio, own_tables, lists_images=True, comes_second=lambda _: True
)
