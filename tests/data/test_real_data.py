"""Public data sets as their makers left them. These skip without MASKWRIGHT_TEST_DATA."""

import shutil

import numpy as np
import pytest
import rasterio
from helpers import problems, understood
from PIL import Image
from pycocotools.coco import COCO
from spec_checks import assert_spec_reads_as_folder

import maskwright
from maskwright import MaskwrightError, check
from maskwright.schema.run_record import DataRecord

SETS = {
    "camvid": ({"ignore": 11}, 701, 11),
    "dubai-aerial": ({"ignore": ["#9b9b9b", "#000000"]}, 72, 5),
    "chase-db1": ({"masks": "*_1stHO.png"}, 28, 2),
    "isbi2012": ({}, 30, 2),
    "formats/labelme": ({}, 3, 7),
    "formats/labelme-as-voc": ({}, 3, 21),
    "formats/coco": ({}, 50, 81),
    "formats/coco-rle": ({}, 2, 134),
    "formats/yolo-pothole": ({}, 60, 2),
    "formats/roboflow": ({}, 49, 12),
    "formats/kvasir": ({}, 5, 2),
    "formats/cityscapes": ({"masks": "*labelTrainIds.png"}, 1, 10),
    "formats/sen1floods11": ({"images": "S2"}, 1, 2),
    "formats/landsat": ({"images": "*_stack.gtif"}, 2, 5),
    "formats/spacenet-scene": ({"masks": "*.geojson"}, 1, 2),
    "formats/spacenet-tiles": ({}, 100, 2),
    "formats/labelme-folders": ({}, 29, 3),
    "formats/numbered-nuclei": ({}, 1, 2),
    "formats/imagej-rois": ({}, 1, 5),
    "formats/geopackage": ({}, 1, 6),
    "formats/landsat-bands": ({}, 1, 8),
    "formats/via": ({"masks": "*/via_region_data.json"}, 23, 2),
}
QUESTIONS = {
    "chase-db1": "--masks.*1stHO.*--masks.*2ndHO",
    "formats/cityscapes": "--masks.*labelIds.*--masks.*labelTrainIds",
    "formats/sen1floods11": "--images.*S1.*--images.*S2",
    "formats/landsat": "--images.*1999.*--images.*2002",
    "formats/spacenet-scene": r"--masks.*\.tif.*--masks.*\.geojson",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
def test_each_set_is_read_and_trains(real_data, tmp_path, monkeypatch, name):
    monkeypatch.setattr("maskwright.training.summary._MAX_IMAGES", 8)
    monkeypatch.setattr("maskwright.training.stream._MAX_ARRIVALS", 8)
    options, pairs, classes = SETS[name]
    small = {"stages.detail.batch": 2, "validation_tiles": 0, "model.detail": [8, 16]}
    result = maskwright.train(real_data / name, out=tmp_path, model="tiny", steps=2, score=False, set=small, **options)
    assert len(maskwright.load(result).classes) == classes
    assert len(DataRecord.load(tmp_path / "data.json").splits) == pairs


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SETS, "magnetic-tile"])
def test_the_spec_of_each_set_reads_as_its_folder(real_data, tmp_path, name):
    assert_spec_reads_as_folder(real_data / name, tmp_path / "spec.yaml", **SETS.get(name, [{}])[0])


@pytest.mark.parametrize("name", QUESTIONS)
def test_ambiguous_sets_ask(real_data, name):
    with pytest.raises(MaskwrightError, match=QUESTIONS[name]):
        check(real_data / name)


@pytest.mark.slow
def test_dubais_colours_are_counted_and_its_class_file_is_not_trusted(real_data):
    result = check(real_data / "dubai-aerial")
    expected = dict.fromkeys((item.value for item in result.classes), 0)
    for path in real_data.glob("dubai-aerial/*/masks/*.png"):
        for pixels, color in Image.open(path).convert("RGB").getcolors():
            expected["#" + bytes(color).hex()] += pixels
    assert {item.value: item.pixels for item in result.classes} == expected
    assert problems(result, "classes")[0].files == ("classes.json",)


def names_of(result, mask):
    names = {item.value: item.name.strip("_") for item in result.classes} | {255: "ignored"}
    return np.array([names.get(value) for value in range(256)])[mask]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "file", ["coco/annotations/instances_val2017.json", "coco-rle/panoptic_coco_detection_format.json"]
)
def test_coco_equals_pycocotools(real_data, file):
    result, masks = understood(real_data / "formats" / file.split("/")[0])
    masks, values = (
        {name.split("/")[1]: mask for name, mask in masks.items()},
        {c.name: c.value for c in result.classes},
    )
    reference = COCO(real_data / "formats" / file)
    for image in reference.imgs.values():
        ours = masks[image["file_name"].removesuffix(".jpg")]
        covered, explained = np.zeros((2, *ours.shape), bool)
        for note in reference.imgToAnns[image["id"]]:
            inside = reference.annToMask(note) > 0
            covered |= inside
            explained |= inside & (ours == values[reference.cats[note["category_id"]]["name"]])
        np.testing.assert_array_equal(ours > 0, covered)
        np.testing.assert_array_equal(explained, covered)


@pytest.mark.slow
def test_labelme_equals_its_own_export(real_data):
    (drawn, ours), (exported, theirs) = (
        understood(real_data / "formats" / name) for name in ("labelme", "labelme-as-voc")
    )
    for name, mask in ours.items():
        assert (names_of(drawn, mask) == names_of(exported, theirs[f"JPEGImages/{name}"])).mean() > 0.999


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_geojson_equals_its_reference_mask(real_data):
    folder = real_data / "formats" / "spacenet-scene"
    with rasterio.open(folder / "sample_fp_mask_from_geojson.tif") as reference:
        np.testing.assert_array_equal(
            understood(folder, masks="*.geojson")[1]["sample_geotiff"] * 255, reference.read(1)
        )


@pytest.mark.parametrize(("name", "pixels"), [("labelme-folders", [219_845, 251_468]), ("numbered-nuclei", [52_226])])
def test_masks_with_their_own_numbering_have_their_known_pixels(real_data, name, pixels):
    assert [item.pixels for item in check(real_data / "formats" / name).classes[1:]] == pixels


@pytest.mark.slow
def test_each_file_of_a_nucleus_is_one_object(real_data, tmp_path):
    cases = sorted(path.parent for path in real_data.glob("dsb2018/**/masks"))[:12]
    for case in cases:
        shutil.copytree(case, tmp_path / case.name)
    result = check(tmp_path)
    masks = [[np.array(Image.open(path).convert("L")) > 0 for path in case.glob("masks/*")] for case in cases]
    assert (result.pairs, result.objects) == (12, sum(map(len, masks)))
    assert result.classes[1].pixels == sum(np.any(of_one, axis=0).sum() for of_one in masks)


def test_an_export_without_its_images_names_them(real_data):
    with pytest.raises(MaskwrightError, match="none is here"):
        check(real_data / "formats" / "label-studio")


def test_landsats_sparse_labels_are_all_there(real_data):
    result = check(real_data / "formats" / "landsat", images="LE70220492002106EDC00_stack.gtif")
    assert sum(item.pixels for item in result.classes) == 718
