"""One contract for every encoder, and `train --encoder`."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from helpers import SMALL_BATCHES, blob_set, same, stop_at, weights

import maskwright
from maskwright import MaskwrightError
from maskwright.api.demo import scene
from maskwright.inference.onnx_export import check_export, to_onnx
from maskwright.inference.onnx_int8 import quantise
from maskwright.inference.onnx_runtime import forward_of, start_session
from maskwright.models import hub
from maskwright.models.encoders import encoder_class, encoder_of, token_grid
from maskwright.models.encoders.base import band_mix
from maskwright.models.families import DEFAULT, completed, with_encoder
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.planning.inputs import Machine, NominalSpeed
from maskwright.planning.model_choice import ModelChoice
from maskwright.planning.planner import make_plan
from maskwright.schema.classes import Class, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import EncoderInfo, Plan
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request
from maskwright.schema.spec import Bands

DINOV3, SWIN, RESNET = "vit_small_patch16_dinov3", "swin_tiny_patch4_window7_224", "resnet18.a1_in1k"
VIT = "vit_tiny_patch16_224"
STRIDES = {"vit-256": 14, RESNET: 16, "convnext_atto": 16, DINOV3: 16, SWIN: 16, VIT: 16, "test_vit3": 16}


def spec_of(name, **changes):
    return completed(with_encoder(name).replace(pretrained=False, detail=(4,), **changes))


def build(spec, bands=3, *, load=False):
    classes = Classes(items=[Class(name=str(n), value=n, color="#000000") for n in range(2)], table={})
    described = Bands(count=bands, dtype="uint8", chosen=tuple(range(bands)))
    torch.manual_seed(0)
    return Segmenter(
        ModelConfig(model=spec, classes=classes, bands=described, mean=[100] * bands, std=[50] * bands), load=load
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", STRIDES)
def test_an_encoder_is_what_it_says(name, tmp_path):
    spec = spec_of(name, scale=0.5)
    info, model = encoder_of(spec), build(spec, bands=5).train()
    encoder, pixels = model.encoder, torch.randn(2, 5, 75, 131)
    assert (info.name, info.stride) == (name, STRIDES[name])
    assert encoder_class(name).describe(name) == info == encoder.info

    tokens = encoder(pixels)
    assert tokens.shape == (2, *token_grid(spec, 75, 131), info.width)
    tokens.square()[..., ::2].mean().backward()
    scales = encoder.lr_scales()
    assert set(scales) == set(encoder.parameters()) == set(encoder.network.parameters())
    assert sum(weight.grad is not None for weight in scales) > 0.9 * len(scales)

    frozen = encoder.frozen(torch.float32)
    assert frozen(torch.randn(1, 5, 1, 1)).shape == (1, 1, 1, info.width)
    torch.testing.assert_close(frozen(pixels[1:]), tokens[1:], atol=2e-3, rtol=1e-3)  # Whatever else a batch holds.
    model.save(tmp_path / "model")
    torch.testing.assert_close(load_segmenter(tmp_path).encoder(pixels[:1]), tokens[:1], atol=2e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shallow", "is_wide_enough"),
    [("convnext_femto", {"depths": (1, 1, 1, 1)}, True), ("test_vit2", {"depth": 3}, False)],
)
def test_an_encoder_exports_with_free_sizes_and_in_int8(name, shallow, is_wide_enough, monkeypatch):
    """No other test may use these names, since their facts stay in a cache."""
    import timm

    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **shallow))
    model = build(spec_of(name, scale=0.7).replace(detail=())).eval()
    exported = to_onnx(model)
    assert check_export(model, exported.SerializeToString()).agreement >= 0.999

    *tiles, unseen = (scene(seed)[0][: 64 + seed, :96] for seed in range(4))
    quantised = quantise(exported, tiles)
    assert is_wide_enough == any(
        weight.data_type == onnx.TensorProto.INT8 and "encoder" in weight.name for weight in quantised.graph.initializer
    )
    exact, rounded = (forward_of(start_session(one.SerializeToString()))(unseen) for one in (exported, quantised))
    assert 0 < np.abs(rounded - exact).mean() < 0.2 * exact.std((1, 2)).mean()


@pytest.mark.slow
@torch.no_grad()
def test_a_model_of_one_input_size_sees_each_window_in_its_place_and_in_its_own_normalisation():
    encoder = build(spec_of("test_vit3")).encoder
    side, info = encoder.info.input_size, encoder.info
    photos = torch.rand(2, 3, 2 * side, 3 * side)
    imagenet_mean, imagenet_std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    tokens = encoder((photos - imagenet_mean) / imagenet_std)

    assert (info.mean, info.std) == ((0.5,) * 3, (0.5,) * 3)
    levels = encoder.network(2 * photos[1:, :, side:, side : 2 * side] - 1)
    expected = torch.cat([torch.layer_norm(level.movedim(1, -1), level.shape[1:2]) for level in levels], -1)
    across = side // info.stride
    torch.testing.assert_close(tokens[1:, across:, across : 2 * across], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode names")
@pytest.mark.parametrize("name", ["dinov2-small", RESNET])
def test_weights_load_from_a_cache_whose_path_is_not_unicode(name, tmp_path, monkeypatch):
    spec = completed(with_encoder(name))
    repository = encoder_of(spec).repository
    cached, expected = tmp_path / os.fsdecode(b"caf\xe9") / "model.safetensors", build(spec, load=True).encoder
    cached.parent.mkdir()
    cached.symlink_to(hub.weights_file(repository))
    monkeypatch.setattr(hub, "cached_weights", lambda _: cached)
    monkeypatch.delitem(hub._PINS, repository)
    assert same(expected.state_dict(), build(spec, load=True).encoder.state_dict())


@pytest.mark.slow
def test_a_timm_encoder_has_timms_pretrained_weights():
    import timm

    ours = build(completed(with_encoder(f"timm/{RESNET}")), load=True).encoder.network.state_dict()
    assert same(ours, timm.create_model(RESNET, pretrained=True).state_dict())


def test_the_planner_follows_the_facts_that_a_spec_stores():
    def planned(**facts):
        info = EncoderInfo(name="known-by-its-facts", width=100, levels=(0,), **facts)
        model = ModelChoice(DEFAULT.replace(encoder=info.name, encoder_info=info), "")
        profile = Profile(((900, 900),) * 400, (), False, (0.6, 0.4), (60.0, 35.0), 0.0)
        machine = Machine(NominalSpeed(200), "fp32", 10**10, predict=None, trial=pytest.fail)
        return make_plan(profile, model, Request(steps=200), machine).model

    fine, coarse, windowed = planned(stride=14), planned(stride=28), planned(stride=14, input_size=224)
    assert (fine.scale, coarse.scale) == (0.5, 1.0)
    assert windowed.tile * windowed.scale == 2 * 224


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "convnext_tinny"}, "timm has no encoder 'convnext_tinny'"),
        ({"encoder": "local-dir:elsewhere"}, "timm has no encoder"),
        ({"encoder": "convnext_tiny.in22k"}, "no weights 'in22k' for convnext_tiny. Choose convnext_tiny"),
        ({"encoder": ""}, "name of a timm model"),
        ({"encoder": RESNET, "model": "unet"}, f"--model unet:{RESNET}"),
        ({"encoder": RESNET, "plan": "plan.json", "steps": None}, "Leave out --encoder"),
        ({"encoder": RESNET, "set": {"model.blocks": 3}}, "model.blocks"),
        ({"encoder": RESNET, "set": {"model.precision": "int8"}}, "always fp32"),
        ({"encoder": "test_mambaout"}, "no pretrained weights"),
        ({"encoder": "vit-256"}, "no pretrained weights"),
    ],
)
def test_a_wrong_or_unusable_encoder_is_refused_before_a_run_is_written(trained, tmp_path, options, message):
    with pytest.raises(MaskwrightError, match=message):
        maskwright.train(trained[0], out=tmp_path / "run", **{"steps": 4} | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_model_without_feature_maps_is_refused_before_the_data_is_read(tmp_path, monkeypatch):
    def create_model(*_, **__):
        raise RuntimeError("features_only not implemented for this model.")

    monkeypatch.setattr("timm.create_model", create_model)
    with pytest.raises(MaskwrightError, match=r"resnet34 gives no feature maps.*not implemented.*another --encoder"):
        maskwright.train(tmp_path / "no-data", encoder="resnet34", dry_run=True)


@pytest.mark.slow
def test_a_timm_encoder_trains_resumes_and_works_without_its_download(tmp_path, monkeypatch):
    data, run = blob_set(tmp_path / "data", 5), tmp_path / "run"
    small = SMALL_BATCHES | {"model.detail": [8, 16], "model.scale": 2}
    options = {"encoder": RESNET, "steps": 40, "checkpoint_every": 10, "set": small}
    result = maskwright.train(data, out=run, **options)
    assert result.scores.miou > 0.45  # All background scores 0.26.
    stored = json.loads((run / "model" / "model.json").read_text())["model"]["encoder_info"]
    assert (stored["stride"], stored["width"], stored["repository"]) == (16, 128 + 256 + 512, f"timm/{RESNET}")

    with pytest.raises(KeyboardInterrupt):
        maskwright.train(data, out=tmp_path / "broken", sink=stop_at(20), **options)
    with pytest.raises(MaskwrightError, match=f"--encoder was {RESNET} and is not given"):
        maskwright.train(data, out=tmp_path / "broken", **options | {"encoder": None})
    assert maskwright.resume(tmp_path / "broken", score=False).resumed_from > 0
    assert same(weights(run), weights(tmp_path / "broken"))
    assert maskwright.review(run, folds=2).suspects

    other = maskwright.train(data, plan=run / "plan.json", set={"model.encoder": "convnext_atto"}, dry_run=True)
    assert other.plan.model.encoder_info.width == 80 + 160 + 320
    assert maskwright.train(data, init=run, steps=4, dry_run=True).plan.model.encoder_info.name == RESNET

    monkeypatch.setattr(hub, "cached_weights", pytest.fail)
    assert len(maskwright.predict(run, data / "images", out=tmp_path / "masks").masks) == 5
    assert maskwright.embed(run, out=tmp_path / "features.npz").width == stored["width"]


@pytest.mark.slow
def test_a_timm_encoder_is_fine_tuned_with_its_statistics_kept(trained, tmp_path):
    plan = maskwright.train(trained[0], encoder=RESNET, steps=4, dry_run=True).plan
    tuning = plan.stages[0].replace(name="whole", kind="whole", steps=2, batch=2, crop=16, encoder_rate=1e-4)
    plan.replace(stages=(tuning,), validations=0).save(tmp_path / "plan.json")
    maskwright.train(trained[0], out=tmp_path / "run", plan=tmp_path / "plan.json", score=False)
    before, after = build(plan.model, load=True).state_dict(), weights(tmp_path / "run")
    assert not before["encoder.model.conv1.weight"].equal(after["encoder.model.conv1.weight"])
    assert before["encoder.model.bn1.running_var"].equal(after["encoder.model.bn1.running_var"])


@pytest.mark.slow
def test_the_default_model_stores_no_facts_and_imports_no_timm(trained, tmp_path):
    code = (
        "import sys, maskwright;"
        "maskwright.train(sys.argv[1], out=sys.argv[2], model='dinov2-small', steps=2, set={'model.blocks': 3});"
        "assert 'timm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, trained[0], tmp_path], check=True)
    assert "encoder_info" not in (tmp_path / "plan.json").read_text()
    assert Plan.load(tmp_path / "plan.json").model.encoder == "dinov2-small"


def test_facts_of_another_encoder_are_not_used():
    info = EncoderInfo(name="one", stride=16, width=8, levels=(0,))
    with pytest.raises(MaskwrightError, match="does not describe the encoder other"):
        encoder_class("vit-256")(DEFAULT.replace(encoder="other", encoder_info=info), band_mix(3), None)
