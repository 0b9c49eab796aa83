"""`--fps`, and the trials that choose an encoder, on a machine of assumed speeds."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskwright import MaskwrightError
from maskwright.planning.inputs import Machine, NominalSpeed
from maskwright.planning.model_choice import choose_model
from maskwright.planning.planner import make_plan
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request

SIZE = (400, 500)
STREETS = Profile((SIZE,) * 300, (SIZE,) * 40, False, (0.6, 0.3, 0.1), (60.0, 30.0, 12.0), 0.3)
FEW_STREETS = replace(STREETS, sizes=(SIZE,) * 20)


def prediction_seconds(spec, size):
    if spec.head in ("tokens", "conv"):
        return 0.02 + 0.1 * spec.guided + 0.25 * spec.scale**2 * (spec.blocks or 12) / 12
    return 0.009 + 0.02 * spec.scale**2 if spec.encoder else 0.002 * len(spec.detail)


def planned(profile=STREETS, seconds=600, trial=None, precision="fp32", **request):
    speed = NominalSpeed(1)
    speed.left = lambda: seconds
    request = Request(seconds=seconds, **request)
    machine = Machine(speed, precision, 10**10, predict=prediction_seconds, trial=trial)
    return make_plan(profile, choose_model(profile, request), request, machine)


@given(st.floats(0.1, 85), st.sampled_from([60, 600, 20000]))
def test_a_plan_meets_its_rate(fps, seconds):
    assert prediction_seconds(planned(seconds=seconds, fps=fps).model, SIZE) <= 1 / fps


@pytest.mark.parametrize("fps", [2, 5, 7])
def test_the_rate_counts_the_filter_that_sparse_labels_add(fps):
    model = planned(replace(STREETS, is_sparse=True), fps=fps).model
    assert model.guided == (model.head == "tokens")
    assert prediction_seconds(model, SIZE) <= 1 / fps


def test_the_scale_gives_way_first_then_the_kind_of_model_and_then_the_students_scale():
    free, easy, brisk, fast, faster, fastest = (planned(fps=fps).model for fps in (None, 0.5, 8, 21, 40, 70))
    assert easy.scale == free.scale > brisk.scale
    assert brisk.blocks is None
    assert (fast.head, fast.scale) == ("compact", 1)
    assert faster.head == "compact"
    assert faster.scale < 1
    assert fastest.encoder is None


def test_a_model_that_was_asked_for_gives_up_blocks_or_scale():
    assert planned(fps=21, model="dinov2-small").model.blocks < 12
    assert planned(fps=40, model="compact").model.scale < 1


@pytest.mark.parametrize(
    ("profile", "stages"),
    [
        (replace(FEW_STREETS, may_refit=True, unlabelled_pixels=10**8), ["whole", "unlabelled", "unlabelled-refit"]),
        (replace(FEW_STREETS, may_refit=True, is_sparse=True), ["whole", "whole-refit"]),
    ],
)
def test_a_student_has_a_teacher_for_pixels_without_labels_and_both_fit_the_budget(profile, stages):
    plan = planned(profile, fps=30)
    teacher = plan.teacher.plan
    assert (plan.model.head, teacher.model.encoder) == ("compact", "dinov2-small")
    assert [stage.name for stage in plan.stages] == stages == list(plan.timing.stages)
    assert not any(stage.refit for stage in teacher.stages)
    assert [plan.is_taught(stage) for stage in plan.stages] == [profile.is_sparse, *[True] * (len(stages) - 1)]
    assert plan.override({"teacher.plan.stages.head.steps": 7}).teacher.plan.stages[0].steps == 7
    students = sum(times.steps + times.after for times in plan.timing.stages.values())
    assert 0.9 * 600 < teacher.seconds + plan.timing.encoding + students <= 600


def test_a_student_has_no_teacher_for_full_labels_or_where_nothing_could_judge_one():
    assert planned(fps=30).teacher is None
    assert planned(replace(STREETS, unlabelled_pixels=10**8), fps=30).teacher is None  # The labels fill the time.
    few = replace(FEW_STREETS, unlabelled_pixels=10**8)
    assert planned(few, model="compact").teacher is not None
    assert planned(few, model="compact", custom_loss=True).teacher is None
    assert planned(few, model="compact", teacher="trained already").teacher is None
    assert planned(replace(few, unlabelled_pixels=10**5), model="compact").teacher is None
    plan = planned(replace(STREETS, validation_sizes=(), unlabelled_pixels=10**8), fps=30)
    assert plan.teacher is None
    assert "no labelled image is held out" in plan.reasons["unlabelled"]


def test_a_rate_out_of_reach_is_refused_with_the_best_there_is():
    with pytest.raises(MaskwrightError, match=r"--fps 500 cannot be met.*500 x 400.*about 87 images a second"):
        planned(fps=500)


@pytest.mark.parametrize("asked", [{"model": "dinov2-small"}, {"changes": {"model.scale": 1}}])
def test_a_model_that_was_asked_for_is_not_swapped_for_a_faster_one(asked):
    with pytest.raises(MaskwrightError, match="leave the choice"):
        planned(fps=40, **asked)


@pytest.mark.parametrize(
    ("scores", "blocks"),
    [
        ({12: 0.6, 9: 0.55, 6: 0.45}, None),
        ({12: 0.6, 9: 0.6, 6: 0.5}, 9),
        ({12: 0.6, 9: 0.61, 6: 0.598}, 6),
        ({}, None),
    ],
)
def test_blocks_are_left_out_only_where_a_trial_shows_that_they_add_nothing(scores, blocks):
    assert planned(seconds=300, fps=1, trial=lambda *_: scores).model.blocks == blocks
    assert planned(seconds=300, trial=lambda *_: scores).model.blocks is None


@pytest.mark.parametrize(
    ("seconds", "base", "model", "encoder"),
    [
        (3000, {12: 0.63}, "auto", "dinov2-base"),
        (3000, {12: 0.603}, "auto", "dinov2-small"),
        (3000, {}, "auto", "dinov2-small"),
        (3000, {12: 0.63}, "dinov2-small", "dinov2-small"),
        (250, {12: 0.63}, "auto", "dinov2-small"),
    ],
)
def test_the_larger_encoder_needs_spare_time_and_a_lead_in_a_trial(seconds, base, model, encoder):
    def trial(spec, _):
        return base if spec.encoder == "dinov2-base" else {12: 0.6}

    assert planned(FEW_STREETS, seconds, trial, model=model).model.encoder == encoder
