"""What `predict` writes beside the masks."""

import csv
import json

import numpy as np
import pytest
import rasterio
import torch
from helpers import UTM, blobs, cli, save, save_tiff, write
from PIL import Image
from rasterio.features import rasterize
from rasterio.warp import transform_geom

import maskwright
from maskwright import MaskwrightError

EXTRAS = ["--confidence", "--overlays", "--polygons", "--areas"]


def test_extras_agree_with_the_mask_and_do_not_disturb_scoring(trained, tmp_path, capsys):
    image, labels = blobs(1, (40, 1100))
    out, scene = tmp_path / "out", save_tiff(tmp_path / "in" / "=1+1.tif", image, **UTM)
    assert cli(capsys, "predict", trained[1], scene, "--out", out)[0] == 0
    assert cli(capsys, "predict", trained[1], scene, "--out", out, *EXTRAS)[1]["skipped"] == 1
    with rasterio.open(out / scene.name) as file, rasterio.open(out / "confidence" / scene.name) as sure:
        mask, percent = file.read(1), sure.read(1)
    with torch.no_grad():
        chances = maskwright.load(trained[1]).module(torch.tensor(image).permute(2, 0, 1)[None])[0].softmax(0)
    assert np.abs(100 * chances.amax(0).numpy() - percent).mean() < 1
    features = json.loads((out / "polygons" / "=1+1.geojson").read_text())["features"]
    shapes = [(transform_geom("EPSG:4326", UTM["crs"], f["geometry"]), f["properties"]["value"]) for f in features]
    np.testing.assert_array_equal(rasterize(shapes, mask.shape, transform=UTM["transform"]), mask)
    rows = list(csv.DictReader((out / "areas.csv").read_text().splitlines()))
    for row, value in zip(rows, (0, 3, 7), strict=True):
        assert row["image"] == "'=1+1.tif"
        assert int(row["pixels"]) == (mask == value).sum()
        assert float(row["square_metres"]) == 4.0 * (mask == value).sum()
    overlay = np.array(Image.open(out / "overlays" / "=1+1.jpg"), int)
    assert min(np.abs(overlay - image)[mask == value].mean() for value in (0, 3, 7)) > 15
    truth = save_tiff(tmp_path / "truth" / scene.name, np.array([0, 3, 7], np.uint8)[labels], **UTM)
    assert maskwright.score(out, truth.parent).accuracy == (mask == np.array([0, 3, 7])[labels]).mean()


def test_a_scene_that_breaks_halfway_and_wrong_bands_are_named_and_the_rest_is_done(trained, tmp_path, capsys):
    image = blobs(1, (64, 64))[0]
    cut = save_tiff(tmp_path / "in" / "a.tif", np.tile(image, (20, 1, 1)), **UTM)
    cut.write_bytes(cut.read_bytes()[:200_000])
    save_tiff(tmp_path / "in" / "b.tif", image[..., :2])
    save_tiff(tmp_path / "in" / "c.tif", image.astype(np.uint16))
    save(tmp_path / "in" / "d.png", image)
    code, result, said = cli(capsys, "predict", trained[1], tmp_path / "in", "--out", tmp_path / "out", *EXTRAS)
    causes = {"a.tif": "is damaged", "b.tif": "has 2 bands", "c.tif": "contains uint16"}
    for (name, cause), problem in zip(causes.items(), result["problems"], strict=True):
        assert problem["files"][0].endswith(name)
        assert cause in problem["message"]
        assert name in said
    written = {path.stem for path in (tmp_path / "out").rglob("*.*") if not path.name.startswith(".maskwright")}
    assert code == 2
    assert written == {"d", "areas"}


def test_other_peoples_files_beside_the_masks_are_kept(trained, tmp_path):
    for name, option in (("areas.csv", "areas"), ("overlays/mine.jpg", "overlays")):
        write(tmp_path / name, "mine")
        with pytest.raises(MaskwrightError, match="another --out"):
            maskwright.predict(trained[1], trained[0] / "test" / "images", out=tmp_path, **{option: True})


def test_nothing_stale_is_left_beside_a_new_mask_and_another_images_mask_is_kept(trained, tmp_path):
    scene, out = save_tiff(tmp_path / "in" / "a.tif", blobs(1)[0], **UTM), tmp_path / "in" / "out"
    maskwright.predict(trained[1], scene, out=out, polygons=True)
    before, pyramids = (out / "polygons" / "a.geojson").read_text(), write(out / "a.tif.ovr", "old")
    maskwright.predict(trained[1], save_tiff(scene, blobs(2)[0], **UTM), out=out)
    assert (out / "polygons" / "a.geojson").read_text() != before
    assert not pyramids.exists()
    with pytest.raises(MaskwrightError, match="belongs to another image"):
        maskwright.predict(trained[1], save_tiff(tmp_path / "other" / "a.tif", blobs(3)[0], **UTM), out=out)
    assert len(maskwright.predict(trained[1], scene.parent, out=tmp_path / "second").masks) == 1
