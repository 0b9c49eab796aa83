"""Scoring data that is numbered, saved, split or placed otherwise than the run's own."""

import shutil

import cv2
import numpy as np
import pytest
import rasterio
from helpers import COLORS, UTM, blob_set, blobs, cli, noise, save, save_tiff, stripes, write

import maskwright
from maskwright import MaskwrightError, kit


@pytest.mark.parametrize(
    ("values", "text"),
    [((0, 7, 3), "7 -> 3\n3 -> 7"), ((0, 1, 2), "1 -> 3\n2 -> 7"), ((9, 3, 7), "value,name,to\n9,soil,0\n3,,\n7,,")],
)
def test_a_class_file_renumbers_other_data(trained, tmp_path, values, text):
    alike = maskwright.evaluate(trained[1], blob_set(tmp_path / "alike", 2, seed=9, values=(0, 3, 7)))
    other, moves = blob_set(tmp_path / "other", 2, seed=9, values=values), write(tmp_path / "moves.txt", text)
    assert maskwright.evaluate(trained[1], other, classes=moves).confusion == alike.confusion


def test_a_class_file_ignores_values_and_cannot_invent_a_class(trained, tmp_path):
    data = blob_set(tmp_path / "other", 2, seed=9, values=(0, 3, 7))
    scores = maskwright.evaluate(trained[1], data, classes=write(tmp_path / "a.txt", "3 -> ignore"))
    assert [item.pixels > 0 for item in scores.classes] == [True, False, True]
    with pytest.raises(MaskwrightError, match="no known class: 5"):
        maskwright.evaluate(trained[1], data, classes=write(tmp_path / "b.txt", "3 -> 5"))


@pytest.mark.slow
@pytest.mark.parametrize("text", ["1 -> 2\n2 -> 1", "value,name,to\n0,ground,\n1,car,vehicle\n2,bus,vehicle"])
def test_the_runs_own_class_file_is_applied_once(tmp_path, text):
    data, moves = blob_set(tmp_path / "data", 2), write(tmp_path / "moves.txt", text)
    run = maskwright.train(data, out=tmp_path / "run", model="tiny", steps=1, classes=moves, set={"validations": 0})
    expected = [item.pixels for item in maskwright.check(data, classes=moves).classes]
    for folder, flags in ((data, {}), (shutil.copytree(data, tmp_path / "copy"), {"classes": moves})):
        assert [item.pixels for item in maskwright.evaluate(run, folder, **flags).classes] == expected


def test_a_model_of_soft_masks_does_not_take_clean_ones_for_noise(tmp_path):
    for index in range(2):
        image, labels = blobs(index, classes=2)
        for name, mask in (("soft", cv2.GaussianBlur(labels * 255, (3, 3), 0.7)), ("clean", labels)):
            save(tmp_path / name / "images" / f"{index}.png", image)
            save(tmp_path / name / "masks" / f"{index}.png", mask)
    run = maskwright.train(tmp_path / "soft", out=tmp_path / "run", model="tiny", steps=1, score=False)
    assert [item.value for item in maskwright.evaluate(run).classes] == [0, 255]
    clean = maskwright.check(tmp_path / "clean").classes
    assert [item.pixels for item in maskwright.evaluate(run, tmp_path / "clean").classes] == [c.pixels for c in clean]


def test_palettes_that_number_the_colours_otherwise_are_named(tmp_path, capsys):
    for name, palette in (("own", COLORS), ("other", COLORS[[0, 2, 1]])):
        save(tmp_path / name / "images" / "a.png", noise())
        save(tmp_path / name / "masks" / "a.png", stripes(), palette)
    maskwright.train(tmp_path / "own", out=tmp_path / "run", model="tiny", steps=1, score=False)
    said = [cli(capsys, "evaluate", tmp_path / "run", tmp_path / name)[2] for name in ("own", "other")]
    assert ["number the classes differently" in text for text in said] == [False, True]


@pytest.mark.parametrize("split", ["val", "test"])
def test_score_takes_the_whole_of_a_lone_split(tmp_path, split):
    masks = shutil.copytree(blob_set(tmp_path / "data" / split, 6) / "masks", tmp_path / "predicted")
    for asked in (split, "all"):
        assert maskwright.score(masks, tmp_path / "data", split=asked).images == 6


def test_a_finished_run_follows_its_data_and_misses_a_lost_image(tmp_path):
    data = blob_set(tmp_path / "data", 12)
    run = maskwright.train(data, out=tmp_path / "run", model="tiny", steps=2, bands="3,1", loss=kit.focal_loss)
    moved = data.rename(tmp_path / "moved")
    with pytest.raises(MaskwrightError, match="resume RUN DATA"):
        maskwright.evaluate(run)
    maskwright.resume(run, moved)
    assert maskwright.evaluate(run, bands="3,1") == run.scores
    with pytest.raises(MaskwrightError, match="--bands cannot be changed"):
        maskwright.evaluate(run, bands="1,3")
    lost = (tmp_path / "run" / "scores.csv").read_text().splitlines()[1].split(",")[0]
    for name in (lost, lost.replace("images", "masks")):
        (moved / name).unlink()
    with pytest.raises(MaskwrightError, match="are gone"):
        maskwright.evaluate(run, split="validation")


def test_a_mask_file_beside_an_image_is_never_served_stale(trained, tmp_path):
    image = save_tiff(tmp_path / "data" / "images" / "a.tif", noise(), **UTM)
    save(tmp_path / "data" / "masks" / "a.png", stripes())
    assert maskwright.check(tmp_path / "data").ignored_pixels == 0
    maskwright.predict(trained[1], image, out=tmp_path / "out")
    before = image.read_bytes()
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(image, "r+") as file:
        file.write_mask(np.tile(np.arange(32) >= 2, (32, 1)))
    image.write_bytes(before)
    assert maskwright.check(tmp_path / "data").ignored_pixels == 64
    assert maskwright.predict(trained[1], image, out=tmp_path / "out").skipped == 0
