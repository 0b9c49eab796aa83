"""One scene in every format of shapes."""

import numpy as np
import pytest
from helpers import UTM, noise, problems, save, save_tiff, understood, write
from pycocotools import mask as coco_mask
from rasterio.warp import transform_geom

import maskwright
from maskwright import MaskwrightError, check

BOXES = {"bush": (2, 3, 12, 20), "pond": (15, 8, 38, 28)}  # Left, top, right, bottom.
SCENE = np.zeros((32, 40), np.uint8)
for value, (left, top, right, bottom) in enumerate(BOXES.values(), 1):
    SCENE[top:bottom, left:right] = value


def corners(box, inset=0):
    left, top, right, bottom = box
    return [[left, top], [right - inset, top], [right - inset, bottom - inset], [left, bottom - inset]]


def list_rle(mask):
    flat = mask.T.ravel()
    edges = [0, *(np.flatnonzero(np.diff(flat)) + 1).tolist(), flat.size]
    return {"size": list(mask.shape), "counts": [0] * int(flat[0]) + np.diff(edges).tolist()}


def string_rle(mask):
    return {"size": list(mask.shape), "counts": coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()}


def coco(annotations, categories, size=SCENE.shape):
    return {
        "images": [{"id": 5, "file_name": "a.tif", "height": size[0], "width": size[1]}],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [{"image_id": 5, **annotation} for annotation in annotations],
    }


def coco_scene(outline):
    return coco(
        [{"category_id": 3 * value, "segmentation": outline(value)} for value in (1, 2)], {3: "bush", 6: "pond"}
    )


def geojson(crs, named):
    features = []
    for name, box in BOXES.items():
        ring = [[500000 + 2 * x, 5000000 - 2 * y] for x, y in corners(box) * 2][:5]
        geometry = transform_geom(UTM["crs"], crs, {"type": "Polygon", "coordinates": [ring]})
        features.append({"type": "Feature", "properties": {"Class": name}, "geometry": geometry})
    return {"type": "FeatureCollection", "features": features} | (
        {"crs": {"type": "name", "properties": {"name": crs}}} if named else {}
    )


YOLO = "\n".join(
    f"{k} " + " ".join(f"{x / 40} {y / 32}" for x, y in corners(box)) for k, box in enumerate(BOXES.values())
)
CVAT = "".join(
    f'<polygon label="{n}" points="{";".join(f"{x},{y}" for x, y in corners(b))}"/>' for n, b in BOXES.items()
)
FORMATS = {
    "coco polygons": {
        "annotations/all.json": coco_scene(lambda v: [np.ravel(corners([*BOXES.values()][v - 1])).tolist()])
    },
    "coco list rle": {"_annotations.coco.json": coco_scene(lambda value: list_rle(value == SCENE))},
    "coco string rle": {"labels.json": coco_scene(lambda value: string_rle(value == SCENE))},
    "labelme": {
        "images/a.json": {"shapes": [{"label": name, "points": corners(box, 1)} for name, box in BOXES.items()]}
    },
    "yolo": {"labels/a.txt": YOLO, "data.yaml": "names: [bush, pond]"},
    "yolo from windows": {
        "labels/a.txt": "\ufeff" + YOLO.replace("\n", " \r\n\r\n").replace(".", ","),
        "classes.txt": "bush\npond",
    },
    "geojson in utm": {"a.geojson": geojson("EPSG:32633", named=True)},
    "geojson in mercator": {"survey.geojson": geojson("EPSG:3857", named=True)},
    "geojson in degrees": {"labels/a.json": geojson("EPSG:4326", named=False)},
    "cvat": {
        "annotations.xml": f'<annotations><image name="a.tif" width="40" height="32">{CVAT}</image></annotations>'
    },
}


def scene_as(folder, form):
    save_tiff(folder / "images" / "a.tif", noise(size=SCENE.shape), **UTM)
    for name, content in FORMATS[form].items():
        write(folder / name, content)
    return folder


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_labels(tmp_path, form):
    result, masks = understood(scene_as(tmp_path, form))
    assert [item.name for item in result.classes] == ["background", "bush", "pond"]
    assert [item.value for item in result.classes] == [0, 1, 2]
    np.testing.assert_array_equal(masks["images/a"], SCENE)


@pytest.mark.parametrize("rle", [list_rle, string_rle])
def test_holes_small_shapes_crowds_and_category_zero_survive(tmp_path, rle):
    ring, expected = np.zeros((2, 16, 24), np.uint8)
    ring[1:9, 1:7], ring[3:6, 3:5] = 1, 0
    expected[2:14, 10:22], expected[4:8, 12:16] = 2, 1
    annotations = [
        {"category_id": 0, "segmentation": [np.ravel(corners((12, 4, 16, 8))).tolist()]},
        {"category_id": 7, "segmentation": [np.ravel(corners((10, 2, 22, 14))).tolist()]},
        {"category_id": 0, "segmentation": rle(ring), "iscrowd": 1},
        {"category_id": 7, "segmentation": []},
    ]
    save(tmp_path / "a.tif", noise(size=(16, 24)))
    write(tmp_path / "coco.json", coco(annotations, {0: "zero", 7: "seven"}, (16, 24)))
    result, masks = understood(tmp_path)
    np.testing.assert_array_equal(masks["a"], expected + ring)
    (assumption,) = (text for text in result.assumptions if text.startswith("coco.json"))
    assert "1 crowd region kept" in assumption
    assert "1 annotation without an outline" in assumption


def test_an_rle_of_another_size_is_an_error(tmp_path):
    write(scene_as(tmp_path, "coco string rle") / "labels.json", coco_scene(lambda value: string_rle(value == SCENE.T)))
    with pytest.raises(MaskwrightError, match="does not fill"):
        check(tmp_path)


def test_features_that_miss_their_image_are_an_error(tmp_path):
    misplaced = geojson("EPSG:32633", named=True) | {"crs": {"properties": {"name": "EPSG:32634"}}}
    write(scene_as(tmp_path, "geojson in utm") / "a.geojson", misplaced)
    with pytest.raises(MaskwrightError, match="no feature on its image"):
        check(tmp_path)


def test_a_cut_label_file_is_named_and_an_empty_yolo_file_is_background(tmp_path):
    scene_as(tmp_path, "yolo")
    for name, text in (("b", ""), ("c", "0 0.1 0.2 0.3 0.4 0.5")):
        save(tmp_path / "images" / f"{name}.png", noise(1))
        write(tmp_path / "labels" / f"{name}.txt", text)
    result = check(tmp_path)
    assert result.pairs == 2
    assert problems(result, "unreadable")[0].files == ("labels/c.txt",)


def test_shapes_meet_a_models_classes_by_name(tmp_path):
    maskwright.train(scene_as(tmp_path / "a", "labelme"), out=tmp_path / "run", model="tiny", steps=2, score=False)
    other = scene_as(tmp_path / "b", "yolo")
    expected = maskwright.evaluate(tmp_path / "run")
    assert maskwright.evaluate(tmp_path / "run", other).confusion == expected.confusion
    write(other / "data.yaml", "names: [pond, bush]")
    assert maskwright.evaluate(tmp_path / "run", other).confusion == tuple(expected.confusion[row] for row in (0, 2, 1))
    write(other / "data.yaml", "names: [pond, rock]")
    with pytest.raises(MaskwrightError, match="No match for: rock"):
        maskwright.evaluate(tmp_path / "run", other)


def test_coco_labels_do_not_land_on_namesakes_in_another_split(tmp_path):
    save(tmp_path / "test" / "a.tif", noise(size=SCENE.shape))
    write(tmp_path / "annotations" / "train.json", FORMATS["coco string rle"]["labels.json"])
    with pytest.raises(MaskwrightError, match="No label matches"):
        check(tmp_path)


def test_a_small_feature_survives_a_later_large_one_and_one_without_a_class_is_no_label(tmp_path):
    features = [
        {
            "type": "Feature",
            "properties": {"class": name},
            "geometry": {"type": "Polygon", "coordinates": [(corners(box) * 2)[:5]]},
        }
        for name, box in (("cell", (4, 4, 6, 6)), ("tissue", (0, 0, 10, 10)), (None, (20, 20, 23, 23)))
    ]
    save(tmp_path / "a.png", noise())
    write(tmp_path / "a.geojson", features)
    result = check(tmp_path)
    assert [item.pixels for item in result.classes[1:]] == [4, 96]
    assert result.ignored_pixels == 9


def test_a_class_file_numbers_shapes_and_yolo_goes_by_place(tmp_path):
    result = check(scene_as(tmp_path / "a", "labelme"), classes=write(tmp_path / "c.json", {"bush": 5, "pond": 2}))
    assert {item.name: item.value for item in result.classes} == {"background": 0, "pond": 2, "bush": 5}
    write(scene_as(tmp_path / "b", "yolo") / "data.yaml", "names: ['1', '0']")
    assert {item.name: item.pixels for item in check(tmp_path / "b").classes}["1"] == (SCENE == 1).sum()
