"""Lengths that are fixed by the clock, on a clock that the test turns."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskwright.models.families.tokens import HEAD_STAGE
from maskwright.planning.pacing import Pace
from maskwright.planning.stages import split_for_refit
from maskwright.schema.plan import StageTimes, Timing
from maskwright.training import schedule as course
from maskwright.training.schedule import Pacer, StageSchedule, make_schedule

BUDGET = 120
PLANNED_STEP = 0.1
STAGES = split_for_refit(HEAD_STAGE.replace(steps=1000))
TIMING = Timing(stages={stage.name: StageTimes(steps=stage.steps * PLANNED_STEP, before=3) for stage in STAGES})


def run(step_seconds, started_at=10):
    """Each stage with the rate of each step and the stage as it stood after that step; and the time at the end."""
    now = started_at
    records = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(course, "perf_counter", lambda: now)
        for stage in STAGES:
            now += 3
            running = StageSchedule(stage, 4, Pacer(Pace(BUDGET, TIMING, asked=()), lambda: now))  # noqa: B023
            steps = []
            while len(steps) < running.stage.steps:
                rate = running.lr(len(steps))
                now += step_seconds(now)
                running.after_step()
                steps.append((rate, running.stage, running.validates(len(steps) + 1)))
            records.append(steps)
    return records, now


@given(st.floats(0.3, 5), st.floats(1, 4), st.floats(2, 30))
def test_the_budget_is_met_however_wrong_the_probe_was_and_after_a_busy_start(error, busy, started_at):
    _, end = run(lambda now: PLANNED_STEP * error * (busy if now < started_at + 10 else 1), started_at)
    assert 0.95 * BUDGET < end < BUDGET


@given(st.floats(0.3, 3), st.floats(20, 115))
def test_the_budget_is_met_if_the_speed_changes_while_the_rate_falls(factor, moment):
    _, end = run(lambda now: PLANNED_STEP * (factor if now > moment else 1))
    assert 0.93 * BUDGET < end < 1.05 * BUDGET


@pytest.mark.parametrize("moment", [95, 105, 115])
def test_a_stage_ends_at_the_budget_if_the_machine_becomes_very_busy(moment):
    _, end = run(lambda now: PLANNED_STEP * (10 if now > moment else 1))
    assert end < 1.05 * BUDGET


def test_a_bent_fall_has_no_jump_and_reaches_its_end():
    records, _ = run(lambda now: PLANNED_STEP * (2 if now > 100 else 1))
    stage = records[-1][-1][1]
    rates = [rate for rate, _, _ in records[-1]][stage.hold_steps :]
    assert stage.bends
    assert all(0 < earlier - later < 0.02 * stage.rate for earlier, later in pairwise([*rates, 0]))


@pytest.mark.parametrize("late", [0.5, 1, 2])
@pytest.mark.parametrize("error", [0.4, 1, 3, 100])
def test_the_stage_as_it_stands_at_any_step_repeats_the_steps_so_far(error, late):
    records, _ = run(lambda now: PLANNED_STEP * error * (late if 50 < now < 100 else 1))
    for steps in records:
        for done in [*range(1, len(steps), 37), len(steps)]:
            stage = steps[done - 1][1]
            again, schedule = StageSchedule(stage, 4, None), make_schedule(stage)
            assert [schedule(step) for step in range(done)] == [rate for rate, _, _ in steps[:done]]
            assert [again.validates(step + 1) for step in range(done)] == [validated for *_, validated in steps[:done]]
        assert steps[-1][2]


@pytest.mark.parametrize(
    ("waited", "asked", "cause"),
    [(90, (), "waited 90 s for a free core"), (1, ["stages.head.steps"], "--set"), (1, ["seed"], "more --time")],
)
def test_an_overrun_is_told_with_its_size_and_its_cause(waited, asked, cause):
    pace = Pace(BUDGET, TIMING, asked)
    assert pace.overrun({"reading": 30, "training": 92}, waited, compiled=False) is None
    said = pace.overrun({"reading": 70, "training": 90}, waited, compiled=False)
    assert "40 s over the budget of 2 min (reading 70 s, training 90 s)" in said
    assert cause in said


def test_a_length_that_the_user_has_set_is_kept():
    assert Pace(BUDGET, TIMING, asked=["stages.head.rate"]).sets_length(STAGES[0])
    assert not Pace(BUDGET, TIMING, asked=["stages.head.steps"]).sets_length(STAGES[0])


def test_a_delay_does_not_drop_the_planned_views_of_a_few_images():
    pace, plan = Pace(BUDGET, TIMING.replace(encoding=2), asked=()), SimpleNamespace(cached_views=8)
    assert not pace.has_encoded_enough(plan, views=3, seconds=5)
    assert pace.has_encoded_enough(plan, views=8, seconds=5)
    assert pace.has_encoded_enough(plan, views=3, seconds=BUDGET / 3)
