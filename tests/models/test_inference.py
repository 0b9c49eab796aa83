"""The fast path of a trained model, against the plain modules that it replaces."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import same
from torch import nn

from maskwright.api.demo import scene
from maskwright.inference.predictor import Predictor
from maskwright.models import kernels
from maskwright.models.backends import WithoutRandomWeights
from maskwright.models.families import PRESETS
from maskwright.models.fast_model import FastModel, frozen_encoder
from maskwright.models.segmenter import Segmenter, load_segmenter, place
from maskwright.schema.classes import Class, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.spec import Bands

CPU = torch.device("cpu")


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
def dinov2():
    return build("dinov2-small", load=True)


@pytest.fixture
def without_onednn(monkeypatch):
    def switch_off():
        monkeypatch.setattr(kernels, "has_packed_floats", lambda _: False)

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
    torch.testing.assert_close(FastModel(model)(pixels), expected, atol=1e-3 * expected.std(), rtol=1e-4)
    assert same(before, model.state_dict())


@torch.no_grad()
def test_compact_at_a_scale_sees_the_shrunk_image():
    shrinking, plain = build("compact", scale=0.25), build("compact")
    small = torch.rand(1, 3, 64, 80) * 255
    found = shrinking(F.interpolate(small, scale_factor=4))
    assert found.shape == (1, 3, 256, 320)
    torch.testing.assert_close(F.avg_pool2d(found, 4), plain(small), atol=0.05 * plain(small).std(), rtol=0)


@pytest.mark.slow
@pytest.mark.lowest
@torch.no_grad()
def test_bfloat16_stays_close_to_dinov2(dinov2, scenes):
    pixels = dinov2.normalise(scenes[3])
    expected = dinov2.encoder(pixels)
    assert cosine(frozen_encoder(dinov2, "bf16")(pixels), expected) > 0.998


@torch.no_grad()
def test_fewer_blocks_are_the_first_blocks(dinov2, scenes):
    pixels = dinov2.normalise(scenes[0])
    expected = torch.cat(frozen_encoder(dinov2, "fp32").tokens_after(pixels, (1, 3, 5)), 2)
    found = build("dinov2-small", load=True, blocks=6).encoder(pixels).flatten(1, 2)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_tiles_in_a_batch_give_what_they_give_alone(scenes, precision, tolerance):
    model = build("dinov2-small", load=True, blocks=3)
    fast, pixels = FastModel(model, precision), torch.cat(scenes)[..., :56, :70]
    together = fast(pixels)
    assert not together.requires_grad
    torch.testing.assert_close(together, torch.cat([fast(one) for one in pixels.split(1)]), atol=tolerance, rtol=0)
    encoder, pixels = frozen_encoder(model, precision), model.normalise(pixels)
    assert cosine(encoder(pixels), model.encoder(pixels).detach()) > 1 - tolerance / 25


def test_a_cpu_takes_an_encoders_small_tiles_in_batches_and_nothing_else():
    def batch_size(name, **changes):
        predictor = Predictor.of(build(name, **changes), CPU)
        return predictor.batch_size(predictor.axes((4000, 4000)))

    assert batch_size("vit-256", blocks=3, tile=140, scale=2.0) == 4
    assert batch_size("vit-256", blocks=3, tile=700) == batch_size("tiny", tile=140) == 1


def test_loading_draws_no_weights_and_leaves_none_undefined(tmp_path):
    model, state = build("vit-256", blocks=3), torch.get_rng_state()
    with WithoutRandomWeights():
        nn.Sequential(nn.Linear(9, 9), nn.Conv2d(3, 9, 3))
    assert torch.equal(state, torch.get_rng_state())
    model.save(tmp_path / "model")
    assert same(model.state_dict(), load_segmenter(tmp_path).state_dict())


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
        ("avx512_bf16", kernels.has_bfloat16),
    ],
)
def test_a_feature_of_the_processor_is_used(feature, is_used):
    """Each rests on private names in torch. If a release drops one, the product only gets slower."""
    described = Path("/proc/cpuinfo")
    if not described.exists() or feature not in described.read_text().split():
        pytest.skip(f"the system does not list {feature} for this processor")
    assert is_used(CPU)
