"""Predictions for labelling tools come back as they went."""

import json
import shutil

import cv2
import numpy as np
import pytest
from helpers import blobs, problems, save, understood, write
from PIL import Image
from pycocotools.coco import COCO
from roifile import roiread, roiwrite

import maskwright
from maskwright.inference.annotation_formats import LabelStudioOutput
from maskwright.inference.outputs import feed
from maskwright.inference.postprocessing import Part
from maskwright.io.raster import ArrayRaster

FORMATS = "coco", "labelme", "cvat", "label-studio"


@pytest.fixture(scope="module")
def written(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    rng = np.random.default_rng(0)
    ring = blobs(0, (70, 90))[0]
    ring[5:60, 10:80], ring[20:40, 30:50] = (40, 200, 40), (200, 40, 40)
    specks = np.array([[200, 40, 40], [40, 40, 200], [40, 200, 40]], np.uint8)[rng.integers(3, size=(20, 24))]
    images = {
        "a & b": ring,
        "deep/c": specks.repeat(3, 0).repeat(3, 1),
        "flat": np.full((150, 160, 3), (40, 40, 200), np.uint8),
    }
    for name, pixels in images.items():
        save(folder / f"images/{name}.png", pixels)
    maskwright.predict(
        trained[1], folder / "images", out=folder / "out", format=(*FORMATS, "imagej"), polygons=True, objects=True
    )
    return folder, {name: np.array(Image.open(folder / f"out/{name}.png")) for name in images}


@pytest.mark.parametrize("tool", FORMATS)
def test_our_readers_give_the_predicted_masks_and_know_them_for_model_made(written, tool):
    folder, masks = written
    result, read = understood(folder / "images", images="**/*.png", masks=folder / "out" / tool)
    values = {item.value: int(item.name) for item in result.classes[1:]} | {0: 0}
    assert len(problems(result, "predictions")[0].files) == len(masks)
    for name, mask in masks.items():
        assert (np.vectorize(values.get)(read[name]) == mask).mean() >= (0.99 if tool == "labelme" else 1)


@pytest.mark.parametrize("name", ["a & b.png", "objects/a & b.tif", "imagej/a & b.zip", "polygons/a & b.geojson"])
def test_a_copy_of_a_prediction_is_model_made_until_it_is_saved_anew(written, tmp_path, name):
    folder, _ = written
    write(tmp_path / "images/a & b.png", (folder / "images/a & b.png").read_bytes())
    label = write(tmp_path / "labels" / name.split("/")[-1], (folder / "out" / name).read_bytes())
    flags = {"class_field": "class"} if label.suffix == ".geojson" else {}
    assert problems(maskwright.check(tmp_path, **flags), "predictions")
    if label.suffix == ".zip":
        roiwrite(label, roiread(label), name=[str(number) for number in range(len(roiread(label)))], mode="w")
    elif label.suffix == ".geojson":
        write(label, {"type": "FeatureCollection", "features": json.loads(label.read_text())["features"]})
    else:
        Image.fromarray(np.array(Image.open(label))).save(label)
    assert not problems(maskwright.check(tmp_path, **flags), "predictions")


def test_they_are_not_taken_for_labels_of_the_folder_around_them(written, trained, tmp_path):
    data = shutil.copytree(trained[0], tmp_path / "data")
    maskwright.predict(trained[1], data / "test/images", out=data / "out", format=FORMATS)
    assert maskwright.check(data).classes == maskwright.check(trained[0]).classes


def test_pycocotools_reads_coco(written):
    folder, masks = written
    coco = COCO(folder / "out/coco/annotations.json")
    assert len(coco.anns) == sum(len(np.unique(mask[mask > 0])) for mask in masks.values())
    for one in coco.anns.values():
        inside = masks[coco.imgs[one["image_id"]]["file_name"][:-4]] == int(coco.cats[one["category_id"]]["name"])
        np.testing.assert_array_equal(coco.annToMask(one), inside)
        assert one["area"] == inside.sum()


def test_label_studios_own_decoder_reads_the_brushes(written):
    from label_studio_sdk.converter.brush import decode_rle

    folder, masks = written
    tasks = json.loads((folder / "out/label-studio/tasks.json").read_text())
    for task, mask in zip(tasks, masks.values(), strict=True):
        for result in task["predictions"][0]["result"]:
            alpha = decode_rle(result["value"]["rle"]).reshape(*mask.shape, 4)[..., 3]
            np.testing.assert_array_equal(alpha, 255 * (mask == int(result["value"]["brushlabels"][0])))


def test_objects_in_a_large_image_are_exact_polygons_whose_bytes_do_not_grow_with_it(config, tmp_path):
    config = config.replace(model=config.model.replace(objects=True))

    def written_for(side):
        numbers = np.zeros((side, side + 7), np.int32)
        for number, place in enumerate([(0, 0), (30, 41), (side + 4, side - 1), (500, 900)], 1):
            cv2.circle(numbers, place, 9, number, -1)
        numbers[41, 30], numbers[700, 700] = 0, 5
        image, indices = ArrayRaster(np.zeros(numbers.shape, np.uint8)), np.int16(numbers > 0)
        output = LabelStudioOutput(image, config)
        feed([output], [Part(image.whole, indices, objects=numbers, object_counts=(5,))])
        LabelStudioOutput.write(tmp_path / "tasks.json", {"a.png": output.measurement}, config)
        return indices, json.loads((tmp_path / "tasks.json").read_text())[0]["predictions"][0]["result"]

    large, (indices, results) = written_for(3000)[1], written_for(1030)
    assert [one["type"] for one in results] == ["polygonlabels", "brushlabels", *["polygonlabels"] * 3]
    assert len(json.dumps(large[2:])) < 1.1 * len(json.dumps(results[2:]))
    save(tmp_path / "images/a.png", np.zeros(indices.shape, np.uint8))
    (read,) = understood(tmp_path)[1].values()
    np.testing.assert_array_equal(read, indices)


def test_labelme_has_polygons_and_keeps_holes_and_corrections(written, trained):
    folder, _ = written
    path = folder / "out/labelme/a & b.json"
    content = json.loads(path.read_text())
    assert {shape["shape_type"] for shape in content["shapes"]} == {"polygon", "mask"}
    assert (path.parent / content["imagePath"]).samefile(folder / "images/a & b.png")
    path.write_text(json.dumps(content, indent=1))
    with pytest.raises(maskwright.MaskwrightError, match="--overwrite"):
        maskwright.predict(trained[1], folder / "images", out=folder / "out", format="labelme")
