"""Boxes, lines, points and nameless classes among the outlines of COCO, CVAT, LabelMe and YOLO."""

import json

import numpy as np
import pytest
from helpers import problems, write
from shape_writers import SCENE, WRITERS, coco, pixels, write_images

from maskwright import MaskwrightError, check
from maskwright.data.infer.shapes import looks_like_a_pose


def coco_with_boxes(folder, number):
    path = coco(write_images(folder))
    content = json.loads(path.read_text())
    for annotation in content["annotations"][:number]:
        left, top, _, _, right, bottom, _, _ = annotation["segmentation"].pop()
        annotation["bbox"] = [left, top, right - left, bottom - top]
    return write(path, content).parent


def test_coco_boxes_among_polygons_are_drawn_with_a_warning(tmp_path):
    assert pixels(coco_with_boxes(tmp_path, 2)) == {"bush": 400, "pond": 508}
    assert "2 annotations with a box" in problems(check(tmp_path), "shapes")[0].message


def test_coco_boxes_alone_are_refused_by_name(tmp_path):
    with pytest.raises(MaskwrightError, match=r"contains only boxes.*coco\.json"):
        check(coco_with_boxes(tmp_path, 5))


def test_cvat_mixes_polygons_brushes_and_lines_and_mentions_its_points(tmp_path):
    shapes = (
        '<mask label="dog" rle="0, 4" left="3" top="3" width="2" height="2" z_order="1"/>'
        '<polygon label="cat" points="2,2;18,2;18,14;2,14"/>'
        '<polyline label="lane" points="0,25;19,25"/>'
        '<points label="nose" points="1,1"/>'
    )
    text = f'<annotations><image name="a.tif" height="32" width="40">{shapes}</image></annotations>'
    write(write_images(tmp_path, "a") / "annotations.xml", text)
    assert pixels(tmp_path) == {"cat": 188, "dog": 4, "lane": 60}
    assert "1 point set" in problems(check(tmp_path), "shapes")[0].message


@pytest.mark.parametrize(("form", "name"), [("coco", None), ("coco", " "), ("labelme", None), ("cvat", "")])
def test_a_class_without_a_name_is_refused(tmp_path, form, name):
    WRITERS[form](write_images(tmp_path, "a"), {"a": [(name, (1, 1, 5, 5))]})
    with pytest.raises(MaskwrightError, match="a class has no name"):
        check(tmp_path)


@pytest.mark.parametrize("form", ["geojson", "shapefile", "via", "via_csv", "label_studio", "run_lengths"])
def test_a_null_among_attributes_is_no_label_and_no_class(tmp_path, form):
    WRITERS[form](write_images(tmp_path, "a"), {"a": [SCENE["a"][0], (None, (20, 1, 25, 5))]})
    assert pixels(tmp_path) == {"bush": 170}
    assert check(tmp_path).ignored_pixels == 20


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("0 0.5 0.5 0.2 0.2 0.45 0.5 1 0.55 0.5 1", ""),
        ("0 0.5 0.5 0.2 0.2 0.45 0.5 2 0 0 0 0.55 0.5 2", ""),
        ("0 0.5 0.5 0.2 0.2 0.45 0.5 0.55 0.5", ""),
        ("0 0.5 0.5 0.4 0.4 0.45 0.5", "kpt_shape: [1, 2]"),
    ],
)
def test_yolo_poses_are_refused_by_name(tmp_path, line, settings):
    write(write_images(tmp_path, "a") / "labels" / "a.txt", line)
    write(tmp_path / "data.yaml", f"names: [person]\n{settings}")
    with pytest.raises(MaskwrightError, match="YOLO pose files"):
        check(tmp_path)


def test_a_small_polygon_is_no_pose():
    assert not looks_like_a_pose(np.array([0.5, 0.5, 0.6, 0.5, 0.6, 0.6, 0.5, 0.6]))
