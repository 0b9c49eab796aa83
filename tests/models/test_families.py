"""One contract for every family for pictures. A new one is tested as soon as it is in the table."""

import numpy as np
import pytest
import torch
from torch import nn

from maskwright import MaskwrightError
from maskwright.models.encoders import encoder_of
from maskwright.models.encoders.base import Encoder
from maskwright.models.families import DEFAULT, FAMILIES, PRESETS, check_plan, family_of
from maskwright.models.fast_model import FastModel
from maskwright.models.segmenter import Segmenter, load_segmenter, place
from maskwright.planning.inputs import Machine, NominalSpeed
from maskwright.planning.model_choice import ModelChoice
from maskwright.planning.planner import make_plan
from maskwright.schema.classes import Class, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import ModelSpec, Plan, Stage
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request
from maskwright.schema.spec import Bands
from maskwright.schema.volume import VolumeSpec
from maskwright.training.batch import Batch
from maskwright.training.step import make_objective, make_steps

CLASSES = 5
WHOLE = Stage(name="s", kind="whole", steps=1, batch=2, crop=32, rate=1e-2, encoder_rate=1e-3, optimizer="muon")


TRAINED_BY_STEPS = [family for family in FAMILIES if 2 in family.dimensions and "anomaly" not in family.heads]


@pytest.fixture(params=TRAINED_BY_STEPS, ids=lambda family: family.__name__)
def spec(request):
    family = request.param
    without_a_preset = DEFAULT if family.has_tokens else ModelSpec()
    return next(iter(family.presets.values()), None) or without_a_preset.replace(head=family.heads[0])


def module_for(spec, classes=CLASSES):
    if not family_of(spec).needs_module:
        return None
    return nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.Conv2d(8, classes, 1))


def build(spec, classes=CLASSES):
    items = [Class(name=str(index), value=index, color="#000000") for index in range(classes)]
    bands = Bands(count=3, dtype="uint8", chosen=(0, 1, 2))
    config = ModelConfig(model=spec, classes=Classes(items=items, table={}), bands=bands, mean=[100] * 3, std=[50] * 3)
    return place(Segmenter(config, custom=module_for(spec, classes)), torch.device("cpu"))


def pixels(batch=1, size=(33, 47)):
    return torch.rand(batch, 3, *size) * 255


def test_each_head_and_preset_belongs_to_one_family():
    heads = [head for family in FAMILIES for head in family.heads]
    assert len(heads) == len(set(heads))
    assert len(PRESETS) == sum(len(family.presets) for family in FAMILIES)
    for family in FAMILIES:
        assert all(type(family_of(spec)) is family for spec in family.presets.values())


def test_an_unknown_head_lists_the_choices():
    with pytest.raises(MaskwrightError, match="Choose conv, tokens, attention, anomaly, 3d, compact, unet"):
        family_of(ModelSpec(encoder="resnet18", head="segnet"))


def test_it_gets_a_plan_whose_batches_it_can_train_on(spec):
    profile = Profile(((300, 400),) * 9, ((300, 400),), True, (0.6, 0.4), (60.0, 30.0), 0.0)
    plan = make_plan(
        profile, ModelChoice(spec, ""), Request(steps=200), Machine(NominalSpeed(200), "fp32", 10**10, predict=None)
    )
    check_plan(plan)
    assert plan.steps == 200
    assert all(stage.batch >= family_of(spec).least_batch(stage) for stage in plan.stages)


VOLUME = VolumeSpec(spacing=(1, 1, 1), usual_spacing=(1, 1, 1), ct=[None])
HEAD = WHOLE.replace(kind="head")


@pytest.mark.parametrize(
    ("preset", "changes", "settings", "fault"),
    [
        ("tiny", {"detail": ()}, {}, "without a head needs model.detail"),
        ("tiny", {"encoder": "resnet18"}, {}, "takes no model.encoder"),
        ("tiny", {"volume": VOLUME}, {}, "only in_slices"),
        ("tiny-3d", {"volume": VOLUME.replace(in_slices=True)}, {}, "takes no slices"),
        ("tiny-3d", {"volume": VOLUME}, {}, "needs a patch"),
        ("unet", {"encoder": None}, {}, "needs model.encoder"),
        ("unet", {"detail": (8,)}, {}, "takes no model.detail"),
        ("unet", {"blocks": 3}, {}, "takes no model.blocks"),
        ("unet", {"guided": True}, {}, "takes no model.guided"),
        ("unet", {}, {"stages": [WHOLE.replace(kind="detail")]}, "nothing for the stage"),
        ("vit-256", {}, {"stages": [HEAD]}, "nothing for the stage"),
        ("vit-256", {}, {"teacher": {"model": "a", "blocks": 1}}, "teacher"),
        ("vit-256", {"objects": True}, {}, "learn objects"),
        ("dinov2-small", {}, {"fill": True}, "fill"),
        ("dinov2-small", {}, {"stages": [HEAD]}, "cached_views"),
    ],
)
def test_a_family_refuses_what_it_cannot_do(preset, changes, settings, fault):
    plan = Plan(model=PRESETS[preset].replace(**changes), **{"stages": [WHOLE]} | settings)
    with pytest.raises(MaskwrightError, match=fault):
        check_plan(plan)


def test_a_saved_model_that_its_family_cannot_be_is_named(tmp_path):
    model = build(PRESETS["tiny"])
    model.save(tmp_path / "model")
    model.config.replace(model=model.config.model.replace(encoder="resnet18")).save(tmp_path / "model" / "model.json")
    with pytest.raises(MaskwrightError, match=r"model\.json: is not valid.*takes no model\.encoder"):
        load_segmenter(tmp_path)


def test_pretrained_weights_have_a_repository(spec):
    assert bool(family_of(spec).repository()) == spec.pretrained


@pytest.mark.slow
@torch.no_grad()
def test_it_gives_logits_at_any_size_and_the_same_after_saving(spec, tmp_path):
    model, image = build(spec).eval(), pixels()
    assert model(image).shape == (1, CLASSES, 33, 47)
    assert model(pixels(size=(1, 1))).shape == (1, CLASSES, 1, 1)
    model.save(tmp_path / "model")
    torch.testing.assert_close(load_segmenter(tmp_path, module_for(spec))(image), model(image), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_its_class_layers_are_all_that_depends_on_the_classes(spec):
    model = build(spec)
    class_layers = model.family.class_layers(model)
    ours, with_more_classes = model.state_dict(), build(spec, CLASSES + 2).state_dict()
    reshaped = [key for key in ours if ours[key].shape != with_more_classes[key].shape]
    assert reshaped
    assert all(key.startswith(class_layers) for key in reshaped)


def test_a_step_trains_what_is_not_frozen_and_a_rate_of_zero_freezes_the_backbone(spec):
    model = build(spec)
    stage = WHOLE.replace(encoder_rate=0, batch=model.family.least_batch(WHOLE))
    before = {key: weight.clone() for key, weight in model.named_parameters()}
    steps = make_steps(model, stage, make_objective(model.target, stage, np.ones(CLASSES), model.device), "fp32")
    steps.train(Batch(pixels=pixels(stage.batch, (32, 32)), labels=torch.randint(CLASSES, (stage.batch, 32, 32))))
    changed = {weight for key, weight in model.named_parameters() if not weight.equal(before[key])}
    backbone = model.family.backbone(model)
    assert changed
    assert all(weight.requires_grad for weight in changed)
    assert backbone is None or changed.isdisjoint(backbone.parameters())


def test_the_encoder_rate_is_for_the_backbone_and_muon_for_other_matrices(spec):
    model = build(spec)
    backbone = model.family.backbone(model)
    lr_scales = model.family.lr_scales(model, 0.1)
    for_muon = model.family.muon_weights(model)
    assert set(lr_scales) == (set() if backbone is None else set(backbone.parameters()))
    assert all(0 < scale <= 0.1 for scale in lr_scales.values())
    assert all(weight.ndim > 1 for weight in for_muon)
    assert for_muon.isdisjoint(lr_scales)


def test_its_namings_are_made_of_its_own_weights(spec):
    model = build(spec)
    namings = model.family.namings(model)
    assert namings
    assert all(set(part.parameters()) <= set(model.parameters()) for part in namings)


@torch.no_grad()
def test_it_has_feature_maps_and_tokens_as_it_says(spec):
    model, image = build(spec).eval(), pixels()
    if model.family.needs_module:
        with pytest.raises(MaskwrightError, match="collect_features"):
            model.feature_maps(image)
        return
    levels = model.feature_maps(image)
    assert levels
    assert all(level.ndim == 4 for level in levels)
    assert model.family.has_tokens == isinstance(model.encoder, Encoder)
    if model.family.has_tokens:
        tokens = model.token_encoder(model.normalise(image))
        assert tokens.shape[-1] == encoder_of(spec).width
        torch.testing.assert_close(model(image, model.context(tokens, model.normalise(image))), model(image))


@torch.no_grad()
@pytest.mark.parametrize("spacing", [(1, 1, 1), (5, 1, 1)])
def test_the_3d_network_gives_logits_at_any_size_and_the_same_on_the_fast_path(spacing):
    volume = VolumeSpec(spacing=spacing, usual_spacing=spacing, ct=[None] * 3)
    model = build(PRESETS["tiny-3d"].replace(volume=volume)).eval()
    nn.init.normal_(model.detail.out.weight)
    fast = FastModel(model)
    for size in ((9, 17, 14), (1, 2, 1)):
        voxels = pixels(2, size)
        assert model(voxels).shape == (2, CLASSES, *size)
        torch.testing.assert_close(fast(voxels), model(voxels), atol=1e-3, rtol=1e-4)
