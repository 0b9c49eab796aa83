"""The Click tool's routes, and SAM behind them."""

import threading
import time

import cv2
import numpy as np
import pytest
import torch
from helpers import save, save_tiff
from rasterio.features import rasterize

from maskwright.apps.paint import clicks
from maskwright.models import hub, sam
from maskwright.models.sam import Sam
from maskwright.schema.painting import Patch
from maskwright.schema.window import Window

WHOLE = [0, 0, 60, 72]
CPU = torch.device("cpu")


class Bright:
    """In SAM's place: the object is whatever is bright. It records its calls, and encodes only while `going` is set."""

    def __init__(self):
        self.encoded, self.decoded, self.going = [], [], threading.Event()
        self.going.set()

    def encode(self, rgb, _):
        self.encoded.append(rgb.shape[:2])
        self.going.wait(30)
        return cv2.resize(rgb[..., 0], (256, 256), interpolation=cv2.INTER_LINEAR).astype(np.float32) - 127.5

    def decode(self, logits, points, last):
        self.decoded.append((points, last is not None))
        return logits


@pytest.fixture
def bright(monkeypatch):
    found = Bright()
    monkeypatch.setattr(Sam, "pretrained", lambda _: found)
    return found


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def outline(client, window=WHOLE, **prompt):
    def answer():
        found = client.ask("POST /click/outline", window=window, **prompt)
        return found != {"ready": False} and found

    return until(answer)


def mask_of(answer, size):
    patch, mask = Patch(**answer["patch"]), np.zeros(size, bool)
    mask[patch.window.slices] = patch.unpacked()
    return mask


def frame(start, tmp_path):
    """A bright frame with a pinhole, and a speck beside it."""
    wanted = np.zeros((120, 200), bool)
    wanted[30:90, 70:150] = True
    wanted[50:70, 90:120] = False
    shown = wanted.copy()
    shown[35:38, 75:78], shown[100:103, 160:163] = False, True
    save(tmp_path / "frame" / "a.png", shown.astype(np.uint8) * 255)
    return start(tmp_path / "frame"), wanted


@pytest.mark.parametrize("window", [[0, 0, 120, 200], [21, 55, 90, 131]])
def test_an_outline_lies_on_the_objects_pixels_without_specks(start, tmp_path, bright, window):
    client, wanted = frame(start, tmp_path)
    answer = outline(client, window, points=[[80, 60, 1]])
    np.testing.assert_array_equal(mask_of(answer, wanted.shape), wanted)
    drawn = rasterize([{"type": "Polygon", "coordinates": answer["rings"]}], wanted.shape)
    np.testing.assert_array_equal(drawn, wanted)


def test_a_speck_or_a_hole_that_was_clicked_on_stays(start, tmp_path, bright):
    client, wanted = frame(start, tmp_path)
    answer = outline(client, [0, 0, 120, 200], points=[[80, 60, 1], [161.5, 101.5, 1], [76.5, 36.5, 0]])
    assert mask_of(answer, wanted.shape)[[101, 36], [161, 76]].tolist() == [True, False]


def test_it_sees_the_chosen_bands_of_a_deep_image(start, tmp_path, bright):
    pixels = np.full((60, 72, 5), 300, np.uint16)
    pixels[10:30, 20:50, 4] = 9000
    save_tiff(tmp_path / "deep" / "a.tif", pixels)
    client = start(tmp_path / "deep")
    assert outline(client, points=[[30, 20, 1]]) == {"ready": True, "patch": None, "rings": []}
    assert outline(client, points=[[30, 20, 1]], display={"bands": [4, 4, 4]})["patch"]["window"] == [10, 20, 20, 30]


def test_each_click_is_decoded_once_and_corrects_the_last_mask(start, bright):
    client = start()
    for points in ([], [[36, 15, 0]], [[36, 15, 0]]):
        outline(client, [0, 0, 30, 72], points=points, box=[54, 90, 18, 15])
    corners = (0.25, 0.5, sam.TOP_LEFT), (0.75, 1, sam.BOTTOM_RIGHT)
    assert bright.decoded == [(corners, False), ((*corners, (0.5, 0.5, 0)), True)]


def test_painting_goes_on_while_the_latest_wish_is_encoded(start, bright):
    client = start()
    bright.going.clear()
    for height in (10, 20, 30):
        assert client.ask("POST /click/view", window=[0, 0, height, 72]) == {"ready": False}
        until(lambda: bright.encoded)
    client.stroke(1, (5, 5), (20, 5))
    assert client.ink()[5, 10] == 1
    bright.going.set()
    until(lambda: client.ask("POST /click/view", window=[0, 0, 30, 72])["ready"])
    assert client.ask("POST /click/view", window=[0, 0, 10, 72]) == {"ready": True}
    assert bright.encoded == [(10, 72), (30, 72)]


def test_what_cannot_be_outlined_is_refused(start, bright, monkeypatch):
    client, click = start(), [5, 5, 1]
    for prompt, cause in [
        ({}, "Click on an object first"),
        ({"points": [[5, 5, 0]]}, "Click on an object first"),
        ({"points": [click] * 33}, "at most 32 clicks"),
        ({"points": [click], "window": [10, 10, 20, 20]}, "outside the part in view"),
        ({"box": [80, 0, 90, 20]}, "outside the view"),
        ({"points": [click], "window": [0, 0, 61, 72]}, "outside the image"),
        ({"points": [click], "window": [0, 0, 0, 72]}, "outside the image"),
        ({"points": [click], "display": {"bands": [0, 1, 7]}}, "bands 1 to 3"),
    ]:
        assert cause in outline(client, **prompt)["detail"]
        assert client.status == 400
    monkeypatch.setattr(clicks, "MAX_VIEW_SIDE", 70)
    assert "Zoom in" in outline(client, points=[click])["detail"]


def test_without_the_extra_the_page_is_told_how_to_get_it(start, monkeypatch):
    monkeypatch.setattr(sam, "find_spec", lambda _: None)
    client = start()
    state = client.ask("GET /state")["click"]
    assert (state["status"], "[click]" in state["advice"]) == ("missing", True)
    assert client.ask("POST /click/view", window=WHOLE)["detail"] == state["advice"]


def test_without_the_weights_the_page_is_told_and_strokes_work(start, monkeypatch):
    import huggingface_hub

    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(sam, "import_from_extra", lambda *_: None)
    monkeypatch.setattr(hub, "cached_weights", lambda _: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    client = start()
    assert client.ask("GET /state")["click"]["status"] == "ready"
    assert "copy the Hugging Face cache" in outline(client, points=[[5, 5, 1]])["detail"]
    state = client.ask("GET /state")["click"]
    assert (state["status"], "--model" in state["advice"]) == ("missing", False)
    client.stroke(1, (5, 5), (20, 5))
    assert client.ink()[5, 10] == 1


@pytest.mark.slow  # Importing transformers is.
@pytest.mark.lowest
def test_a_small_random_sam_gives_the_logits_of_transformers_own_forward():
    from transformers import Sam2Config, Sam2Model

    torch.manual_seed(0)
    backbone = {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64], "blocks_per_stage": [1, 1, 1, 1]}
    vision = {
        "backbone_config": backbone | {"model_type": "sam2_hiera_det_model", "global_attention_blocks": []},
        "backbone_channel_list": [64, 32, 16, 8],
        "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
        "fpn_hidden_size": 32,
    }
    config = Sam2Config(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 32, "image_size": 64},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32},
    )
    model = Sam2Model(config)
    for weights in model.parameters():
        torch.nn.init.normal_(weights, std=0.3)
    ours, rgb = Sam(model, CPU), np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    last = np.random.default_rng(1).normal(size=(16, 16)).astype(np.float32)
    points = (10.5 / 64, 30.5 / 64, 1), (50.5 / 64, 20.5 / 64, 0)
    with torch.no_grad():
        theirs = model(
            torch.tensor((rgb / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).float().permute(2, 0, 1)[None],
            input_points=torch.tensor([[[[10.0, 30], [50, 20]]]]),
            input_labels=torch.tensor([[[1, 0]]]),
            input_masks=torch.tensor(last)[None, None],
            multimask_output=False,
        )
    np.testing.assert_allclose(ours.decode(ours.encode(rgb, 64), points, last), theirs.pred_masks[0, 0, 0], atol=1e-3)


@pytest.mark.slow
def test_the_real_weights_outline_as_transformers_and_its_processor_do(monkeypatch):
    """At a quarter of the side, which is quick."""
    from transformers import Sam2Config, Sam2ImageProcessor, Sam2Model, Sam2Processor

    monkeypatch.setattr(clicks, "INPUT_SIDE", 256)
    wanted = cv2.ellipse(np.zeros((300, 400), np.uint8), (260, 120), (90, 55), 30, 0, 360, 1, -1)
    rgb = np.uint8([[40, 90, 50], [220, 120, 60]])[wanted]
    view = clicks.EncodedView(Sam.pretrained(CPU), rgb, Window(0, 0, 300, 400))
    config = Sam2Config.from_pretrained(sam.REPOSITORY)
    config.prompt_encoder_config.image_size = 256
    config.vision_config.backbone_feature_sizes = [[64, 64], [32, 32], [16, 16]]
    model = Sam2Model.from_pretrained(sam.REPOSITORY, config=config)
    processor = Sam2Processor(Sam2ImageProcessor(size={"height": 256, "width": 256}))
    inputs = processor(images=rgb, input_boxes=[[[175, 55, 345, 185]]], return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs, multimask_output=False).pred_masks
    theirs = processor.post_process_masks(logits, inputs["original_sizes"])[0][0, 0].numpy()
    ours, (box, inside) = np.zeros_like(theirs), view.outline((), (175, 55, 345, 185))
    ours[box.slices] = inside
    assert (ours ^ theirs).sum() < 0.01 * theirs.sum()
    assert (ours ^ (wanted > 0)).sum() < 0.1 * wanted.sum()
