"""Label Studio's own exports."""

import json

import numpy as np
import pytest
from helpers import problems, save, understood, write
from shape_writers import SIZE, brush, label_studio, mask_of, pixels, write_images
from shape_writers import label_studio_result as result
from shape_writers import label_studio_task as task

from maskwright import MaskwrightError, check

BOX = {"x": 25, "y": 25, "width": 50, "height": 12.5}  # 20 wide and 4 high, at (10, 8).
CAT, DOG = (result(BOX | {"rectanglelabels": [name]}) for name in ("cat", "dog"))


def export(folder, *tasks, stems="a"):
    write(write_images(folder, stems) / "export.json", list(tasks))
    return folder


def extent(folder):
    rows, columns = np.nonzero(understood(folder)[1]["images/a"])
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def test_a_rectangle_turns_clockwise_about_its_corner(tmp_path):
    assert extent(export(tmp_path, task("a", result(BOX | {"rotation": 90})))) == (6, 8, 10, 28)


def test_an_ellipse_turns_about_its_centre(tmp_path):
    ellipse = {"x": 50, "y": 50, "radiusX": 25, "radiusY": 12.5, "rotation": 90}
    assert extent(export(tmp_path, task("a", result(ellipse)))) == (16, 6, 24, 26)


@pytest.mark.parametrize("alpha", [255, 1])
def test_a_brush_and_its_separate_label_are_one_region_beside_a_rectangle(tmp_path, alpha):
    stroke = {"format": "rle", "rle": brush(mask_of([("", (0, 0, 5, 3))], [""]), alpha)}
    export(tmp_path, task("a", result(stroke, control="wand"), result(stroke | {"labels": ["dog"]}), CAT))
    assert pixels(tmp_path) == {"cat": 80, "dog": 15}


def test_a_brush_that_is_cut_short_is_an_error(tmp_path):
    with pytest.raises(MaskwrightError, match="cut short"):
        check(export(tmp_path, task("a", result({"rle": brush(np.ones(SIZE, int))[:50]}))))


@pytest.mark.parametrize(("marks", "expected"), [({}, "dog"), ({"ground_truth": True}, "cat")])
def test_of_several_annotations_the_ground_truth_or_the_latest_counts(tmp_path, marks, expected):
    annotations = [{"result": [DOG], "updated_at": "2024-02"}, {"result": [CAT], "updated_at": "2024-01", **marks}]
    export(tmp_path, task("a") | {"annotations": annotations})
    assert pixels(tmp_path) == {expected: 80}
    assert "Several annotations" in problems(check(tmp_path), "duplicate")[0].message


def test_predictions_and_skipped_tasks_are_no_labels_but_an_empty_annotation_is(tmp_path):
    skipped = task("b") | {"annotations": [{"result": [DOG], "was_cancelled": True}]}
    predicted = task("c") | {"annotations": [], "predictions": [{"result": [DOG]}]}
    export(tmp_path, task("a", CAT), skipped, predicted, task("d"), stems="abcd")
    assert list(understood(tmp_path)[1]) == ["images/a", "images/d"]
    assert pixels(tmp_path) == {"cat": 80}
    with pytest.raises(MaskwrightError, match="Predictions are not labels"):
        check(export(tmp_path, predicted))


def test_two_lists_of_labels_on_one_region_are_asked_about(tmp_path):
    regions = [
        result(BOX | {"y": y, "labels": [name]}, control=control)
        for y, names in ((25, ("cat", "old")), (50, ("dog", "young")))
        for control, name in zip(("animal", "age"), names, strict=True)
    ]
    with pytest.raises(MaskwrightError, match="--class-field animal for cat, dog; --class-field age for old, young"):
        check(export(tmp_path, task("a", *regions)))
    assert pixels(tmp_path, class_field="age") == {"old": 80, "young": 80}


def test_key_points_are_mentioned(tmp_path):
    export(tmp_path, task("a", CAT, result({"x": 5, "y": 5, "width": 1, "keypointlabels": ["nose"]})))
    assert "1 key point" in problems(check(tmp_path), "shapes")[0].message


def test_an_export_without_its_images_names_them(tmp_path):
    label_studio(tmp_path)
    with pytest.raises(MaskwrightError, match=r"none is here: 5e2cfa6e-a\.tif, 5e2cfa6e-b\.tif") as raised:
        check(tmp_path)
    assert "is not read" not in str(raised.value)


def test_a_real_brush_equals_label_studios_own_masks(real_data, tmp_path):
    folder = real_data / "formats" / "label-studio" / "brush"
    write(tmp_path / "export.json", json.loads((folder / "exported.json").read_text())[:1])
    save(tmp_path / "video19-frame0-06-39.42.png", np.full((720, 1280), 128, np.uint8))
    found, masks = understood(tmp_path)
    assert [item.name for item in found.classes] == ["background", "Fire"]
    theirs = np.max([np.load(path) for path in folder.glob("input/task-91-*.npy")], axis=0)
    np.testing.assert_array_equal(masks["video19-frame0-06-39.42"], theirs >= 128)
