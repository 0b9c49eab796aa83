"""What a model with overlapping classes predicts. Its network is a stand-in, for which each band is a class's probability."""

import csv
import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import SimpleITK as sitk
from helpers import UTM, cli, save, save_tiff
from PIL import Image
from pycocotools.coco import COCO
from rasterio.features import rasterize
from roifile import roiread
from scipy import ndimage
from starlette.testclient import TestClient
from volume_files import organs, placed, save_volume

import maskwright
from maskwright import MaskwrightError
from maskwright.apps.serve.answers import Answerer
from maskwright.apps.serve.app import make_app
from maskwright.inference.model import OpenModel
from maskwright.inference.output_folder import OUTPUTS
from maskwright.inference.outputs import TableOutput
from maskwright.inference.postprocessing import PostProcessing, Wanted
from maskwright.inference.predictor import Predictor
from maskwright.io.colors import palette
from maskwright.io.output_names import class_folders
from maskwright.io.raster import ArrayRaster
from maskwright.schema.classes import Class, Classes, display_color
from maskwright.schema.model_config import ModelConfig, PostProcessingConfig

FOLDERS = ("lung", "clavicle", "left_right")
NAMES = ("lung", "clavicle", "left/right")
THRESHOLDS = (0.5, 0.4, 0.6)
EIGHT = np.ones((3, 3))


def classes_named(names=NAMES, values=None, nested=False):
    values = values or range(1, len(names) + 1)
    items = [
        Class(name=name, value=value, color=display_color(value)) for name, value in zip(names, values, strict=True)
    ]
    return Classes(items=tuple(items), table={0: 0}, combinations=((),), nested=nested)


def overlapping(config, **named):
    model = config.model.replace(tile=32, overlap=8)
    return config.replace(
        model=model,
        classes=classes_named(**named),
        thresholds=THRESHOLDS,
        training=None,
        temperature=None,
        postprocessing=None,
    )


def forward(pixels):
    chances = (np.moveaxis(np.nan_to_num(pixels), -1, 0).astype(np.float32) + 0.25) / 256
    return np.log(chances / (1 - chances))


def scene(seed=0, shape=(50, 70)):
    """And its probabilities."""
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(*shape, 3)), (*[2] * len(shape), 0))
    image = (110 + 50 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)
    return image, (image + 0.25) / 256


def without_small(mask, min_size):
    numbers = ndimage.label(mask, EIGHT)[0]
    return mask & (np.bincount(numbers.ravel())[numbers] >= min_size)


@pytest.mark.parametrize(("threshold", "min_size"), [(None, None), (0.7, 12)])
def test_flags_and_objects_apply_to_each_class_by_itself(config, monkeypatch, threshold, min_size):
    monkeypatch.setattr("maskwright.inference.watershed._STRIP_PIXELS", 700)
    monkeypatch.setattr("maskwright.io.scratch._IN_MEMORY", 20_000)
    image, chances = scene()
    predictor = Predictor(overlapping(config), forward)
    predictor.postprocessing = PostProcessing(threshold, min_size)
    parts = list(predictor.masks(ArrayRaster(image), Wanted(objects=True, evidence=True)))
    areas = []
    for index, least in enumerate(THRESHOLDS):
        own, mask = (
            [part.of_class(index) for part in parts],
            without_small(chances[..., index] >= (threshold or least), min_size or 0),
        )
        numbers, number = ndimage.label(mask, EIGHT)
        np.testing.assert_array_equal(np.concatenate([part.indices for part in own]), mask)
        np.testing.assert_array_equal(np.concatenate([part.objects for part in own]), numbers)
        percent = 100 * np.where(mask, chances[..., index], 1 - chances[..., index])
        np.testing.assert_allclose(np.concatenate([part.confidence for part in own]), percent, atol=0.51)
        assert own[0].object_count == number > 1
        areas.append(mask.sum())
    evidence = parts[-1].evidence
    assert (evidence.flagged, evidence.main_class(beside_background=True)) == (True, np.argmax(areas))
    score = evidence.score(min_size or 0)
    for at, is_flagged in ((score - 1e-5, True), (score + 1e-5, False)):
        assert any(without_small(one >= at, min_size or 0).any() for one in np.moveaxis(chances, 2, 0)) == is_flagged


def saved(source, folder, thresholds=THRESHOLDS, **named):
    """A model whose logits are now those of classes that overlap."""
    shutil.copytree(source, folder)
    overlapping(ModelConfig.in_folder(source), **named).replace(
        model=ModelConfig.in_folder(source).model, thresholds=thresholds
    ).save(folder / "model.json")
    return folder


@pytest.fixture
def model(trained, tmp_path, monkeypatch):
    """With the stand-in for its network."""
    monkeypatch.setattr(
        "maskwright.inference.model._open",
        lambda path, *_: OpenModel(
            Predictor(
                overlapping(ModelConfig.in_folder(path)).replace(classes=ModelConfig.in_folder(path).classes), forward
            ),
            None,
        ),
    )
    return saved(trained[1] / "model", tmp_path / "model")


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_each_class_has_a_mask_and_its_share_of_every_other_output(model, tmp_path, capsys):
    (image, chances), out = scene(), tmp_path / "out"
    masks, path = chances >= THRESHOLDS, save(tmp_path / "in" / "a.png", image)
    flags = ["--confidence", "--overlays", "--polygons", "--areas", "--objects", "--summary"]
    flags += [f"--format={name}" for name in ("coco", "labelme", "cvat", "label-studio", "imagej")]
    code, result, said = cli(capsys, "predict", model, path, "--out", out, *flags)
    assert (code, result["masks"]) == (0, [str(out / folder / "a.png") for folder in FOLDERS])
    assert "'left/right' is in left_right" in said
    assert not (out / "a.png").exists()

    loaded, coco = maskwright.load(model), COCO(out / "coco" / "annotations.json")
    assert loaded.predict(image).dtype == bool
    np.testing.assert_array_equal(loaded.predict(image), masks)
    np.testing.assert_allclose(loaded.probabilities(image), chances, atol=1e-5)
    features = json.loads((out / "polygons" / "a.geojson").read_text())["features"]
    shapes, rois = json.loads((out / "labelme" / "a.json").read_text())["shapes"], roiread(out / "imagej" / "a.zip")
    for index, (name, folder) in enumerate(zip(NAMES, FOLDERS, strict=True)):
        mask = masks[..., index]
        numbers, number = ndimage.label(mask, EIGHT)
        np.testing.assert_array_equal(Image.open(out / folder / "a.png"), 255 * mask)
        np.testing.assert_array_equal(Image.open(out / "objects" / folder / "a.tif"), numbers)
        np.testing.assert_array_equal(loaded.objects(image)[..., index], numbers)
        sure = 100 * np.where(mask, chances[..., index], 1 - chances[..., index])
        np.testing.assert_allclose(Image.open(out / "confidence" / folder / "a.png"), sure, atol=0.51)
        np.testing.assert_array_equal(coco.annToMask(coco.anns[index + 1]), mask)
        assert coco.cats[coco.anns[index + 1]["category_id"]]["name"] == name
        own = [(one["geometry"], one["properties"]["object"]) for one in features if one["properties"]["class"] == name]
        np.testing.assert_array_equal(rasterize(own, mask.shape), numbers)
        objects = [row for row in rows(out / "objects.csv") if row["class"] == name]
        sums = ndimage.sum_labels(image[..., 1], numbers, range(1, number + 1))
        np.testing.assert_allclose([float(row["sum_2"]) for row in objects], sums)
        assert (
            [shape["label"] for shape in shapes].count(name) == sum(roi.name.startswith(name) for roi in rois) == number
        )
        assert (
            int(rows(out / "counts.csv")[index]["count"]) == int(rows(out / "images.csv")[0][f"count {name}"]) == number
        )
        assert int(rows(out / "areas.csv")[index]["pixels"]) == mask.sum()
    assert rows(out / "folders.csv")[0]["flagged"] == "1"
    change = np.abs(np.array(Image.open(out / "overlays" / "a.jpg"), int) - image).max(2)
    assert np.median(change[masks.any(2)]) > 2 * np.median(change[~masks.any(2)])


def test_a_second_call_goes_on_and_keeps_what_was_edited(model, trained, tmp_path):
    out, images = tmp_path / "out", [save(tmp_path / "in" / f"{seed}.png", scene(seed)[0]) for seed in range(2)]
    maskwright.predict(model, images, out=out)
    (out / "clavicle" / "1.png").unlink()
    result = maskwright.predict(model, images[1], out=out, areas=True, polygons=True)
    assert (result.skipped, all(map(Path.exists, result.masks))) == (0, True)
    assert [row["image"] for row in rows(out / "areas.csv")] == ["0.png"] * 3 + ["1.png"] * 3
    features = json.loads((out / "polygons" / "1.geojson").read_text())["features"]
    own = [one["geometry"] for one in features if one["properties"] == {"class": "clavicle", "value": 2}]
    np.testing.assert_array_equal(255 * rasterize(own, (50, 70)), Image.open(out / "clavicle" / "1.png"))
    assert maskwright.predict(model, images, out=out).skipped == 6

    save(out / "left_right" / "0.png", np.zeros((50, 70), np.uint8))
    (out / "lung" / "0.png").unlink()
    with pytest.raises(MaskwrightError, match="was changed"):
        maskwright.predict(model, images, out=out)
    with pytest.raises(MaskwrightError, match="other folders"):
        maskwright.predict(saved(trained[1] / "model", tmp_path / "other", names="abc"), images[1], out=out)


def test_nested_regions_also_give_a_label_map_and_all_keep_their_place(model, trained, tmp_path):
    nested = saved(trained[1] / "model", tmp_path / "nested", values=(2, 1, 4), nested=True)
    image, chances = scene()
    image[:, :9] = 255
    path, masks = save_tiff(tmp_path / "in" / "a.tif", image, nodata=255, **UTM), chances >= THRESHOLDS
    expected = np.select([masks[..., 2], masks[..., 1], masks[..., 0]], [4, 1, 2])
    written = maskwright.predict(nested, path, out=tmp_path / "out", areas=True).masks
    for mask, values in zip(written, [expected, *255 * np.moveaxis(masks, 2, 0)], strict=True):
        with rasterio.open(mask) as file:
            assert (file.transform, file.crs) == (UTM["transform"], UTM["crs"])
            assert file.read(1, masked=True).mask[:, :9].all()
            np.testing.assert_array_equal(file.read(1)[:, 9:], values[:, 9:])
    assert [float(row["square_metres"]) for row in rows(tmp_path / "out" / "areas.csv")] == list(
        4 * masks[:, 9:].sum((0, 1))
    )
    save(tmp_path / "in" / "Lung" / "a.png", image)
    with pytest.raises(MaskwrightError, match="Rename that folder"):
        maskwright.predict(nested, path.parent, out=tmp_path / "second")


def test_a_region_that_keeps_only_its_largest_component_still_holds_those_inside_it(config):
    classes = classes_named(nested=True).replace(combinations=((), (0,), (0, 1), (2,)))
    config = overlapping(config).replace(classes=classes, postprocessing=PostProcessingConfig(largest_only=(0,)))
    image = np.zeros((30, 30, 3), np.uint8)
    image[:12, :, 0] = image[20:28, 20:28, 0] = image[22:25, 22:25, 1] = 255
    (part,) = Predictor(config, forward).masks(ArrayRaster(image), Wanted())
    assert (part.indices[1].sum(), part.indices[0, 12:].tolist()) == (9, part.indices[1, 12:].tolist())


def test_a_volume_keeps_its_format_and_slicer_gets_layers(tmp_path):
    source = Path(__file__).parents[1] / "promises" / "format2" / "volumes" / "model"
    names = NAMES[: len(ModelConfig.in_folder(source).classes)]
    model = saved(source, tmp_path / "model", (0.01, 0.01, 0.9)[: len(names)], names=names)
    path, out = save_volume(tmp_path / "a.nii.gz", placed(organs()[0]), "RAS"), tmp_path / "out"
    written = maskwright.predict(model, path, out=out, format="slicer", overlays=True, objects=True, areas=True).masks
    masks, segments = maskwright.load(model).predict(path), sitk.ReadImage(out / "slicer" / "a.seg.nrrd")
    assert masks.sum(3).max() > 1
    for index, name in enumerate(names):
        mask = sitk.ReadImage(written[index])
        assert mask.GetDirection() == segments.GetDirection() == sitk.ReadImage(path).GetDirection()
        np.testing.assert_array_equal(sitk.GetArrayFromImage(mask), 255 * masks[..., index])
        layer, value = (int(segments.GetMetaData(f"Segment{index}_{key}")) for key in ("Layer", "LabelValue"))
        assert segments.GetMetaData(f"Segment{index}_Name") == name
        np.testing.assert_array_equal(sitk.GetArrayFromImage(segments)[..., layer] == value, masks[..., index])
    assert segments.GetMetaData("Segment0_Color").split() == [
        f"{part / 255:.4f}" for part in palette(classes_named(names))[0, :3]
    ]
    assert b"kinds: list domain domain domain" in (out / "slicer" / "a.seg.nrrd").read_bytes()


def test_folders_of_classes_are_safe_and_distinct_on_any_system():
    expected = {"a/b": "a_b_2", "a_b": "a_b", "..": "__", "Lung": "Lung", "lung": "lung_2", "CON": "CON_", "肺": "肺"}
    expected |= {"nul.x": "nul_.x", "é": "é", "e\u0301": "e\u0301_2", "x" * 300: "x" * 100, "": "_", "a b. ": "a b._"}
    assert class_folders(classes_named(list(expected))) == list(expected.values())
    ours = [f"{one.name}.csv" if issubclass(one, TableOutput) else one.name for one in OUTPUTS if one.name != "mask"]
    assert class_folders(classes_named([name.title() for name in ours])) == [f"{name.title()}_2" for name in ours]


def test_the_server_answers_with_a_zip_of_masks_and_with_figures_by_class(config):
    client = TestClient(make_app(Answerer(Predictor(overlapping(config), forward)), None), "http://127.0.0.1")
    (image, chances), upload = scene(), io.BytesIO()
    Image.fromarray(image).save(upload, "PNG")
    files, masks = {"image": ("../a.png", upload.getvalue())}, chances >= THRESHOLDS
    with zipfile.ZipFile(io.BytesIO(client.post("/predict", files=files).content)) as archive:
        assert archive.namelist() == [f"{folder}/a.png" for folder in FOLDERS]
        np.testing.assert_array_equal(
            np.dstack([Image.open(archive.open(name)) for name in archive.namelist()]), 255 * masks
        )
    figures = client.post("/predict?output=json&threshold=0.7", files=files).json()
    assert [(row["class"], row["pixels"]) for row in figures["areas"]] == list(
        zip(NAMES, (chances >= 0.7).sum((0, 1)), strict=True)
    )
    assert figures["flagged"]
    assert client.get("/model").json()["thresholds"] == list(THRESHOLDS)


def test_what_takes_one_class_for_each_pixel_says_so(model, trained, tmp_path):
    for call in (
        lambda: maskwright.paint(trained[0] / "test" / "images", out=tmp_path / "painting", init=model),
        lambda: maskwright.embed(model, trained[0], out=tmp_path / "features.npz"),
        lambda: maskwright.load(model).predict(scene()[0], indices=True),
    ):
        with pytest.raises(MaskwrightError, match="overlap"):
            call()
