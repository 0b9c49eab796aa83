"""Images that are unlike those of training: they are named, resampled, or lose their margin."""

import csv
import json
import shutil
from contextlib import nullcontext

import cv2
import numpy as np
import pytest
import rasterio
from helpers import UTM, blobs, cli, noise, save, save_tiff
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, optimize
from sharing import shared_fixture
from starlette.testclient import TestClient

import maskwright
from maskwright.apps.serve.answers import Answerer
from maskwright.apps.serve.app import make_app
from maskwright.data.reading import read_catalog
from maskwright.inference.adaptation import Zoomed, find_margin
from maskwright.inference.familiarity import Familiarity
from maskwright.inference.model import ModelOptions, open_model
from maskwright.io.raster import ArrayRaster
from maskwright.schema.catalog import DataOptions
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.window import Window
from maskwright.training.outlier_exposure import fit_detector
from maskwright.training.summary import summarise


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


@pytest.mark.parametrize(("has_empty_images", "flagged"), [(False, ""), (True, "true")])
def test_a_named_class_0_is_a_background_only_if_it_fills_training_images(
    trained, config, tmp_path, has_empty_images, flagged
):
    assert not config.training.has_empty_images
    model, (first, *others) = shutil.copytree(trained[1] / "model", tmp_path / "model"), config.classes.items
    config.replace(
        classes=config.classes.replace(items=(first.replace(name="sky"), *others)),
        training=config.training.replace(has_empty_images=has_empty_images),
    ).save(model / "model.json")
    maskwright.predict(model, trained[0] / "test/images", out=tmp_path / "out", summary=True)
    assert {row["flagged"].lower() for row in rows_of(tmp_path / "out/images.csv")} == {flagged}
    for flags in ({"threshold": 0.9}, {"min_size": 20}):
        with nullcontext() if flagged else pytest.raises(maskwright.MaskwrightError, match="has none among sky"):
            maskwright.load(model, **flags)


SPOILED = {
    "blurred": (lambda image: cv2.GaussianBlur(image, (0, 0), 2), "blur"),
    "dark": (lambda image: image // 4, "values"),
    "black": (np.zeros_like, "values"),
    "noise": (lambda image: noise(size=image.shape[:2]), None),
}


@pytest.fixture
def spoiled(tmp_path):
    save(tmp_path / "new" / "plain" / "good.png", blobs(77)[0])
    for name, (spoil, _) in SPOILED.items():
        save(tmp_path / "new" / f"{name}.png", spoil(blobs(77)[0]))
    return tmp_path / "new"


def test_unfamiliar_images_are_named_with_the_reason_also_when_their_masks_are_there(
    trained, spoiled, tmp_path, capsys
):
    for flags in ((), (), ("--summary",)):
        code, result, said = cli(capsys, "predict", trained[1], spoiled, "--out", tmp_path / "out", *flags)
        assert (code, sorted(result["unfamiliar"])) == (0, sorted(str(spoiled / f"{name}.png") for name in SPOILED))
        assert all(text in said for text in ("unfamiliar", "blurred.png", "dark.png", "black.png"))
        assert "good.png" not in said
    rows = {row["image"]: row for row in rows_of(tmp_path / "out/images.csv")}
    assert all(reason in (None, rows[f"{name}.png"]["reason"]) for name, (_, reason) in SPOILED.items())
    good = rows.pop("plain/good.png")
    assert (good["folder"], good["flagged"], good["unfamiliar"], good["reason"]) == ("plain", "True", "False", "")
    assert {(row["unfamiliar"], row["flagged"] == "False") for row in rows.values()} == {("True", False)}
    folders = [(row["folder"], row["images"], row["unfamiliar"]) for row in rows_of(tmp_path / "out/folders.csv")]
    assert folders == [(".", "4", "4"), ("plain", "1", "0")]


def test_a_change_is_named_although_the_training_images_vary_more_than_that(config, tmp_path):
    def exposed(seed):
        return (blobs(seed)[0] * np.random.default_rng(seed).uniform(0.2, 0.75)).astype(np.uint8)

    for seed in range(40):
        save(tmp_path / f"images/{seed}.png", exposed(seed))
        save(tmp_path / f"masks/{seed}.png", blobs(seed)[1])
    summary = summarise(read_catalog(tmp_path, DataOptions()).samples, config)

    def reasons(summary, offset):
        familiarity = Familiarity(config.replace(training=summary))
        return [familiarity.inspect(ArrayRaster(exposed(seed) + offset)).unfamiliar for seed in range(100, 120)]

    assert (reasons(summary, 0), reasons(summary, 50)) == ([""] * 20, ["values"] * 20)


def test_a_detector_is_the_logistic_regression_that_scipy_finds():
    clean, corrupted = np.random.default_rng(0).normal([[[0]], [[0.4]]], 1, (2, 60, 30))
    points, signs = np.vstack([clean, corrupted]), np.repeat([-1, 1], 60)
    covariance = np.cov(points.T)
    covariance += np.diag(0.05 * covariance.diagonal() + 0.03**2)

    def loss(line):
        return np.logaddexp(0, -signs * (points @ line[1:] + line[0])).sum() + 0.05 * line[1:] @ covariance @ line[1:]

    found = fit_detector("blur", clean, corrupted)
    np.testing.assert_allclose([found.bias + 2, *found.weights], optimize.minimize(loss, np.zeros(31)).x, atol=2e-3)


def test_the_server_and_evaluate_name_them_too(trained, spoiled, tmp_path, capsys):
    predictor = open_model(trained[1], "cpu", ModelOptions()).predictor
    client = TestClient(make_app(Answerer(predictor), None), "http://127.0.0.1")
    maskwright.predict(trained[1], spoiled, out=tmp_path / "out", summary=True)
    for row in rows_of(tmp_path / "out/images.csv"):
        answer = client.post("/predict?output=json", files={"image": (spoiled / row["image"]).read_bytes()}).json()
        keys = "flagged", "class", "score", "confidence", "unfamiliar", "reason"
        assert ["" if answer[key] is None else str(answer[key]) for key in keys] == [row[key] for key in keys]

    shutil.copytree(trained[0] / "test", tmp_path / "data")
    image = tmp_path / "data/images/s2n1.png"
    save(image, np.array(Image.open(image)) // 4)
    assert maskwright.evaluate(trained[1], tmp_path / "data").unfamiliar == ("images/s2n1.png",)
    assert "unreliable on such inputs. [images/s2n1.png]" in capsys.readouterr().err


def test_a_model_stores_too_little_to_rebuild_an_image_and_an_old_one_says_nothing(trained, spoiled, tmp_path):
    stored = json.loads((trained[1] / "model/model.json").read_text())
    assert np.shape(stored["training"]["descriptions"]) == (6, 30)
    shutil.copytree(trained[1] / "model", tmp_path / "old")
    ModelConfig.in_folder(tmp_path / "old").replace(training=None).save(tmp_path / "old/model.json")
    assert not maskwright.predict(tmp_path / "old", spoiled, out=tmp_path / "out", summary=True).unfamiliar
    assert {row["unfamiliar"] for row in rows_of(tmp_path / "out/images.csv")} == {""}


def scene(seed, side=160):
    """Bright round fields in four bands, with the grain of a sensor."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((side, side), np.uint8)
    for place in np.ndindex(side // 40, side // 40):
        cv2.circle(labels, (40 * np.array(place) + rng.integers(16, 24, 2)).tolist(), int(rng.integers(8, 13)), 1, -1)
    return (900 + labels[..., None] * np.array([300, 500, 100, 900]) + rng.normal(0, 120, (side, side, 4))).astype(
        np.uint16
    ), labels


@shared_fixture
def at_two_metres(folder):
    pixels, labels = scene(0)
    save_tiff(folder / "data/images/site.tif", pixels, **UTM)
    save_tiff(folder / "data/masks/site.tif", labels, **UTM)
    return maskwright.train(folder / "data", out=folder / "run", model="tiny", steps=60, score=False).run


def predicted(run, tmp_path, pixels, metres=2, **options):
    place = UTM | {"transform": UTM["transform"] @ rasterio.Affine.scale(metres / 2)}
    image = save_tiff(tmp_path / "new.tif", pixels, **place if metres else {})
    result = maskwright.predict(run, image, out=tmp_path / "out", overwrite=True, **options)
    with rasterio.open(result.masks[0]) as file:
        return file.read(1), bool(result.unfamiliar)


def test_a_scene_with_an_offset_is_unfamiliar_and_another_like_the_first_is_not(at_two_metres, tmp_path):
    pixels, labels = scene(1)
    mask, is_unfamiliar = predicted(at_two_metres, tmp_path, pixels)
    assert ((mask == labels).mean() > 0.97, is_unfamiliar) == (True, False)
    assert predicted(at_two_metres, tmp_path, pixels + 1000)[1]


@pytest.mark.parametrize("zoom", [5, 0.5])
def test_a_scene_at_another_pixel_size_is_resampled_if_it_states_that(at_two_metres, tmp_path, capsys, zoom):
    pixels, labels = (cv2.resize(one, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST) for one in scene(1))
    mask, _ = predicted(at_two_metres, tmp_path, pixels, 2 / zoom, objects=True)
    assert (mask == labels).mean() > 0.96
    assert rows_of(tmp_path / "out/counts.csv")[0]["count"] == "16"
    assert "resampled" in capsys.readouterr().err


def test_an_enlarged_scene_that_states_no_size_is_unfamiliar(at_two_metres, tmp_path):
    assert predicted(at_two_metres, tmp_path, cv2.resize(scene(1)[0], None, fx=4, fy=4), metres=0)[1]


@pytest.mark.parametrize(("value", "rows", "columns"), [(0, 90, 90), (65535, 90, 90), (0, 1, 160), (0, 160, 2)])
def test_a_constant_margin_gets_no_class_and_no_area(at_two_metres, tmp_path, capsys, value, rows, columns):
    pixels, labels = scene(1)
    is_margin = np.add.outer(np.arange(160) / rows, np.arange(160) / columns) < 1
    pixels[is_margin] = value
    mask, is_unfamiliar = predicted(at_two_metres, tmp_path, pixels, areas=True)
    assert ((mask == 255) == is_margin).all()
    assert (mask == labels)[~is_margin].mean() > 0.97
    assert sum(int(row["pixels"]) for row in rows_of(tmp_path / "out/areas.csv")) == (~is_margin).sum()
    assert ("margin" in capsys.readouterr().err, is_unfamiliar) == (True, False)


def test_a_frame_that_is_cut_short_never_passes_and_a_ragged_sky_is_no_margin(trained, tmp_path):
    cut, sky = blobs(77, classes=1)[0], blobs(77)[0]
    cut[25:] = 128
    sky[np.arange(48) < 5 + 9 * (np.arange(40)[:, None] % 2)] = 255
    save(tmp_path / "new/cut.png", cut)
    maskwright.predict(trained[1], tmp_path / "new", out=tmp_path / "out", summary=True)
    (row,) = rows_of(tmp_path / "out/images.csv")
    assert (row["unfamiliar"], row["flagged"] == "False") == ("True", False)
    assert maskwright.load(trained[1]).predict(sky, indices=True).min() == 0


def test_a_damaged_image_has_a_row_without_a_verdict_in_place_of_its_earlier_one(trained, tmp_path):
    _, second = (save(tmp_path / f"new/{seed}.png", blobs(seed)[0]) for seed in range(2))
    maskwright.predict(trained[1], tmp_path / "new", out=tmp_path / "out", summary=True)
    second.write_bytes(second.read_bytes()[:200])
    with pytest.raises(maskwright.MaskwrightError, match="could not be predicted"):
        maskwright.predict(trained[1], tmp_path / "new", out=tmp_path / "out", summary=True)
    sound, damaged = rows_of(tmp_path / "out/images.csv")
    assert sound["confidence"]
    assert (damaged["image"], damaged["flagged"], damaged["score"], damaged["reason"]) == ("1.png", "", "", "error")
    assert rows_of(tmp_path / "out/folders.csv")[0]["images"] == "2"


def test_a_margin_that_training_showed_keeps_its_class(tmp_path):
    for seed in range(3):
        image, labels = blobs(seed)
        image[:, :8] = 0
        save(tmp_path / "data/images" / f"{seed}.png", image)
        save(tmp_path / "data/masks" / f"{seed}.png", labels)
    run = maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=1, score=False)
    assert maskwright.load(run).predict(image, indices=True).min() == 0


@pytest.mark.parametrize(("labelled", "learned"), [(160, (0,)), (10, ())])
def test_a_margin_of_a_scene_is_not_learned_from_sparse_labels(at_two_metres, tmp_path, labelled, learned):
    pixels, labels = scene(0)
    pixels[:, :10], labels[:-labelled] = 0, 255
    labels[-1, -1] = 1
    save_tiff(tmp_path / "images/site.tif", pixels, **UTM)
    save_tiff(tmp_path / "masks/site.tif", labels, **UTM)
    samples = read_catalog(tmp_path, DataOptions(ignore=("255",))).samples
    assert summarise(samples, ModelConfig.in_folder(at_two_metres / "model")).margins == learned


@given(st.integers(0, 1 << 30))
def test_a_margin_is_the_runs_from_either_side(seed):
    rng = np.random.default_rng(seed)
    pixels = (rng.random((rng.integers(1, 9), rng.integers(1, 9), 2)) < 0.2).astype(np.uint8)
    image, is_zero = ArrayRaster(pixels), ~pixels.any(2)
    expected = np.minimum.accumulate(is_zero, 1) | np.minimum.accumulate(is_zero[:, ::-1], 1)[:, ::-1]
    margin = find_margin(image.read, image, 0)
    assert margin.fraction == pytest.approx(expected.mean())
    np.testing.assert_array_equal(np.isnan(margin.hiding(image.read)(image.whole))[..., 0], expected)


@pytest.mark.parametrize("zoom", [0.11, 0.6, 1.7, 4])
def test_resampling_there_and_back_keeps_every_place(config, zoom):
    """A ramp is what interpolation and averaging both leave as it is, but at the edges."""
    ramps = np.moveaxis(np.indices((230, 190), np.float32), 0, 2)
    grid = Zoomed(lambda window: ramps[window.slices], ramps.shape, zoom)
    small_tiles = config.replace(model=config.model.replace(tile=16, overlap=2))
    back = np.full(ramps.shape, np.nan)
    for window, outputs in grid.on_own_grid(lambda window: np.moveaxis(grid.read(window), 2, 0), small_tiles):
        assert np.isnan(back[window.slices]).all()
        back[window.slices] = np.moveaxis(outputs, 0, 2)
    np.testing.assert_allclose(back[15:-15, 15:-15], ramps[15:-15, 15:-15], atol=1e-2)
    if zoom > 1:
        expected = ndimage.zoom(
            ramps, (*np.divide(grid.size, ramps.shape[:2]), 1), order=1, mode="nearest", grid_mode=True
        )
        np.testing.assert_allclose(grid.read(Window(0, 0, *grid.size)), expected, atol=1e-3)
