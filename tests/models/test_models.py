"""Every preset, and the networks behind them. test_families.py has the contract of a family."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_BATCHES, blob_set

import maskwright
from maskwright import MaskwrightError
from maskwright.models.encoders.base import band_mix
from maskwright.models.families import PRESETS, find_preset
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.schema.classes import Class, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.spec import Bands

FEW_CROPS = {"stages.whole.batch": 4, "stages.whole.crop": 32}


def build(name, bands=3, load=False):
    spec = find_preset(name)
    classes = Classes(items=[Class(name=str(n), value=n, color="#000000") for n in range(3)], table={})
    described = Bands(count=bands, dtype="uint8", chosen=tuple(range(bands)))
    return Segmenter(
        ModelConfig(model=spec, classes=classes, bands=described, mean=[100] * bands, std=[50] * bands), load=load
    )


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("name", [*(name for name in PRESETS if name != "tiny-3d"), "fpn:mobilenetv3_small_050"])
def test_every_model_takes_any_size_and_bands(name):
    model = build(name, bands=5).eval()
    with torch.no_grad():
        for size in ((33, 47), (7, 5), (1, 1)):
            pixels = torch.rand(1, 5, *size) * 255
            pixels[0, :, 0, 0] = torch.nan
            logits = model(pixels)
            assert logits.shape == (1, 3, *size)
            assert logits.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "small"),
    {
        "dinov2-small": SMALL_BATCHES | {"model.blocks": 3},
        "vit-256": FEW_CROPS | {"model.blocks": 3},
        "linknet": FEW_CROPS,
        **{f"{name}:test_resnet": FEW_CROPS | {"model.pretrained": False} for name in ("unet", "fpn", "deeplabv3+")},
    }.items(),
)
def test_each_family_learns_and_reloads(tmp_path, name, small):
    data = blob_set(tmp_path / "data", 5)
    result = maskwright.train(data, out=tmp_path / "run", model=name, steps=40, set=small)
    logged = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert result.scores.miou > 0.45 < max(line.get("val_miou", 0) for line in logged)  # All background scores 0.26.
    assert maskwright.embed(result, out=tmp_path / "f.npz", probe=True).probe.miou > 0.33  # From coarse features.


def test_a_saved_model_gives_identical_logits(tmp_path):
    model, pixels = build("tiny").to(memory_format=torch.channels_last), torch.rand(2, 3, 20, 20) * 255
    torch.nn.init.normal_(model.detail.out.weight)
    model(pixels)
    model.eval().save(tmp_path / "model")
    torch.testing.assert_close(load_segmenter(tmp_path)(pixels), model(pixels))


@pytest.mark.slow
def test_dinov2_equals_transformers():
    from transformers import Dinov2Model

    torch.manual_seed(0)
    pixels = F.interpolate(torch.randn(1, 3, 20, 20), size=518, mode="bilinear")
    ours, theirs = (
        build("dinov2-small", load=True).encoder,
        Dinov2Model.from_pretrained("facebook/dinov2-small"),
    )
    with torch.no_grad():
        states = theirs(pixels, output_hidden_states=True).hidden_states
        expected = torch.cat([theirs.layernorm(states[block])[:, 1:] for block in (4, 8, 12)], 2)
        torch.testing.assert_close(ours(pixels).flatten(1, 2), expected, atol=2e-3, rtol=1e-3)
        with torch.autocast("cpu", torch.bfloat16):
            small = ours(pixels[..., :70, :70])
        assert F.cosine_similarity(small, ours(pixels[..., :70, :70]), dim=3).min() > 0.99


def test_a_standard_encoder_has_timms_pretrained_weights():
    import timm

    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).layer4[1].conv2.weight
    assert torch.equal(build("unet", load=True).network.net.encoder.model.layer4[1].conv2.weight, expected)


def test_the_untrained_transformer_has_the_stated_shape():
    model = build("vit-256")
    vit = model.encoder.vit
    assert vit.cls_token.shape[-1] == 256
    assert len(vit.blocks) == 12
    assert vit.blocks[0].attn.heads == 8
    assert model.head.layers[0].self_attn.num_heads == 4


def test_unknown_names_list_the_choices():
    with pytest.raises(MaskwrightError, match=r"dinov2-base.*tiny.*linknet"):
        find_preset("segnet")
    with pytest.raises(MaskwrightError, match="timm has no encoder"):
        build("unet:local-dir:elsewhere")


def test_named_colour_bands_reach_the_encoder_as_colours():
    np.testing.assert_array_equal(band_mix(4, ("NIR", "Blue", "Green", "Red")).argmax(1), [3, 2, 1])
    np.testing.assert_allclose(band_mix(13).sum(1), 1)
