"""Label Studio's own exports, JSON and JSON-MIN: which annotation of which image, and with which classes."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.shapes.base import (
    Candidate,
    Region,
    ShapeFile,
    ShapeFormat,
    Size,
    file_name,
    own_tables,
)
from maskwright.datasets.shapes.fields import Row, Table, class_name
from maskwright.datasets.shapes.label_studio_regions import GEOMETRY_KEYS, has_geometry, image_size, shape_of
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.spec import LabelFormat

Json = dict[str, Any]
_SIZE_KEYS = ("original_width", "original_height")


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


def _read_label_studio(file: Candidate, _: LabelFormat, notes: Notes) -> ShapeFile:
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
            sizes[image] = sizes[image] or image_size(results[0].value)
            shape_and_area = shape_of(results[0].value)
            if shape_and_area is None:
                found.passed_over["key point or empty region"] += 1
            else:
                found.regions.append(Region(*shape_and_area, image))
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
    """The field of a task that is its picture: the only one, the one that the regions point to, or `image`."""
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    pictures = {key: value for key, value in texts.items() if is_raster(Path(file_name(value)))}
    if len(targets) > 1:
        raise ValueError("a task has regions on several images, and only one image for each task is read")
    if len(pictures) == 1:
        return next(iter(pictures.values()))
    for key in (*targets, "image", "img"):
        if key in texts:
            return texts[key]
    raise ValueError(f"none of a task's fields ({', '.join(data)}) is plainly its image, so call that one `image`")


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
