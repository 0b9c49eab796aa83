"""Learning, counting and measuring objects, and being more or less cautious, through the commands."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio.features
import roifile
import shapely
import SimpleITK
import tifffile
import torch
from helpers import UTM, blob_set, blobs, cli, logged, same, save, save_tiff, stop_at, weights, write
from object_files import cell_set, cells
from PIL import Image
from sharing import shared_fixture
from skimage import measure
from volume_files import SPACING, save_volume

import maskwright
from maskwright import MaskwrightError
from maskwright.inference import watershed
from maskwright.planning.planner import for_review
from maskwright.reports.advice import verdict
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.run_folder import Run
from maskwright.training import postprocessing, validation


@shared_fixture
def learned(folder):
    cell_set(folder / "data" / "train", range(8), empty=[8, 9])
    cell_set(folder / "data" / "test", range(10, 16), empty=[16, 17])
    result = maskwright.train(folder / "data", out=folder / "run", model="tiny", steps=80, objects=True)
    return folder / "data", folder / "run", result.scores


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def column(rows, name):
    return [float(row[name]) for row in rows]


@pytest.mark.slow
@pytest.mark.lowest
def test_a_model_learns_to_part_objects_that_touch_and_its_module_keeps_to_the_classes(learned):
    _, run, scores = learned
    assert (scores.objects.true, scores.objects.f1 > 0.9, scores.objects.count_error < 0.1) == (48, True, True)
    low, high = scores.objects.intervals["panoptic_quality"]
    assert low < scores.objects.panoptic_quality < high
    model, (image, *_) = maskwright.load(run), cells(20)
    np.testing.assert_array_equal(model.objects(image) > 0, model.predict(image) > 0)
    assert (model.objects(image).max(), measure.label(model.predict(image)).max() < 6) == (8, True)
    assert model.module(torch.zeros(1, 3, 32, 32)).shape == (1, 2, 32, 32)


def test_a_model_of_objects_is_graded_by_them(learned):
    scores = learned[2]
    assert verdict(scores)[0] == "The objects match the labels closely."
    lead = maskwright.compare(learned[1], learned[1]).differences[0].headline
    assert (lead.name, lead.value) == ("object F1", pytest.approx(scores.objects.f1))
    assert "poorly" in verdict(scores.replace(objects=scores.objects.replace(f1=0.4)))[0]


def test_without_validation_the_least_size_is_half_that_of_the_smallest_object_in_training(learned, tmp_path):
    data = shutil.copytree(learned[0], tmp_path / "data")
    for split, columns in (("train", 9), ("test", 1)):
        save(data / split / "images" / "small.png", cells(50 + columns)[0])
        save(
            data / split / "masks" / "small.png", np.pad(np.ones((3, columns), np.uint8), [(9, 52), (0, 64 - columns)])
        )
    run = maskwright.train(data, out=tmp_path / "run", model="tiny", steps=1, objects=True, score=False).run
    assert ModelConfig.in_folder(run / "model").postprocessing.min_size == 14


def test_stored_postprocessing_needs_no_flag_and_flags_overrule_it(learned, tmp_path):
    model = shutil.copytree(learned[1] / "model", tmp_path / "model")
    content, image = json.loads((model / "model.json").read_text()), learned[0] / "test" / "images" / "10.png"

    def counts(**flags):
        loaded = maskwright.load(model, **flags)
        maskwright.predict(model, image, out=tmp_path / "out", objects=True, **flags)
        assert loaded.predict(image).any() == loaded.objects(image).any()
        return loaded.objects(image).max(), int(rows_of(tmp_path / "out" / "counts.csv")[0]["count"])

    stored = {
        "threshold": 0.5,
        "min_size": 5000,
        "merge_threshold": 0.88,
        "min_confidence": 0,
        "validation_objects": 40,
    }
    write(model / "model.json", json.dumps(content | {"postprocessing": stored}))
    assert (counts(), counts(min_size=0), counts(threshold=0.5)) == ((0, 0), (8, 8), (0, 0))
    assert maskwright.evaluate(model, learned[0] / "test", objects=True).objects.predicted == 0
    write(model / "model.json", json.dumps(content | {"postprocessing": stored | {"min_size": 9, "min_confidence": 1}}))
    assert (counts(), counts(threshold=0.5)) == ((0, 0), (8, 8))


@pytest.mark.slow
def test_postprocessing_is_fitted_before_a_refit_and_outlives_it_and_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(postprocessing, "_MIN_OBJECTS", 1)
    data, options = cell_set(tmp_path / "data", range(8)), {"model": "tiny", "steps": 12, "objects": True}
    whole = maskwright.train(data, out=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        maskwright.train(data, out=tmp_path / "broken", sink=stop_at(11), checkpoint_every=1, **options)
    monkeypatch.setattr(
        validation, "fit_postprocessing", lambda *_: pytest.fail("It fits on images that it has learned.")
    )
    assert maskwright.resume(tmp_path / "broken").scores == whole.scores
    folders = Run(whole.run).held_out_model, whole.run / "model", tmp_path / "broken" / "model"
    (settings,) = {ModelConfig.in_folder(folder).postprocessing for folder in folders}
    assert settings.validation_objects == whole.scores.objects.true
    assert {key for row in logged(whole.run) for key in row if key.startswith("val")} == {"val_object_f1"}
    assert "fitted on these labels" in whole.scores.note
    assert "fitted" not in maskwright.evaluate(whole, cell_set(tmp_path / "new", [40]), objects=True).note


def test_evaluate_and_score_agree_with_the_run_on_objects(learned, tmp_path):
    data, run, scores = learned
    maskwright.predict(run, data / "test" / "images", out=tmp_path, objects=True)
    assert maskwright.evaluate(run).objects == scores.objects
    for predicted in (tmp_path, tmp_path / "objects"):
        assert maskwright.score(predicted, data / "test", objects=True).objects.f1 == scores.objects.f1
    counts = {row["image"]: int(row["count"]) for row in rows_of(tmp_path / "counts.csv")}
    assert (len(counts), counts["16.png"], sum(counts.values())) == (8, 0, scores.objects.predicted)


@pytest.mark.slow
@pytest.mark.lowest
def test_an_onnx_file_gives_the_same_objects(learned, tmp_path):
    image = cells(21, (96, 128))[0]
    expected = maskwright.load(learned[1], precision="fp32").objects(image)
    maskwright.export(learned[1], out=tmp_path / "model.onnx")
    assert (maskwright.load(tmp_path / "model.onnx").objects(image) == expected).mean() > 0.999
    assert maskwright.export(learned[1], out=tmp_path / "int8.onnx", int8=True).int8.metric == "object F1"
    assert abs(maskwright.load(tmp_path / "int8.onnx").objects(image).max() - expected.max()) <= 2


def test_a_scene_in_small_tiles_and_strips_is_measured_as_scikit_image_measures_it(learned, tmp_path, monkeypatch):
    model = shutil.copytree(learned[1] / "model", tmp_path / "model")
    config = json.loads((model / "model.json").read_text())
    config["model"] |= {"tile": 64, "overlap": 16}
    write(model / "model.json", config)
    monkeypatch.setattr(watershed, "_STRIP_PIXELS", 1000)
    image = cells(22, (160, 192))[0][12:, :-12]
    scene, out = save_tiff(tmp_path / "scene.tif", image, **UTM), tmp_path / "out"
    maskwright.predict(model, scene, out=out, objects=True, polygons=True, confidence=True)

    numbers, rows = np.array(Image.open(out / "objects" / "scene.tif")), rows_of(out / "objects.csv")
    regions = measure.regionprops(numbers, image, spacing=2)
    assert (numbers.dtype, 55 <= len(rows) <= 65, {row["unit"] for row in rows}) == (np.uint16, True, {"m"})
    for name, theirs in {"area": "area", "perimeter": "perimeter", "major_axis": "axis_major_length"}.items():
        assert column(rows, name) == pytest.approx([region[theirs] for region in regions], abs=1e-4)
    assert column(rows, "mean_3") == pytest.approx([region.intensity_mean[2] for region in regions], abs=1e-4)
    percents = measure.regionprops(numbers, tifffile.imread(out / "confidence" / "scene.tif"))
    assert column(rows, "confidence") == pytest.approx([one.intensity_mean / 100 for one in percents], abs=1e-3)
    at_border = set(np.concatenate([numbers[[0, -1]].ravel(), numbers[:, [0, -1]].ravel()])) - {0}
    assert {int(row["object"]) for row in rows if row["touches_border"] == "True"} == at_border

    features = json.loads((out / "polygons" / "scene.geojson").read_text())["features"]
    assert [feature["properties"]["area"] for feature in features] == column(rows, "area")
    shapes = [
        (rasterio.warp.transform_geom("EPSG:4326", UTM["crs"], one["geometry"]), one["properties"]["object"])
        for one in features
    ]
    drawn = rasterio.features.rasterize(shapes, numbers.shape, transform=UTM["transform"])
    np.testing.assert_array_equal(drawn, numbers)


def test_any_model_counts_its_regions_by_class_in_the_units_of_the_file_or_the_flag(trained, tmp_path, capsys):
    image = blobs(3)[0]
    save(tmp_path / "in" / "plain.png", image)
    tifffile.imwrite(tmp_path / "in" / "fiji.tif", image, imagej=True, resolution=(4, 4), metadata={"unit": "um"})
    regions = measure.regionprops(measure.label(maskwright.load(trained[1]).predict(image)))
    for flags, units in (([], {"um": 1 / 16, "pixel": 1}), (["--spacing", 3], {"given": 9})):
        code, _, said = cli(
            capsys, "predict", trained[1], tmp_path / "in", "--out", tmp_path / "out", "--objects", *flags
        )
        assert (code, "Objects that touch count as one" in said) == (0, True)
        rows = rows_of(tmp_path / "out" / "objects.csv")
        assert column(rows, "pixels") == 2 * [region.area for region in regions]
        assert {row["unit"]: float(row["area"]) / int(row["pixels"]) for row in rows} == pytest.approx(units)
    assert list(rows_of(tmp_path / "out" / "counts.csv")[0]) == ["image", "class", "count"]


@pytest.mark.slow
def test_shapes_of_two_classes_are_learned_as_objects(tmp_path):
    for seed in range(10):
        image, numbers, classes = cells(seed)
        save(tmp_path / "data" / f"{seed}.png", image)
        shapes = [
            {"label": "red" if classes[numbers == number][0] == 1 else "blue", "shape_type": "polygon"}
            | {"points": measure.find_contours(numbers == number)[0][:, ::-1].tolist()}
            for number in range(1, 9)
        ]
        write(tmp_path / "data" / f"{seed}.json", {"imagePath": f"{seed}.png", "shapes": shapes})
    result = maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=100, objects=True)
    assert (len(result.scores.classes), result.scores.objects.f1 > 0.85) == (3, True)

    maskwright.predict(result, sorted((tmp_path / "data").glob("*.png")), out=tmp_path / "out", objects=True)
    flags = {"objects": True, "ignore": ["blue"]}
    scored = maskwright.score(tmp_path / "out", tmp_path / "data", **flags)
    assert scored.objects == maskwright.evaluate(result, tmp_path / "data", **flags).objects


@pytest.mark.slow
def test_a_run_on_objects_resumes_exactly_and_starts_one_on_classes(learned, tmp_path):
    options = {"model": "tiny", "steps": 8, "objects": True, "checkpoint_every": 2, "score": False}
    maskwright.train(learned[0], out=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        maskwright.train(learned[0], out=tmp_path / "broken", sink=stop_at(4), **options)
    maskwright.resume(tmp_path / "broken")
    assert same(weights(tmp_path / "whole"), weights(tmp_path / "broken"))

    for seed in range(3):
        save(tmp_path / "plain" / "images" / f"{seed}.png", cells(seed)[0])
        save(tmp_path / "plain" / "masks" / f"{seed}.png", np.sign(cells(seed)[1]))
    tuned = maskwright.train(tmp_path / "plain", out=tmp_path / "tuned", init=learned[1], steps=20)
    assert (tuned.plan.model.objects, tuned.scores.objects, tuned.scores.miou > 0.8) == (False, None, True)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["dinov2-small", "compact"])
def test_pretrained_models_learn_objects_too(learned, tmp_path, model):
    result = maskwright.train(learned[0], out=tmp_path, model=model, steps=6, objects=True)
    assert (result.plan.model.objects, result.scores.objects.true) == (True, 48)
    assert not for_review(result.plan).model.objects


@pytest.mark.slow
def test_touching_balls_in_a_volume_are_counted_where_they_lie(tmp_path):
    def balls(seed):
        rng = np.random.default_rng(seed)
        centres = np.array([[12, 12, 8], [12, 12, 20]]) + rng.integers(-2, 3, 3)
        distances = np.linalg.norm(np.indices((24, 24, 30)).T[..., None, :] - centres, axis=-1).T
        numbers = ((distances.argmin(0) + 1) * (distances.min(0) < 7)).astype(np.uint8)
        return (100 + (numbers > 0) * (900 - 60 * distances.min(0)) + rng.normal(0, 20, numbers.shape)).astype(
            np.int16
        ), numbers

    for seed in range(5):
        for name, values in zip(("images", "labels"), balls(seed), strict=True):
            save_volume(tmp_path / "data" / name / f"{seed}.nii.gz", values)
    result = maskwright.train(tmp_path / "data", out=tmp_path / "run", steps=60, objects=True)
    assert result.scores.objects.f1 == 1

    scan = save_volume(tmp_path / "scan.nii.gz", balls(9)[0], "SAR")
    maskwright.predict(result, scan, out=tmp_path / "out", objects=True)
    numbers = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(tmp_path / "out" / "objects" / "scan.nii.gz")))
    np.testing.assert_array_equal(maskwright.load(result).objects(scan), numbers)
    rows, regions = rows_of(tmp_path / "out" / "objects.csv"), measure.regionprops(numbers)
    assert (len(rows), rows[0]["unit"]) == (2, "mm")
    assert column(rows, "volume") == pytest.approx([region.area * np.prod(SPACING) for region in regions])
    centres = np.column_stack([column(rows, axis) for axis in "zyx"])
    np.testing.assert_allclose(centres, [region.centroid for region in regions], atol=1e-5)


@pytest.mark.parametrize(("threshold", "min_size"), [(0.05, 0), (0.97, 0), (0.05, 40), (None, 10**4)])
def test_the_mask_follows_from_the_probabilities_and_the_two_flags(trained, tmp_path, threshold, min_size):
    image = (blobs(4)[0] + np.random.default_rng(0).normal(0, 70, (40, 48, 3))).clip(0, 255).astype(np.uint8)
    usual = maskwright.load(trained[1])
    probabilities = usual.probabilities(image)
    assert (probabilities.dtype, probabilities.shape) == (np.float32, (40, 48, 3))
    np.testing.assert_array_equal(probabilities.argmax(2), usual.predict(image, indices=True))

    expected = probabilities.argmax(2)
    if threshold:
        expected = (probabilities[..., 1:].argmax(2) + 1) * (1 - probabilities[..., 0] >= threshold)
    regions = measure.label(expected)
    expected = np.array([0, 3, 7])[expected * (np.bincount(regions.ravel())[regions] >= min_size)]
    assert not np.array_equal(expected, usual.predict(image))

    flags = {"threshold": threshold, "min_size": min_size}
    np.testing.assert_array_equal(maskwright.load(trained[1], **flags).predict(image), expected)
    path = save(tmp_path / "a.png", image)
    maskwright.predict(trained[1], path, out=tmp_path / "out")
    (mask,) = maskwright.predict(trained[1], path, out=tmp_path / "out", **flags).masks
    np.testing.assert_array_equal(Image.open(mask), expected)


@pytest.mark.parametrize("flags", [{"threshold": 90}, {"threshold": float("nan")}, {"min_size": -1}, {"min_size": 0.5}])
def test_flags_out_of_range_are_refused(trained, flags):
    with pytest.raises(MaskwrightError, match="such as"):
        maskwright.load(trained[1], **flags)


@pytest.mark.slow
def test_the_flags_on_the_reports_curve_give_what_it_says(learned, tmp_path):
    data = shutil.copytree(learned[0], tmp_path / "data")
    speck = np.array(Image.open(data / "test" / "images" / "16.png"))
    speck[30:36, 30:36] = 200, 60, 60
    save(data / "test" / "images" / "16.png", speck)
    result = maskwright.train(data, out=tmp_path / "run", init=learned[1], steps=2, objects=True)
    found = result.scores.verdicts
    assert (found.empty_images, found.as_scored.false_alarms, found.fewest_errors.errors) == (2, 1, 0)
    for point in found.curve:
        again = maskwright.evaluate(result, threshold=point.threshold, min_size=point.min_size).verdicts.as_scored
        assert again == point

    page = (tmp_path / "run" / "report.html").read_text()
    assert all(text in page for text in ("wrong verdict", found.fewest_errors.flags, "Object F1", "Foreground IoU"))
    assert "match the labels" not in page


def test_later_calls_keep_the_objects_polygons_and_tables_in_step_with_the_masks(learned, tmp_path, capsys):
    call = "predict", learned[1], learned[0] / "test" / "images" / "10.png", "--out", tmp_path
    cli(capsys, *call, "--objects", "--polygons")
    cli(capsys, *call, "--min-size", 5000)
    assert (column(rows_of(tmp_path / "counts.csv"), "count"), rows_of(tmp_path / "objects.csv")) == ([0], [])
    cli(capsys, *call, "--min-size", 5)
    assert column(rows_of(tmp_path / "counts.csv"), "count") == [8]
    features = json.loads((tmp_path / "polygons" / "10.geojson").read_text())["features"]
    assert len(features) == tifffile.imread(tmp_path / "objects" / "10.tif").max() == 8


def test_score_finds_the_objects_of_a_subfolder_and_says_when_it_has_only_regions(learned, tmp_path, capsys):
    data, run, scores = learned
    shutil.copytree(data / "test" / "images", tmp_path / "in" / "monday")
    maskwright.predict(run, tmp_path / "in", out=tmp_path / "out", objects=True)
    call = "score", tmp_path / "out" / "monday", data / "test", "--objects"
    _, found, said = cli(capsys, *call)
    assert (found["objects"]["f1"], "connected region" in said) == (scores.objects.f1, False)
    shutil.rmtree(tmp_path / "out" / "objects")
    _, found, said = cli(capsys, *call)
    assert (found["objects"]["f1"] < scores.objects.f1, "connected region" in said) == (True, True)


def test_a_plan_for_objects_is_refused_on_classes(learned, trained, tmp_path):
    with pytest.raises(MaskwrightError, match="these labels are classes"):
        maskwright.train(trained[0], out=tmp_path, plan=learned[1] / "plan.json")


@pytest.mark.slow
def test_each_object_of_a_scene_is_scored_once_and_whole(learned, tmp_path):
    image, numbers, _ = (values[16:, 16:] for values in cells(30, (320, 320)))
    save(tmp_path / "data" / "images" / "scene.png", image)
    save(tmp_path / "data" / "masks" / "scene.png", numbers)
    result = maskwright.train(tmp_path / "data", out=tmp_path / "run", init=learned[1], steps=4, objects=True, folds=2)
    assert (result.scores.part_kind, result.scores.objects.true) == ("block", len(np.unique(numbers)) - 1)
    assert result.scores.objects.f1 > 0.85


def test_good_parts_alone_are_scored_for_false_alarms(learned, tmp_path):
    for name in ("16.png", "17.png"):
        shutil.copy(learned[0] / "test" / "images" / name, tmp_path)
    verdicts = maskwright.evaluate(learned[1], tmp_path, missing_labels="background").verdicts
    assert (verdicts.empty_images, verdicts.as_scored.false_alarms) == (2, 0)
    with pytest.raises(MaskwrightError, match="No image has a usable label"):
        maskwright.train(tmp_path, out=tmp_path / "run", missing_labels="background")


def test_an_overlay_of_objects_replaces_the_plain_one_and_parts_those_that_touch(learned, tmp_path):
    def white_pixels(**flags):
        maskwright.predict(learned[1], learned[0] / "test" / "images" / "10.png", out=tmp_path, overlays=True, **flags)
        return (np.array(Image.open(tmp_path / "overlays" / "10.jpg"))[:60, :60].min(2) > 180).sum()

    assert white_pixels() == 0
    assert white_pixels(objects=True) > 10


def test_every_format_holds_the_objects_of_the_table_and_reads_back_as_them(learned, tmp_path):
    data, run, _ = learned
    images, formats = data / "test/images", ["coco", "labelme", "imagej"]
    maskwright.predict(run, images, out=tmp_path, objects=True, format=formats, threshold=0.02, min_size=0)
    counts = {Path(row["image"]).stem: int(row["count"]) for row in rows_of(tmp_path / "counts.csv")}
    assert len(json.loads((tmp_path / "coco/annotations.json").read_text())["annotations"]) == sum(counts.values())
    for name, number in counts.items():
        shapes = json.loads((tmp_path / "labelme" / f"{name}.json").read_text())["shapes"]
        assert [shape["group_id"] for shape in shapes] == list(range(1, number + 1))
        numbered = np.array(Image.open(next((tmp_path / "objects").glob(f"{name}.*"))))
        rois = roifile.roiread(tmp_path / "imagej" / f"{name}.zip")
        assert [roi.name for roi in rois] == [f"foreground {one}" for one in range(1, number + 1)]
        centres = np.indices(numbered.shape)[::-1] + 0.5
        for one, roi in enumerate(rois, 1):
            inside = [shapely.contains_xy(shapely.Polygon(ring), *centres) for ring in roi.coordinates(multi=True)]
            np.testing.assert_array_equal(np.logical_xor.reduce(inside), numbered == one)
    for name in formats[:2]:
        assert maskwright.check(images, masks=tmp_path / name, objects=True).objects == sum(counts.values())


def test_a_model_of_objects_goes_on_separating_them_when_it_is_tuned_on_its_labelme_export(learned, tmp_path, capsys):
    data, run, _ = learned
    maskwright.predict(run, data / "test/images", out=tmp_path / "out", format="labelme")
    options = {"init": run, "steps": 2, "score": False}
    tuned = maskwright.train(data / "test/images", masks=tmp_path / "out/labelme", out=tmp_path / "run", **options)
    assert tuned.plan.model.objects
    assert maskwright.resume(tuned).scores.objects.true
    maskwright.train(blob_set(tmp_path / "classes"), out=tmp_path / "other", **options)
    assert "the new model will not" in capsys.readouterr().err


def test_sums_by_image_and_by_folder_are_those_of_the_objects(learned, tmp_path):
    for seed in range(5):
        save(tmp_path / "new" / ("treated" if seed % 2 else "control") / f"{seed}.png", cells(40 + seed)[0])
    maskwright.predict(learned[1], tmp_path / "new/", out=tmp_path / "out", objects=True, spacing=0.5)
    maskwright.predict(learned[1], tmp_path / "new/", out=tmp_path / "out", summary=True)
    objects = rows_of(tmp_path / "out/objects.csv")
    for table, key, number in (("images", "image", 5), ("folders", "folder", 2)):
        rows = rows_of(tmp_path / f"out/{table}.csv")
        assert len(rows) == number
        for row in rows:
            areas = column([one for one in objects if one["image"].startswith(row[key])], "area")
            found = [float(row[name]) for name in ("count", "total_area", "median_area")]
            assert found == pytest.approx([len(areas), sum(areas), np.median(areas)])
    first = objects[0]
    numbered = np.array(Image.open(next((tmp_path / "out/objects/control").glob("0.*"))))
    assert float(first["sum_1"]) == pytest.approx(cells(40)[0][numbered == 1, 0].sum())


def test_flags_for_a_miss_rate_give_the_verdicts_that_they_promise(learned, capsys):
    _, scores, said = cli(capsys, "evaluate", learned[1], "--miss-rate", 0.01)
    point = scores["verdicts"]["at_miss_rate"]
    assert (point["too_few"], "too few bad parts" in said) == (True, True)
    assert f"--threshold {point['threshold']}" in said.splitlines()[-1]
    verdict = maskwright.evaluate(
        learned[1], threshold=point["threshold"], min_size=point["min_size"]
    ).verdicts.as_scored
    assert (verdict.missed, verdict.false_alarms) == (point["missed"], point["false_alarms"])
