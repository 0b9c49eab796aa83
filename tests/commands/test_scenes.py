"""What `predict` writes for scenes with a place on the map, and beside the masks."""

import csv
import json

import numpy as np
import pytest
import rasterio
import torch
from helpers import UTM, blob_set, blobs, cli, save, save_tiff, write
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.features import rasterize
from rasterio.warp import transform_geom

import maskwright
from maskwright import MaskwrightError
from maskwright.prediction.model import Predictor
from maskwright.rasters.measuring import AreaCounter
from maskwright.rasters.raster import Geo, Raster, open_raster
from maskwright.rasters.writing import write_mask
from maskwright.schema.card import Card
from maskwright.schema.window import Window
from maskwright.support.prefetch import prefetch

TURNED = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0.3, 500000, 0.2, -3, 5000000)}
EXTRAS = ["--confidence", "--overlays", "--polygons", "--areas"]


@pytest.fixture
def card(trained):
    return Card.load(trained[1] / "model" / "model.json")


def test_masks_keep_their_place_and_no_data_is_no_class(trained, tmp_path):
    image = blobs(1, (65, 97))[0].clip(min=1)
    image[:4] = 0
    points = [GroundControlPoint(row, column, 10 + column, 50 - row) for row, column in ((0, 0), (60, 0), (0, 90))]
    save_tiff(tmp_path / "in" / "tiff.tif", image, nodata=0, **TURNED)
    save_tiff(tmp_path / "in" / "points.tif", image, gcps=points, crs="EPSG:4326")
    save(tmp_path / "in" / "plain.jpg", image)
    with rasterio.open(tmp_path / "in" / "jp2.jp2", "w", "JP2OpenJPEG", 97, 65, 3, dtype="uint8", **TURNED) as file:
        file.write(image.transpose(2, 0, 1))
    masks = maskwright.predict(trained[1], tmp_path / "in", out=tmp_path / "out").masks
    assert [path.name for path in masks] == ["jp2.tif", "plain.png", "points.tif", "tiff.tif"]
    with rasterio.open(masks[2]) as file:
        assert [(p.row, p.x) for p in file.gcps[0]] == [(p.row, p.x) for p in points]
    for path in (masks[0], masks[3]):
        with rasterio.open(path) as file:
            assert (file.shape, file.crs, file.transform.almost_equals(TURNED["transform"])) == (
                (65, 97),
                TURNED["crs"],
                True,
            )
            assert (file.profile["tiled"], file.compression.name, file.colormap(1)[3] != file.colormap(1)[7]) == (
                True,
                "deflate",
                True,
            )
            values, nodata = file.read(1), file.nodata
    assert nodata not in (0, 3, 7)
    assert ((values[:4] == nodata).all(), set(np.unique(values[4:]))) == (True, {0, 3, 7})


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
    assert [(row["image"], int(row["pixels"]), float(row["square_metres"])) for row in rows] == [
        ("'=1+1.tif", (mask == value).sum(), 4.0 * (mask == value).sum()) for value in (0, 3, 7)
    ]
    overlay = np.array(Image.open(out / "overlays" / "=1+1.jpg"), int)
    assert np.abs(overlay - image)[mask == 0].mean() < 15 < np.abs(overlay - image)[mask == 3].mean()
    truth = save_tiff(tmp_path / "truth" / scene.name, np.array([0, 3, 7], np.uint8)[labels], **UTM)
    assert maskwright.score(out, truth.parent).accuracy == (mask == np.array([0, 3, 7])[labels]).mean()


@pytest.mark.parametrize(
    ("crs", "transform", "square_metres"),
    [
        ("EPSG:4326", rasterio.Affine(3.6, 0, -180, 0, -1.8, 90), 510.0656e12),  # The whole of the WGS 84 ellipsoid.
        ("EPSG:3857", rasterio.Affine(10, 0, 0, 0, -10, 8399737.9), 1e6 / 4),  # At 60 degrees, lengths are doubled.
        ("EPSG:2263", rasterio.Affine(10, 0, 1e6, 0, -10, 2e5), 1e6 * 0.3048006**2),  # In feet.
    ],
)
def test_areas_are_those_on_the_ground(card, tmp_path, crs, transform, square_metres):
    with open_raster(
        save_tiff(tmp_path / "a.tif", np.zeros((100, 100), np.uint8), crs=crs, transform=transform)
    ) as mask:
        counter = AreaCounter(mask, len(card.classes))
        counter.add(mask.whole, np.zeros((100, 100), np.int16))
        assert counter.areas().square_metres.tolist() == [pytest.approx(square_metres, rel=0.005), 0, 0]


def blank_scene(side):
    scene = Raster()
    scene.height, scene.width, scene.geo = side, side, Geo(**UTM)
    return scene


def test_a_huge_mask_is_a_bigtiff(card, tmp_path):
    write_mask(
        tmp_path / "a.tif",
        [(Window(69990, 69990, 10, 10), np.ones((10, 10), np.int16))],
        blank_scene(70000),
        card.classes,
    )
    with rasterio.open(tmp_path / "a.tif") as file:
        assert (file.read(window=((69990, 70000), (69990, 70000))) == 3).all()
    assert (tmp_path / "a.tif").read_bytes()[:4] == b"II+\0"


def test_a_write_that_fails_on_closing_leaves_nothing(card, tmp_path):
    resource = pytest.importorskip("resource")
    limits, strip = resource.getrlimit(resource.RLIMIT_FSIZE), np.random.default_rng(0).integers(3, size=(1500, 1500))
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written whole"):
            write_mask(tmp_path / "a.tif", [(Window(0, 0, 1500, 1500), strip)], blank_scene(1500), card.classes)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_scene_that_breaks_halfway_and_wrong_bands_are_named_and_the_rest_is_done(trained, tmp_path, capsys):
    image = blobs(1, (64, 64))[0]
    cut = save_tiff(tmp_path / "in" / "a.tif", np.tile(image, (20, 1, 1)), **UTM)
    cut.write_bytes(cut.read_bytes()[:200_000])
    save_tiff(tmp_path / "in" / "b.tif", image[..., :2])
    save_tiff(tmp_path / "in" / "c.tif", image.astype(np.uint16))
    save(tmp_path / "in" / "d.png", image)
    code, result, said = cli(capsys, "predict", trained[1], tmp_path / "in", "--out", tmp_path / "out", *EXTRAS)
    causes = {"a.tif": "is damaged", "b.tif": "has 2 bands", "c.tif": "holds uint16"}
    for (name, cause), problem in zip(causes.items(), result["problems"], strict=True):
        assert (problem["files"][0].endswith(name), cause in problem["message"], name in said) == (True, True, True)
    written = {path.stem for path in (tmp_path / "out").rglob("*.*") if not path.name.startswith(".maskwright")}
    assert (code, written) == (2, {"d", "areas"})


def test_other_peoples_files_beside_the_masks_are_kept(trained, tmp_path):
    for name, option in (("areas.csv", "areas"), ("overlays/mine.jpg", "overlays")):
        write(tmp_path / name, "mine")
        with pytest.raises(MaskwrightError, match="another --out"):
            maskwright.predict(trained[1], trained[0] / "test" / "images", out=tmp_path, **{option: True})


def test_flips_average_out_a_bias_and_are_refused_for_a_model_that_knows_left_from_right(card):
    def leaning(pixels):
        return (
            torch.tensor(pixels).permute(2, 0, 1)
            + torch.linspace(-99, 99, pixels.shape[1]) * torch.eye(3)[0, :, None, None]
        )

    pixels = np.random.default_rng(0).random((8, 9, 3), np.float32)
    (part,) = Predictor(card.replace(turn=True), leaning, tta=True).blend(lambda _: pixels, (8, 9))
    np.testing.assert_array_equal(part.indices(), pixels.argmax(2))
    with pytest.raises(MaskwrightError, match="without flips"):
        Predictor(card.replace(mirror=False, turn=False), leaning, tta=True)


def test_deep_images_get_one_mask_from_a_file_and_from_an_array(tmp_path):
    for path in list((blob_set(tmp_path / "data", 3) / "images").iterdir()):
        image = np.array(Image.open(path)).astype(np.uint16) * 40
        path.unlink()
        path = save_tiff(path.with_suffix(".tif"), image)
    model = maskwright.load(
        maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=30, score=False)
    )
    np.testing.assert_array_equal(model.predict(path), model.predict(image))
    assert len(np.unique(model.predict(image))) == 3


def test_work_done_ahead_keeps_its_order_and_its_errors():
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(prefetch(6 // number for number in (1, 2, 3, 0)))
    assert found == [6, 3, 2]


def test_a_mask_band_is_no_data_and_odd_places_survive(trained, tmp_path):
    image, pole = blobs(1, (64, 64))[0], "+proj=ob_tran +o_proj=longlat +o_lat_p=40 +lon_0=10 +datum=WGS84"
    with rasterio.open(save_tiff(tmp_path / "in" / "a.tif", image, **UTM), "r+") as file:
        file.write_mask(np.arange(64 * 64).reshape(64, 64) < 1000)
    save_tiff(tmp_path / "in" / "b.tif", image, crs=pole, transform=rasterio.Affine(0.1, 0, 0, 0, -0.1, 5))
    save_tiff(tmp_path / "in" / "c.tif", image, crs="IAU_2015:49910", transform=UTM["transform"])  # On Mars.
    masks = maskwright.predict(trained[1], tmp_path / "in", out=tmp_path / "out", areas=True).masks
    with rasterio.open(masks[0]) as first, rasterio.open(masks[1]) as second:
        assert (first.read(1, masked=True).count(), "ob_tran" in second.crs.to_wkt()) == (1000, True)
    assert (tmp_path / "out" / "areas.csv").read_text().splitlines()[-1].endswith(",")


def test_nothing_stale_is_left_beside_a_new_mask_and_another_images_mask_is_kept(trained, tmp_path):
    scene, out = save_tiff(tmp_path / "in" / "a.tif", blobs(1)[0], **UTM), tmp_path / "in" / "out"
    maskwright.predict(trained[1], scene, out=out, polygons=True)
    before, pyramids = (out / "polygons" / "a.geojson").read_text(), write(out / "a.tif.ovr", "old")
    maskwright.predict(trained[1], save_tiff(scene, blobs(2)[0], **UTM), out=out)
    assert ((out / "polygons" / "a.geojson").read_text() != before, pyramids.exists()) == (True, False)
    with pytest.raises(MaskwrightError, match="belongs to another image"):
        maskwright.predict(trained[1], save_tiff(tmp_path / "other" / "a.tif", blobs(3)[0], **UTM), out=out)
    assert len(maskwright.predict(trained[1], scene.parent, out=tmp_path / "second").masks) == 1


def test_no_band_of_a_class_colour_is_taken_for_no_data(tmp_path):
    colors = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 254]], np.uint8)
    for kind, array in zip(("images", "masks"), (blobs(0)[0], colors[blobs(0)[1]]), strict=True):
        save_tiff(tmp_path / "data" / kind / "a.tif", array, **UTM)
    maskwright.check(tmp_path / "data", write_masks=tmp_path / "out")
    with rasterio.open(tmp_path / "out" / "images" / "a.tif") as file:
        assert (file.nodata, file.read_masks().all()) == (253, True)
