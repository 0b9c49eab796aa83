"""The live prediction, the suggested spot, and how images are shown."""

import io
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from helpers import blobs, save, save_tiff
from paint_client import outline_of
from PIL import Image

import maskwright
from maskwright import MaskwrightError
from maskwright.apps.paint import live_model
from maskwright.apps.paint.features import FeatureCache
from maskwright.apps.paint.gallery import key_of
from maskwright.apps.paint.ink import Ink
from maskwright.apps.paint.live_model import LiveModel
from maskwright.apps.paint.store import new_fill
from maskwright.schema.painting import Patch
from maskwright.schema.window import Window


@pytest.fixture(autouse=True)
def quick_encoder(monkeypatch):
    """Like a transformer's, its tokens depend on all of the tile. Its tiles are small."""

    def tokens(pixels):
        colors = cv2.resize(pixels / 64, None, fx=1 / 7, fy=1 / 7, interpolation=cv2.INTER_AREA)
        return torch.tensor(colors - 0.3 * colors.mean((0, 1))).half()

    monkeypatch.setattr(FeatureCache, "_feature_store", SimpleNamespace(tokens=tokens))
    monkeypatch.setattr("maskwright.apps.paint.features.tile_tokens_for_strokes", lambda *_: 7)


def ramp(folder, size=(150, 200)):
    rows, columns = np.indices(size)
    levels = (20 + 200 * (rows + columns) / sum(size)).astype(np.uint8)
    return save(folder / "a.png", np.dstack([levels, 255 - levels, levels])).parent


def shown(client):
    """The overlay's planes, put together."""
    image = client.ask("GET /image")
    planes = np.zeros((3, image["height"], image["width"]), int)
    for tile, window in enumerate(image["tiles"]):
        planes[:, *Window(*window).slices] = client.raster("GET /overlay", tile=tile)
    return planes


def model_of(client):
    return LiveModel(client.store, Ink(client.store, client.gallery), FeatureCache(client.gallery, "cpu"), None)


def label(client, numbers, origin):
    client.store.add(client.image, new_fill(), [Patch.of(numbers, Window(0, 0, *numbers.shape))], origin)


@pytest.mark.parametrize("scale", [1, 0.5])
def test_tiles_leave_no_seam_in_what_is_shown_or_accepted(start, tmp_path, monkeypatch, scale):
    monkeypatch.setattr("maskwright.apps.paint.features.scale_for_strokes", lambda *_, **__: 2 * scale**2)
    client = start(ramp(tmp_path / "ramp", (150, 200) if scale == 1 else (600, 800)), classes=2)
    size = client.gallery.size(client.image)
    client.stroke(1, (5, 5), (25, 5))
    client.stroke(2, (size.width - 5, size.height - 5), (size.width - 25, size.height - 5))
    model, features = model_of(client), FeatureCache(client.gallery, "cpu")
    model.classifier()
    pieces = {piece.position: model._blended(piece).logits.diff(dim=0)[0] for piece in features.pieces(client.image)}
    rows, columns = map(len, features.axes(client.image))
    margins = np.block([[pieces[row, column].numpy() for column in range(columns)] for row in range(rows)])
    for dim, axis in enumerate(features.axes(client.image)):
        steps = np.abs(np.diff(margins, axis=dim)).mean(1 - dim)
        assert len(axis) > 2
        for border in (*axis.starts[1:], *np.add(axis.starts[:-1], axis.size)):
            at = round(border * scale) - 1
            assert steps[at - 1 : at + 2].max() < 2 * steps[[at - 3, at + 3]].max()
    if scale == 1:
        accepted = np.zeros(size, int)
        for patch in model.prediction(client.image, size.whole):
            accepted[patch.window.slices] = patch.unpacked()
        np.testing.assert_array_equal(accepted, shown(client)[0])


def test_each_spot_is_new_and_shown_as_unsure(start, tmp_path):
    client = start(ramp(tmp_path / "ramp"), classes=2)
    client.stroke(1, (5, 5), (25, 5))
    client.stroke(2, (195, 145), (175, 145))
    uncertainty = shown(client)[1]
    spots = {(int(spot["y"]), int(spot["x"])) for spot in (client.ask("POST /spot") for _ in range(3))}
    assert len(spots) == 3
    assert min(uncertainty[spot] for spot in spots) >= 63


def test_where_all_has_a_label_the_spot_is_a_wrong_one_or_there_is_none(start, tmp_path):
    pixels, labels = blobs(0, (70, 80))
    client = start(save(tmp_path / "one/a.png", pixels).parent)
    label(client, labels + 1, "file")
    assert "nothing to paint" in client.ask("POST /spot")["detail"]
    labels[55:62, 66:73] = 1
    label(client, labels + 1, "file")
    spot = client.ask("POST /spot")
    assert "disagrees" in spot["said"]
    assert shown(client)[2, int(spot["y"]), int(spot["x"])]
    assert np.hypot(spot["y"] - 58, spot["x"] - 69) < 10


def test_a_run_to_start_from_suggests_a_spot_before_any_stroke(start, trained, tmp_path):
    between = np.linspace([200, 40, 40], [40, 40, 200], 70).astype(np.uint8)
    images = save(tmp_path / "mixed/a.png", np.tile(between, (60, 1, 1))).parent
    client = start(images, classes=0, predictor=maskwright.load(trained[1])._predictor)
    spot = client.ask("POST /spot")
    assert shown(client)[1, int(spot["y"]), int(spot["x"])] >= 63


def test_a_run_with_other_bands_is_refused_before_anything_is_written(trained, tmp_path):
    save_tiff(tmp_path / "deep/a.tif", np.ones((30, 30, 5), np.uint16))
    with pytest.raises(MaskwrightError, match=r"--init cannot read these images.*5 bands of uint16"):
        maskwright.paint(tmp_path / "deep", out=tmp_path / "out", init=trained[1])
    assert not (tmp_path / "out").exists()


def test_clicked_labels_count_as_the_users_own(start, monkeypatch):
    monkeypatch.setattr(live_model, "_MAX_TILES_OF_MASKS", 0)
    client = start()
    label(client, blobs(0, (60, 72))[1] + 1, "click")
    client.image = key_of("b.png")
    assert (shown(client)[0] - 1 == blobs(1, (60, 72))[1]).mean() > 0.9


def test_the_rim_of_an_outline_teaches_the_background_unless_it_could_be_another_class(start):
    client, truth = start(classes=2), blobs(0, (60, 72))[1] == 1
    client.act("outline", number=2, patch=outline_of(truth))
    assert not client.ask("GET /overlay", tile=0)
    client.act("class", number=1, name="background")
    assert (shown(client)[0] == 1).any()
    assert not client.ink()[~truth].any()
    client.act("new-class")
    assert not client.ask("GET /overlay", tile=0)


def square(client, **display):
    return np.array(Image.open(io.BytesIO(client.ask("GET /square", level=0, row=0, column=0, display=display))))


@pytest.mark.parametrize("middle", [100, 12000], ids=["water", "clouds"])
def test_the_land_of_a_scene_shows_whatever_lies_in_its_middle(start, tmp_path, middle):
    scene = np.random.default_rng(0).integers(800, 2000, (2100, 2100), np.uint16)
    scene[520:1580, 520:1580] = middle
    land = square(start(save_tiff(tmp_path / "scene/a.tif", scene).parent, classes=0))
    assert 40 < np.median(land) < 215
    assert land.std() > 15


def test_contrast_can_come_from_the_view_and_bands_have_the_files_names(start, tmp_path):
    scene = np.random.default_rng(0).integers(100, 120, (60, 80, 2), np.uint16)
    scene[:, 40:] += 9000
    client = start(save_tiff(tmp_path / "scene/a.tif", scene, names=("VV", None)).parent, classes=0)
    assert client.ask("GET /image")["bands"] == ["VV", "Band 2"]
    assert np.ptp(square(client)[:, :40]) < 20 < 240 < np.ptp(square(client, stretch_to=[0, 0, 60, 40])[:, :40])
