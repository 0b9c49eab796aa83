"""The VGG Image Annotator."""

import math

import pytest
from helpers import problems, understood, write
from shape_writers import pixels, via, via_csv, write_images

from maskwright import MaskwrightError, check
from maskwright.data.infer.shapes import read_drawings

RECT = {"name": "rect", "x": 2, "y": 3, "width": 10, "height": 4}
LOWER = RECT | {"y": 20, "height": 5}


def entry(*regions, name="a.tif"):
    return {"filename": name, "regions": [{"shape_attributes": s, "region_attributes": row} for s, row in regions]}


def project(folder, *regions):
    write(write_images(folder, "a") / "project.json", {"_via_img_metadata": {"a": entry(*regions)}})
    return folder


@pytest.mark.parametrize(
    ("shape", "area"),
    [
        (RECT, 40),
        ({"name": "circle", "cx": 20, "cy": 16, "r": 10}, 314),
        ({"name": "polyline", "all_points_x": [0, 10, 10, 0, 0], "all_points_y": [0, 0, 10, 10, 1]}, 100),
        ({"name": "polyline", "all_points_x": [0, 5, 19], "all_points_y": [9, 9, 9]}, 60),
    ],
)
def test_each_shape_covers_its_area(tmp_path, shape, area):
    assert pixels(project(tmp_path, (shape, {})))["object"] == pytest.approx(area, abs=3)


def test_an_ellipse_turns_clockwise_by_radians(tmp_path):
    ellipse = {"name": "ellipse", "cx": 16, "cy": 16, "rx": 14, "ry": 2, "theta": math.pi / 4}
    mask = understood(project(tmp_path, (ellipse, {})))[1]["images/a"]
    assert mask[23, 23]
    assert not mask[8, 23]


@pytest.mark.parametrize(
    "rows",
    [
        [{"animal": "cat"}, {"animal": "dog"}],
        [{"animal": {"cat": True}}, {"animal": {"cat": False, "dog": True}}],
        [{"Label": "cat", "age": "old"}, {"Label": "dog", "age": "young"}],
    ],
)
def test_a_lone_or_a_usual_attribute_is_the_class(tmp_path, rows):
    assert pixels(project(tmp_path, *zip((RECT, LOWER), rows, strict=True))) == {"cat": 40, "dog": 50}


@pytest.mark.parametrize(
    ("rows", "field"),
    [
        ([{"animal": "cat", "age": "old"}, {"animal": "dog", "age": "young"}], "animal"),
        ([{"cat": "yes", "dog": ""}, {"dog": "yes"}], "attribute"),
    ],
)
def test_other_attributes_are_asked_about(tmp_path, rows, field):
    with pytest.raises(MaskwrightError, match=f"--class-field {field} for cat, dog"):
        check(project(tmp_path, *zip((RECT, LOWER), rows, strict=True)))
    assert pixels(tmp_path, class_field=field) == {"cat": 40, "dog": 50}


def test_version_1_numbers_its_regions_and_an_image_without_any_is_unlabelled(tmp_path):
    first = entry((RECT, {}), ({"name": "point", "cx": 1, "cy": 1}, {}))
    content = {"a": first | {"regions": dict(enumerate(first["regions"]))}, "b": {"filename": "b.tif", "regions": {}}}
    write(write_images(tmp_path) / "via.json", content)
    result = check(tmp_path)
    assert result.pairs == 1
    assert "1 point" in problems(result, "shapes")[0].message


def test_the_same_regions_as_json_and_csv_are_read_once(tmp_path):
    via(write_images(tmp_path))
    table = via_csv(tmp_path)
    write(table, "#" + table.read_text().replace('""pond""}', '""pond"",""type"":undefined}'))
    assert pixels(tmp_path) == {"bush": 400, "pond": 508}


def test_regions_far_past_the_edge_point_to_a_resized_image(tmp_path):
    assert "resized" in problems(check(project(tmp_path, (RECT | {"width": 70}, {}))), "size")[0].message


@pytest.mark.slow
def test_a_real_set_has_its_images_and_regions(real_data, noted):
    folder = real_data / "formats" / "via"
    with pytest.raises(MaskwrightError, match=r"--masks '\*/via_region_data\.json'.*val_multiclass"):
        check(folder)
    result = check(folder, masks="*/via_region_data.json")
    assert result.pairs == 23
    assert [problem for problem in result.problems if problem.severity == "error"] == []
    listed = read_drawings(sorted(folder.glob("*/*.csv"))).listed
    here = [label for path in listed for name, label in listed[path].items() if (path.parent / name).exists()]
    assert sum(len(label.shapes) for label in here) == 67
