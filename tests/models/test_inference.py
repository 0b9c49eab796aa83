"""The fast path of a trained model, against the plain modules that it replaces."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import same
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from maskwright.api.demo import scene
from maskwright.models import kernels
from maskwright.models.families import PRESETS
from maskwright.models.fast_model import ComputePrecision, FastModel, choose_compute_precision, frozen_encoder
from maskwright.models.segmenter import Segmenter, load_segmenter, place
from maskwright.schema.classes import Class, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.spec import Bands

CPU = torch.device("cpu")
EXACT = ComputePrecision(torch.float32)
IN_BYTES = ComputePrecision(torch.float32, int8=True)


def build(name, *, load=False, **changes):
    classes = Classes(items=[Class(name=str(n), value=n, color="#000000") for n in range(3)], table={})
    bands = Bands(count=3, dtype="uint8", chosen=(0, 1, 2))
    config = ModelConfig(
        model=PRESETS[name].replace(**changes), classes=classes, bands=bands, mean=[115] * 3, std=[58] * 3
    )
    torch.manual_seed(0)
    return place(Segmenter(config, load=load), CPU).eval()


@pytest.fixture(scope="module")
def scenes():
    return [torch.tensor(scene(seed)[0][:112, :126]).permute(2, 0, 1)[None] for seed in range(4)]


@pytest.fixture(scope="module")
def dinov2(scenes):
    model = build("dinov2-small", load=True, precision="int8")
    model.calibrate(scenes[:3])
    return model


@pytest.fixture
def without_onednn(monkeypatch):
    def switch_off():
        monkeypatch.setattr(kernels, "has_packed_floats", lambda _: False)
        monkeypatch.setattr(kernels, "has_int8", lambda _: False)

    return switch_off


def cosine(first, second):
    return float(F.cosine_similarity(first, second, dim=-1).mean())


@pytest.mark.parametrize("has_onednn", [True, False])
@pytest.mark.parametrize("name", ["dinov2-small", "vit-256", "tiny", "compact", "unet"])
def test_float32_gives_the_logits_of_the_plain_model_and_leaves_it_as_it_was(name, has_onednn, without_onednn):
    model = build(name)
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.running_mean.uniform_(-0.2, 0.2)
            part.running_var.uniform_(0.5, 2)
    if model.detail:
        nn.init.normal_(model.detail.out.weight, std=0.1)
    before = copy.deepcopy(model.state_dict())
    if not has_onednn:
        without_onednn()
    pixels = torch.rand(2, 3, 45, 70) * 255
    with torch.no_grad():
        expected = model(pixels)
    torch.testing.assert_close(FastModel(model, EXACT)(pixels), expected, atol=1e-3 * expected.std(), rtol=1e-4)
    assert same(before, model.state_dict())


@pytest.mark.slow
@pytest.mark.lowest
@torch.no_grad()
def test_shorter_numbers_stay_close_to_dinov2_on_an_unseen_image(dinov2, scenes, without_onednn):
    pixels = dinov2.normalise(scenes[3])
    expected = dinov2.encoder(pixels)
    assert cosine(frozen_encoder(dinov2, ComputePrecision(torch.bfloat16))(pixels), expected) > 0.998
    assert 0.985 < cosine(frozen_encoder(dinov2, IN_BYTES)(pixels), expected) < 0.99999
    without_onednn()
    assert 0.985 < cosine(frozen_encoder(dinov2, IN_BYTES)(pixels), expected) < 0.99999


@pytest.mark.slow
@pytest.mark.lowest
def test_a_saved_int8_model_rounds_in_the_same_places(dinov2, scenes, tmp_path):
    dinov2.save(tmp_path / "model")
    loaded = place(load_segmenter(tmp_path), CPU)
    arithmetic = choose_compute_precision(loaded, "auto")
    assert arithmetic.int8
    assert {"encoder.byte_grids.narrow", "encoder.byte_grids.wide"} <= loaded.state_dict().keys()
    assert torch.equal(FastModel(loaded, arithmetic)(scenes[3]), FastModel(dinov2, arithmetic)(scenes[3]))


def test_fp32_is_exact_for_any_model_and_auto_is_exact_for_a_model_made_in_float32(dinov2):
    assert choose_compute_precision(dinov2, "fp32") == EXACT
    assert choose_compute_precision(build("tiny"), "auto") == EXACT


def test_an_unknown_precision_is_named_with_the_choices():
    with pytest.raises(ValueError, match="'half'; choose from auto, fp32"):
        choose_compute_precision(build("tiny"), "half")


@torch.no_grad()
def test_fewer_blocks_are_the_first_blocks(dinov2, scenes):
    pixels = dinov2.normalise(scenes[0])
    expected = torch.cat(frozen_encoder(dinov2, EXACT).tokens_after(pixels, (1, 3, 5)), 2)
    found = build("dinov2-small", load=True, blocks=6).encoder(pixels).flatten(1, 2)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.skipif(not kernels.has_int8(CPU), reason="this processor has no exact int8 products")
@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_int8_kernels_and_their_stand_in_multiply_the_same_numbers(rows, inputs, outputs, gelu):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs) / 200, torch.randn(outputs)
    x = torch.randint(256, (1, rows, inputs), dtype=torch.uint8)
    grid = (0.05, 3) if gelu else None
    packed, plain = (
        kernels.ByteLinear(weight, bias, torch.float32, packed=packed, gelu_grid=grid)(x).float()
        for packed in (True, False)
    )
    torch.testing.assert_close(packed, plain, atol=1 if gelu else 1e-3, rtol=0)
    assert (packed - plain).abs().sum() <= 1 + 0.01 * packed.numel()


def test_a_kernel_that_is_missing_or_wrong_is_not_trusted():
    def missing():
        raise AttributeError("no such operator")

    assert not kernels._gives(missing, 1)
    assert not kernels._gives(lambda: torch.tensor([1.0, 2.0]), 1)


@pytest.mark.parametrize(
    ("feature", "is_used"),
    [
        ("avx2", kernels.has_packed_floats),
        ("avx2", kernels.has_packed_convolutions),
        ("avx512_vnni", kernels.has_int8),
        ("avx512_bf16", kernels.has_bfloat16),
    ],
)
def test_a_feature_of_the_processor_is_used(feature, is_used):
    """Each rests on private names in torch. If a release drops one, the product only gets slower."""
    described = Path("/proc/cpuinfo")
    if not described.exists() or feature not in described.read_text().split():
        pytest.skip(f"the system does not list {feature} for this processor")
    assert is_used(CPU)
