import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import noise, save, stripes
from hypothesis import given
from hypothesis import strategies as st

from maskwright import MaskwrightError
from maskwright.data.reading import read_catalog
from maskwright.models.families import PRESETS
from maskwright.planning.inputs import Machine, NominalSpeed
from maskwright.planning.model_choice import choose_model
from maskwright.planning.planner import make_plan, with_steps
from maskwright.planning.profile import profile_of
from maskwright.planning.stages import split_for_refit
from maskwright.schema.catalog import DataOptions
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request

STREETS = Profile(((400, 500),) * 300, ((400, 500),) * 40, False, (0.6, 0.3, 0.1), (60.0, 30.0, 12.0), 0.3)
VESSELS = Profile(((900, 900),) * 17, ((900, 900),) * 3, True, (0.93, 0.07), (70.0, 6.0), 0.0)
FIELDS = replace(VESSELS, thickness=(70.0, 40.0))


def speed_with(seconds):
    speed = NominalSpeed(1)
    speed.left = lambda: seconds
    return speed


def planned(profile, seconds, model="auto", cache=10**10, processes=1, trained=None):
    request = Request(model=model, seconds=seconds)
    machine = Machine(speed_with(seconds), "fp32", cache, processes, predict=None)
    return make_plan(profile, choose_model(profile, request, trained), request, machine)


@pytest.mark.parametrize("profile", [STREETS, VESSELS, FIELDS])
@pytest.mark.parametrize("seconds", [30, 300, 1200, 20000])
def test_a_plan_fills_its_budget_and_gives_reasons(profile, seconds):
    plan, speed = planned(profile, seconds), speed_with(seconds)
    work = sum(stage.steps * speed.step(plan.model, stage) for stage in plan.stages)
    encoding = plan.cached_views and plan.cached_views * speed.encode(plan.model, plan.view, plan.view)
    assert 0.7 * seconds < work + encoding < 1.05 * seconds
    assert {stage.name for stage in plan.stages if not stage.refit} <= plan.reasons.keys()


def test_thin_structures_get_the_detail_network_alone():
    assert choose_model(VESSELS, Request()).spec.encoder is None
    assert choose_model(STREETS, Request()).spec.encoder == "dinov2-small"


def test_more_time_buys_more_views_a_larger_scale_and_at_last_fine_tuning():
    short, medium, long = (planned(STREETS, seconds) for seconds in (40, 5000, 20000))
    assert short.cached_views < 300 <= medium.cached_views
    assert short.model.scale < medium.model.scale
    assert [plan.stages[-1].kind for plan in (short, medium, long)] == ["head", "whole", "whole"]
    assert 0 < long.stages[-1].encoder_rate < long.stages[-1].rate


def test_the_detail_network_gets_only_spare_time_unless_it_has_a_job():
    assert planned(STREETS, 300).model.detail == ()
    assert [stage.name for stage in planned(FIELDS, 300).stages] == ["head", "detail", "head-refit", "detail-refit"]
    for facts in ({"has_objects": True, "sizes": STREETS.sizes[:50]}, {"is_sparse": True}, {"bands": 40}):
        assert planned(replace(STREETS, **facts), 30).stages[1].kind == "detail"
    request = Request(steps=50, changes={"stages.detail.steps": 5})
    machine = Machine(NominalSpeed(50), "fp32", 10**10, predict=None)
    assert make_plan(STREETS, choose_model(STREETS, request), request, machine).stages[1].kind == "detail"


def test_a_model_without_a_detail_network_gets_one_to_learn_objects():
    trained = planned(STREETS, 60).model
    assert planned(STREETS, 60, trained=trained).model.detail == ()
    assert planned(replace(STREETS, has_objects=True), 60, trained=trained).model.objects


def test_the_encoders_name_fits_a_model_with_either_head():
    trained = PRESETS["dinov2-small"].replace(head="tokens")
    assert planned(STREETS, 60, "dinov2-small", trained=trained).stages[0].window == 1


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        ({"sizes": STREETS.sizes}, "take the whole budget"),
        ({"validation_sizes": ()}, "no labelled image is held out"),
        ({"is_sparse": True}, "sparse labels"),
        ({"thickness": (60.0, 5.0, 5.0)}, "neither a frozen encoder"),
    ],
)
def test_a_plan_says_why_it_leaves_unlabelled_images_out(facts, why):
    few = replace(STREETS, sizes=STREETS.sizes[:4], unlabelled_pixels=10**8)
    used, unused = planned(few, 60), planned(replace(few, **facts), 60)
    assert [stage.unlabelled > 0 for stage in used.stages] == [False, True]
    assert used.unlabelled_views > unused.unlabelled_views == 0
    assert why in unused.reasons["unlabelled"]
    assert unused.differences(planned(replace(few, **facts, unlabelled_pixels=0), 60)) == []


def test_the_cache_limit_bounds_the_views():
    assert planned(STREETS, 1200, cache=10**8).cached_views < 100


def test_only_borrowed_validation_images_are_refitted_on():
    assert planned(VESSELS, 300).stages[-1].refit
    assert not planned(replace(VESSELS, may_refit=False), 300).stages[-1].refit


@given(st.integers(1, 5000), st.sampled_from([STREETS, VESSELS, FIELDS]), st.sampled_from(["auto", "unet", "vit-256"]))
def test_steps_are_met_exactly(steps, profile, model):
    assert with_steps(planned(profile, 0.09 * steps, model), steps).steps == steps


@pytest.mark.parametrize("upright", [False, True])
def test_labels_that_depend_on_height_forbid_turns(tmp_path, upright):
    for index in range(14):
        save(tmp_path / "images" / f"{index}.png", noise(index))
        save(tmp_path / "masks" / f"{index}.png", stripes((0, 1)).T.copy() if upright else stripes((0, 1)))
    assert planned(profile_of(read_catalog(tmp_path, DataOptions())), 60).augment.turn != upright


def test_overrides_reach_any_field_and_unknown_keys_are_errors():
    plan = planned(STREETS, 60)
    changed = plan.override({"stages.head.rate": "1e-2", "augment.turn": "true", "model.detail": "[8,16]", "seed": 4})
    assert changed.stages[0].rate == 0.01
    assert changed.augment.turn is True
    assert changed.model.detail == (8, 16)
    assert changed.seed == 4
    for key, value, cause in (
        ("model.scael", 1, "scale"),
        ("stages.x.steps", 1, "choices are: head"),
        ("seed.x", 1, "none"),
        ("model.overlap", 9999, "less than"),
    ):
        with pytest.raises(MaskwrightError, match=cause):
            plan.override({key: value})


def test_a_refit_follows_the_changes_to_its_stage_except_in_its_schedule():
    plan = planned(STREETS, 60)
    plan = plan.replace(stages=tuple(split_for_refit(plan.stages[0].replace(name="a", steps=100, window=1))))
    changes = {"a-refit.dice": 0, "a.dice": 3, "a.batch": "7", "a.rate": "0.5", "a.steps": 9, "a.end_rate": 1}
    _, refit = plan.override({f"stages.{key}": value for key, value in changes.items()}).stages
    assert (refit.dice, refit.batch, refit.rate, refit.steps, refit.end_rate) == (0, 7, pytest.approx(0.2), 35, 0)


def test_weights_that_have_trained_keep_their_shape_and_get_a_third_of_the_rates():
    fresh = planned(VESSELS, 20000)
    tuned = planned(VESSELS, 20000, trained=PRESETS["tiny"])
    assert fresh.model.detail != PRESETS["tiny"].detail
    assert tuned.model.detail == PRESETS["tiny"].detail
    assert tuned.stages[0].rate == pytest.approx(fresh.stages[0].rate / 3)


def test_every_process_gets_the_least_batch_of_the_model():
    assert planned(STREETS, 60, "fpn", processes=8).stages[0].batch == 8
    assert planned(STREETS, 60, "pspnet", processes=8).stages[0].batch == 16


def test_planning_any_model_loads_no_torch():
    program = """
import sys
from maskwright.models.families import PRESETS
from maskwright.planning.inputs import Machine, NominalSpeed
from maskwright.planning.model_choice import choose_model
from maskwright.planning.planner import make_plan
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request

profile = Profile(((400, 500),) * 9, ((400, 500),), True, (0.6, 0.4), (60.0, 30.0), 0.3)
for name in [*PRESETS, "custom"]:
    request = Request(model=name, steps=500)
    make_plan(profile, choose_model(profile, request), request, Machine(NominalSpeed(500), "fp32", 10**10, predict=None))
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
