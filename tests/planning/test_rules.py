from dataclasses import replace

import pytest
from helpers import noise, save, stripes
from hypothesis import given
from hypothesis import strategies as st

from maskwright import MaskwrightError
from maskwright.datasets.catalog import read_catalog
from maskwright.models.presets import PRESETS
from maskwright.planning.budget import NominalSpeed, parse_time
from maskwright.planning.profile import profile_of
from maskwright.planning.rules import Planner, choose_model
from maskwright.planning.variants import with_steps
from maskwright.schema.catalog import DataOptions
from maskwright.schema.profile import Profile
from maskwright.schema.window import tiles

STREETS = Profile(((400, 500),) * 300, ((400, 500),) * 40, False, (0.6, 0.3, 0.1), (60.0, 30.0, 12.0), 0.3)
VESSELS = Profile(((900, 900),) * 17, ((900, 900),) * 3, True, (0.93, 0.07), (70.0, 6.0), 0.0)
FIELDS = replace(VESSELS, thickness=(70.0, 40.0))


def planned(profile, seconds, model=None, cache=10**10):
    speed = NominalSpeed(1)
    speed.left = lambda: seconds
    return Planner(profile, PRESETS[model] if model else choose_model(profile)[0], speed, "fp32", cache).plan(), speed


@pytest.mark.parametrize("profile", [STREETS, VESSELS, FIELDS])
@pytest.mark.parametrize("seconds", [30, 300, 1200, 20000])
def test_a_plan_fills_its_budget_and_gives_reasons(profile, seconds):
    plan, speed = planned(profile, seconds)
    tile = tiles(*profile.sizes[0], plan.model.tile)[0]
    work = sum(stage.steps * speed.step(plan.model, stage) for stage in plan.stages)
    assert 0.7 * seconds < work + plan.cached_views * speed.encode(plan.model, tile.height, tile.width) < 1.05 * seconds
    assert {stage.name for stage in plan.stages if not stage.refit} <= plan.reasons.keys()


def test_thin_structures_get_the_detail_network_alone():
    assert (choose_model(VESSELS)[0].encoder, choose_model(STREETS)[0].encoder) == (None, "dinov2-small")


def test_more_time_buys_more_views_a_larger_scale_and_at_last_fine_tuning():
    short, medium, long = (planned(STREETS, seconds)[0] for seconds in (40, 1200, 20000))
    assert short.cached_views < 300 <= medium.cached_views
    assert short.model.scale < medium.model.scale
    assert [plan.stages[-1].kind for plan in (short, medium, long)] == ["detail", "detail", "whole"]
    assert 0 < long.stages[-1].encoder_rate < long.stages[-1].rate


def test_the_cache_limit_bounds_the_views():
    assert planned(STREETS, 1200, cache=10**8)[0].cached_views < 100


def test_only_borrowed_validation_images_are_refitted_on():
    assert planned(VESSELS, 300)[0].stages[-1].refit
    assert not planned(replace(VESSELS, may_refit=False), 300)[0].stages[-1].refit


@given(st.integers(1, 5000), st.sampled_from([STREETS, VESSELS, FIELDS]), st.sampled_from([None, "unet", "vit-256"]))
def test_steps_are_met_exactly(steps, profile, model):
    assert with_steps(planned(profile, 0.09 * steps, model)[0], steps).steps == steps


@pytest.mark.parametrize("upright", [False, True])
def test_labels_that_depend_on_height_forbid_turns(tmp_path, upright):
    for index in range(6):
        save(tmp_path / "images" / f"{index}.png", noise(index))
        save(tmp_path / "masks" / f"{index}.png", stripes().T.copy() if upright else stripes())
    assert planned(profile_of(read_catalog(tmp_path, DataOptions())), 60)[0].augment.turn != upright


def test_overrides_reach_any_field_and_unknown_keys_are_errors():
    plan = planned(STREETS, 60)[0]
    changed = plan.override({"stages.head.rate": "1e-2", "augment.turn": "true", "model.detail": "[8,16]", "seed": 4})
    assert (changed.stages[0].rate, changed.augment.turn, changed.model.detail, changed.seed) == (
        0.01,
        True,
        (8, 16),
        4,
    )
    for key, value, cause in (
        ("model.scael", 1, "scale"),
        ("stages.x.steps", 1, "head, detail"),
        ("seed.x", 1, "none"),
        ("model.overlap", 9999, "less than"),
    ):
        with pytest.raises(MaskwrightError, match=cause):
            plan.override({key: value})


def test_times_need_a_unit():
    assert [parse_time(text) for text in ("90s", "1.5 min", "1h30m", "2 hours", "0:01:30", 7)] == [
        90,
        90,
        5400,
        7200,
        90,
        7,
    ]
    for text in ("10", "5ms", "0s", "-1m", "soon"):
        with pytest.raises(MaskwrightError, match="90s"):
            parse_time(text)
