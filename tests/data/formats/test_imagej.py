"""ImageJ's outlines."""

from pathlib import Path

import numpy as np
import pytest
import roifile
from helpers import problems, understood, write
from shape_writers import pixels, roi, write_images, write_rois

from maskwright import MaskwrightError, check
from maskwright.data.formats import imagej
from maskwright.data.infer.shapes import images_of

BOXES = [(0, 0, 4, 4), (10, 0, 15, 4), (20, 0, 26, 4)]
SQUARE = np.array([[0, 0], [20, 0], [20, 20], [0, 20]])


def polygon(kind, **fields):
    return roi(kind, (5, 5, 25, 25), integer_coordinates=SQUARE, n_coordinates=4, **fields)


def composite(*path):
    return roi("RECT", (0, 0, 30, 30), multi_coordinates=np.array(path, np.float32), shape_roi_size=len(path))


def square_path(low, high):
    return [0, low, low, 1, high, low, 1, high, high, 1, low, high, 4]


def with_rois(folder, *rois):
    write_rois(write_images(folder, "a") / "RoiSet.zip", *rois)
    return folder


@pytest.mark.parametrize(
    ("outline", "area"),
    [
        (polygon("POLYGON"), 400),
        (polygon("TRACED"), 400),
        (polygon("FREEHAND"), 400),
        (polygon("POLYGON", options=roifile.ROI_OPTIONS.SPLINE_FIT), 610),
        (roi("OVAL", (5, 5, 25, 25)), 316),
        (roi("RECT", (5, 5, 25, 25), rounded_rect_arc_size=10), 380),
        (composite(*square_path(0, 20), *square_path(5, 15), *square_path(25, 30)), 325),
        (composite(0, 0, 0, 2, 15, 30, 30, 0, 4), 300),
        (roi("LINE", x1=0, y1=5, x2=19, y2=5, stroke_width=3), 60),
    ],
    ids=["polygon", "traced", "freehand", "spline", "oval", "rounded", "hole and island", "curve", "line"],
)
def test_each_kind_of_outline_covers_its_area(tmp_path, outline, area):
    assert pixels(with_rois(tmp_path, outline))["object"] == pytest.approx(area, rel=0.015)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["0001-0002", "0003-0004", "7"], {"object": 60}),
        (["cell 1", "cell 2", "cell 3"], {"object": 60}),
        (["cell-1", "cell-2", "vessel"], {"cell": 36, "vessel": 24}),
        (["grade 1", "grade 1", "grade 2"], {"grade 1": 36, "grade 2": 24}),
    ],
)
def test_names_are_classes_only_where_they_are_different_words(tmp_path, names, expected):
    rois = [roi("RECT", box, name=name) for box, name in zip(BOXES, names, strict=True)]
    assert pixels(with_rois(tmp_path, *rois)) == expected


def test_groups_are_asked_about(tmp_path):
    with_rois(tmp_path, *(roi("RECT", box, group=group) for box, group in zip(BOXES, (1, 1, 2), strict=True)))
    with pytest.raises(MaskwrightError, match="--class-field group for 1, 2"):
        check(tmp_path)
    assert pixels(tmp_path, class_field="group") == {"1": 36, "2": 24}


def test_loose_outlines_of_an_image_are_one_label(tmp_path):
    write_images(tmp_path)
    for name, box in zip(("a_1", "a_2", "b"), BOXES, strict=True):
        write(tmp_path / "images" / f"{name}.roi", roi("RECT", box).tobytes())
    assert {name: mask.sum() for name, mask in understood(tmp_path)[1].items()} == {"images/a": 36, "images/b": 24}


@pytest.mark.parametrize(
    ("file", "images", "expected"),
    [
        ("b.tif.zip", "a.tif b.tif", "b.tif"),
        ("RoiSet_b.zip", "a.tif b.tif", "b.tif"),
        ("b_2_RoiSet.zip", "b.tif b_2.tif", "b_2.tif"),
        ("two/RoiSet.zip", "one/x.tif two/x.tif", "two/x.tif"),
        ("b_rois/1.roi", "1.tif b.tif", "b.tif"),
        ("RoiSet_2.zip", "img_1.tif img_2.tif", "img_2.tif"),
        ("RoiSet.zip", "a.tif b.tif", ""),
        ("0001-0002.roi", "0001.tif 0002.tif", ""),
    ],
)
def test_outlines_find_their_image(file, images, expected):
    root = Path("/data")
    fits = images_of([root / file], [root / name for name in images.split()], root)
    assert fits[root / file] == [root / name for name in expected.split()]


def test_points_are_mentioned(tmp_path):
    with_rois(tmp_path, polygon("POINT"), roi("RECT", BOXES[0]))
    assert "1 point" in problems(check(tmp_path), "shapes")[0].message


def test_outlines_on_several_slices_are_refused(tmp_path):
    with pytest.raises(MaskwrightError, match="several slices"):
        check(with_rois(tmp_path, roi("RECT", BOXES[0], position=1), roi("RECT", BOXES[1], position=2)))


def test_a_zip_that_is_too_large_or_damaged_is_refused(tmp_path, monkeypatch):
    with_rois(tmp_path, roi("RECT", BOXES[0]))
    monkeypatch.setattr(imagej, "_MAX_BYTES", 10)
    with pytest.raises(MaskwrightError, match="unpacks to more than"):
        check(tmp_path)
    write(tmp_path / "RoiSet.zip", b"PK")
    with pytest.raises(MaskwrightError, match="cannot be unpacked"):
        check(tmp_path)


def test_a_real_set_has_its_four_outlines_which_were_drawn_on_a_larger_picture(real_data):
    result = check(real_data / "formats" / "imagej-rois")
    assert {item.name for item in result.classes} == {"background", "air", "nonfat", "SAT", "VAT"}
    assert "512x512" in problems(result, "size")[0].message
