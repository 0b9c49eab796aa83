"""The planner's rules, one at a time. test_planner.py has whole plans."""

from dataclasses import replace

import pytest

from maskwright import MaskwrightError
from maskwright.models.families.tokens import HEAD_STAGE
from maskwright.planning.distillation import student_request, teacher_seconds
from maskwright.planning.inputs import budget_seconds, choose_precision, parse_time
from maskwright.planning.model_choice import is_thin
from maskwright.planning.stages import fit_crop, split_for_refit
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request

SMALL = Profile(((70, 70),) * 4, (), False, (0.9, 0.1), (30.0, 10.0), 0.0)


@pytest.mark.parametrize(
    ("time", "seconds"), [("90s", 90), ("1.5 min", 90), ("1h30m", 5400), ("2 hours", 7200), ("0:01:30", 90), (7, 7)]
)
def test_times_are_read_in_any_unit(time, seconds):
    assert parse_time(time) == seconds


@pytest.mark.parametrize("text", ["10", "5ms", "0s", "-1m", "soon"])
def test_times_need_a_unit(text):
    with pytest.raises(MaskwrightError, match="90s"):
        parse_time(text)


def test_without_a_budget_the_size_of_the_data_chooses_one():
    assert budget_seconds(Request(), SMALL) == 120
    assert budget_seconds(Request(), replace(SMALL, sizes=((20000, 20000),))) == 1800
    assert budget_seconds(Request(seconds=7), SMALL) == 7
    assert budget_seconds(Request(steps=7), SMALL) is None


def test_a_structure_is_thin_only_in_an_image_too_large_to_enlarge():
    assert is_thin(6, side=900)
    assert not is_thin(6, side=100)
    assert not is_thin(12, side=900)
    assert is_thin(12, side=3000)


def test_a_crop_is_hardly_larger_than_the_images():
    assert fit_crop(SMALL, 160) == 96
    assert fit_crop(SMALL, 40) == 64


def test_a_refit_takes_the_last_third_of_the_steps_at_a_lower_rate():
    held_out, refit = split_for_refit(HEAD_STAGE.replace(steps=100))
    assert held_out.steps == 65
    assert not held_out.refit
    assert held_out.end_rate > 0
    assert refit.steps == 35
    assert refit.refit
    assert refit.rate < held_out.rate


def test_half_precision_is_for_hardware_that_has_it():
    assert choose_precision(gpu=False, native_bf16=True) == "bf16"
    assert choose_precision(gpu=True, native_bf16=False) == "fp16"
    assert choose_precision(gpu=False, native_bf16=False) == "fp32"


def test_a_teacher_gets_more_time_for_unlabelled_images_and_no_limit_under_steps():
    timed = Request(seconds=100)
    assert teacher_seconds(timed, has_unlabelled=False) < teacher_seconds(timed, has_unlabelled=True) < 50
    assert teacher_seconds(Request(steps=5), has_unlabelled=True) == float("inf")


def test_a_student_is_planned_for_less_time_since_its_steps_are_slower():
    assert student_request(Request(seconds=130), spent=20).seconds == pytest.approx(120)
    assert student_request(Request(steps=5), spent=20) == Request(steps=5)
