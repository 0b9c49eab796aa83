"""The rules by which files of shapes are recognised and read."""

from pathlib import Path, PurePosixPath

import numpy as np
import pytest
from helpers import write

from maskwright.data.formats import coco, features, shapes, vectors, yolo
from maskwright.data.formats.base import ShapeFile, ShapeFormat, class_name, small_over_large
from maskwright.data.infer import class_field
from maskwright.data.infer.pairing import are_numbered_siblings, closest_namesakes
from maskwright.data.infer.shapes import read_drawings
from maskwright.data.notes import collecting

ROOT = Path("/data")
POLYGON = "0 0.1 0.1 0.9 0.1 0.5 0.9"


def read(folder, contents):
    files = [write(folder / name, content) for name, content in contents.items()]
    with collecting(folder) as notes:
        return read_drawings(files), notes


def coco_file(categories):
    return {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": categories,
        "annotations": [{"image_id": 1, "category_id": 2, "segmentation": [[0, 0, 4, 0, 4, 4]]}],
    }


def test_a_format_is_two_functions_and_one_line_and_its_faults_name_the_file(tmp_path, monkeypatch):
    def read_sizes(file, settings):
        return ShapeFile(file.path, size=(file.json["side"], file.json["width"]))

    monkeypatch.setitem(shapes.FORMATS, "sizes", ShapeFormat(lambda file: file.may_be_json_with("side"), read_sizes))
    drawings, notes = read(tmp_path, {"a.json": {"side": 3, "width": 4}, "b.json": {"side": 3}})
    assert drawings.by_file[tmp_path / "a.json"].size == (3, 4)
    (problem,) = notes.problems
    assert problem.files == ("b.json",)
    assert "the field 'width' is missing" in problem.message


def test_broken_json_is_an_error_only_where_it_looks_like_a_label(tmp_path):
    _, notes = read(tmp_path, {"a.png": "", "a.json": "{", "cut.json": '{"images": [', "settings.json": "{"})
    assert [problem.files for problem in notes.problems] == [("a.json",), ("cut.json",)]


@pytest.mark.parametrize("depth", [700, 100_000])
def test_deeply_nested_coordinates_are_an_error(tmp_path, depth):
    geometry = '{"type": "Polygon", "coordinates": ' + "[" * depth + "]" * depth + "}"
    _, notes = read(tmp_path, {"a.geojson": '{"type": "Feature", "geometry": ' + geometry + "}"})
    assert "nests deeper" in notes.problems[0].message


def test_the_missing_parts_of_a_shapefile_are_named(tmp_path):
    _, notes = read(tmp_path, {"roads.shp": ""})
    assert "lacks roads.shx (its index) and roads.dbf" in notes.problems[0].message


def test_large_shapes_are_drawn_first_and_equal_ones_in_their_order():
    assert small_over_large([("car", 1), ("road", 9), ("bus", 1)]) == ("road", "car", "bus")


@pytest.mark.parametrize(
    ("images", "listed", "file", "expected"),
    [
        (["train/a.jpg", "extra/a.jpg"], "a.jpg", "train.json", ["train/a.jpg"]),
        (["test/a.jpg"], "a.jpg", "train.json", []),
        (["north/a.jpg", "south/a.jpg"], "c:/south/a.jpg", "all.json", ["south/a.jpg"]),
        (["a.png", "a.jpg"], "a.jpg", "all.json", ["a.jpg"]),
        (["north/a.jpg", "south/a.jpg"], "a.jpg", "north/all.json", ["north/a.jpg"]),
        (["north/a.jpg", "south/a.jpg"], "a.jpg", "all.json", ["north/a.jpg", "south/a.jpg"]),
        (["batch2/a.jpg"], "batch1/a.jpg", "all.json", []),
    ],
)
def test_a_listed_name_means_its_closest_namesake(images, listed, file, expected):
    fits = closest_namesakes([ROOT / name for name in images], PurePosixPath(listed), ROOT / file, ROOT)
    assert fits == [ROOT / name for name in expected]


def test_numbered_siblings_differ_in_a_number_alone():
    assert are_numbered_siblings("batch1", "batch12")
    assert not are_numbered_siblings("batch1", "batch1")
    assert not are_numbered_siblings("batch1", "images")


def test_coco_without_outlines_is_not_claimed():
    assert coco.has_outlines(coco_file([]))
    assert not coco.has_outlines({"images": [], "annotations": [{"bbox": [0, 0, 1, 1], "segmentation": []}]})


def test_coco_categories_go_by_id_without_unused_headings(tmp_path):
    categories = [
        {"id": 10, "name": "dog", "supercategory": "animals"},
        {"id": 0, "name": "animals", "supercategory": "none"},
        {"id": 2, "name": "cat", "supercategory": "cat"},
    ]
    drawings, _ = read(tmp_path, {"all.json": coco_file(categories)})
    assert drawings.categories[tmp_path / "all.json"] == ["cat", "dog"]


def test_coco_key_points_count_only_where_they_are_alone(tmp_path):
    poses = {"poses.json": coco_file([{"id": 2, "name": "person", "keypoints": ["nose"]}])}
    alone, _ = read(tmp_path, poses)
    assert list(alone.listed) == [tmp_path / "poses.json"]
    beside, _ = read(tmp_path, poses | {"instances.json": coco_file([{"id": 2, "name": "person"}])})
    assert list(beside.listed) == [tmp_path / "instances.json"]


def test_a_list_of_colours_is_not_yolo():
    assert yolo.starts_with_a_shape("0 0.5 0.5 0.1 0.1")
    assert not yolo.starts_with_a_shape("1 128 64 128 255")


def test_yolo_polygons_are_pairs_from_about_0_to_about_1():
    assert yolo.is_relative_polygon(np.array([0, 0, 1.02, 0, 1, 1]))
    assert not yolo.is_relative_polygon(np.array([0, 0, 640, 0, 640, 480]))
    assert not yolo.is_relative_polygon(np.array([0, 0, 1, 0, 1, 1, 0]))
    assert not yolo.is_relative_polygon(np.array([0, 0, 1, 0, 1, np.nan]))


def test_an_empty_file_is_a_yolo_label_only_among_others(tmp_path):
    labels = {"labels/a.txt": POLYGON, "labels/b.txt": "", "labels/notes.txt": "hello", "captions/b.txt": ""}
    expected = [tmp_path / "labels/a.txt", tmp_path / "labels/b.txt"]
    with_images, _ = read(tmp_path, labels | {"a.png": "", "b.png": ""})
    assert list(with_images.by_file) == expected
    without_images, _ = read(tmp_path, labels)
    assert list(without_images.by_file) == expected


def test_yolo_boxes_alone_are_not_labels(tmp_path):
    drawings, notes = read(tmp_path, {"a.txt": "0 0.5 0.5 0.1 0.1"})
    assert not drawings.found
    assert "only boxes" in notes.problems[0].message


def test_the_class_of_a_feature_is_the_first_usual_property_that_is_filled_in():
    assert class_field.class_column([{"class": "", "label": "a"}, {"category": "b"}]) == "label"
    assert class_field.class_column([{"height": 3}]) is None


@pytest.mark.parametrize(("value", "name"), [(3.0, "3"), ({"name": "tumour"}, "tumour"), (None, ""), (" a ", "a")])
def test_a_property_becomes_a_class_name(value, name):
    assert class_name(value) == name


def test_only_an_epsg_code_is_taken_from_a_file():
    assert vectors.named_crs({"properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}) == "EPSG:32633"
    assert vectors.named_crs({"properties": {"name": "urn:ogc:def:crs:OGC:1.3:CRS84"}}) == "EPSG:4326"
    with pytest.raises(ValueError, match="not an EPSG code"):
        vectors.named_crs({"properties": {"name": "site.prj"}})


def test_coordinates_past_the_poles_are_not_degrees():
    assert features.may_be_degrees(np.array([[15, 45, 16, 46]]))
    assert not features.may_be_degrees(np.array([[15, 45, 16, 91]]))
