"""Properties of the planner, over assumed speeds from a laptop to 8 H100s."""

import math
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskwright.models.encoders import token_grid
from maskwright.planning.frozen_encoder import encoder_work
from maskwright.planning.inputs import Machine, NominalSpeed
from maskwright.planning.model_choice import choose_model
from maskwright.planning.planner import make_plan
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request

STREETS = Profile(((360, 480),) * 367, ((360, 480),) * 101, False, (0.6, 0.3, 0.1), (60.0, 30.0, 8.0), 0.3)
FIELDS = Profile(((900, 900),) * 17, ((900, 900),) * 3, True, (0.7, 0.3), (70.0, 40.0), 0.0)
VESSELS = replace(FIELDS, fractions=(0.93, 0.07), thickness=(70.0, 6.0))
SCENES = Profile(((512, 512),) * 40_000, ((512, 512),) * 200, False, (1 / 150,) * 150, (20.0,) * 150, 0.3)
FEWER_SCENES = replace(SCENES, sizes=SCENES.sizes[:600])
LAPTOP = NominalSpeed(1)


def step_work(spec, stage):
    """In a laptop's seconds. A wider detail network costs more."""
    widening = 1 + (sum(spec.detail) - 192) / 400 if stage.kind == "detail" else 1
    return LAPTOP.step(spec, stage) * widening * (2.5 if stage.kind == "whole" and "base" in str(spec.encoder) else 1)


def encoding_work(spec, height, width):
    return 2e-4 * encoder_work(math.prod(token_grid(spec, height, width))) * (2.5 if "base" in spec.encoder else 1)


@dataclass(frozen=True)
class Assumed:
    seconds: float
    encoder: float = 1
    steps: float = 1
    """How many times as fast as a laptop."""
    gpus: int = 0
    launch: float = 0
    """The seconds that Python needs for any step."""

    def left(self):
        return self.seconds

    def encode(self, spec, height, width):
        return encoding_work(spec, height, width) / self.encoder / max(self.gpus, 1)

    def step(self, spec, stage):
        return max(self.launch, step_work(spec, stage) / self.steps / max(self.gpus, 1))


def h100s(seconds, gpus=1):
    return Assumed(seconds, encoder=100, steps=100, gpus=gpus, launch=0.006)


def planned(profile, speed, model="auto", trial=None):
    request = Request(model=model, seconds=speed.seconds)
    machine = Machine(speed, "bf16", 10**10, processes=max(speed.gpus, 1), gpus=speed.gpus, predict=None, trial=trial)
    return make_plan(profile, choose_model(profile, request), request, machine)


def work_by_stage(plan):
    """A refit counts as part of its stage."""
    work = dict.fromkeys(("head", "detail", "whole"), 0.0)
    for stage in plan.stages:
        work[stage.kind] += stage.steps * step_work(plan.model, stage)
    return work


def tokens_encoded(plan):
    return plan.cached_views * math.prod(token_grid(plan.model, plan.view, plan.view))


def exponents(most):
    return st.floats(0, math.log(most)).map(math.exp)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.sampled_from([(STREETS, "auto"), (FIELDS, "auto"), (VESSELS, "auto"), (FEWER_SCENES, "auto"), (FIELDS, "fpn")]),
    st.builds(
        Assumed,
        exponents(300).map(lambda times: 40 * times),
        exponents(100),
        exponents(100),
        st.sampled_from([0, 1, 2, 4]),
        st.sampled_from([0, 0.006]),
    ),
    st.sampled_from(["seconds", "encoder", "steps", "gpus"]),
    exponents(10),
)
def test_more_speed_or_time_gives_no_stage_less(case, speed, more_of, factor):
    profile, model = case
    more = 2 * speed.gpus if more_of == "gpus" else factor * getattr(speed, more_of)
    before, after = (planned(profile, one, model) for one in (speed, replace(speed, **{more_of: more})))
    for kind, work in work_by_stage(before).items():
        if kind == "head" and not before.model.detail:  # It had the time that was too short for a detail network.
            work = 0 if after.model.detail else 0.9 * work
        assert work_by_stage(after)[kind] >= 0.98 * work  # Steps are whole.
    if before.cached_views:
        assert after.model.scale >= before.model.scale
        assert after.model.scale > before.model.scale or tokens_encoded(after) > 0.8 * tokens_encoded(before)


def test_a_faster_encoder_leaves_the_head_its_steps():
    laptop, fast, fastest = (planned(STREETS, Assumed(60, encoder=times)) for times in (1, 8, 30))
    assert 0.98 * laptop.stages[0].steps <= fast.stages[0].steps
    assert 0.98 * laptop.stages[0].steps <= fastest.stages[0].steps
    assert laptop.stages[0].steps > 1000


@pytest.mark.parametrize("model", ["auto", "tiny", "fpn"])
def test_the_batch_grows_with_the_gpus(model):
    batches = [planned(STREETS, h100s(3600, gpus), model).stages[-1].batch for gpus in (1, 2, 8)]
    assert batches[0] > planned(STREETS, Assumed(3600), model).stages[-1].batch
    assert batches == [batches[0], 2 * batches[0], 8 * batches[0]]


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 8])
def test_a_long_run_learns_from_all_the_data(gpus):
    plan = planned(SCENES, h100s(3 * 3600, gpus))
    last = plan.stages[-1]
    assert last.kind == "whole", "Only this stage draws from every image."
    assert last.steps * last.batch * last.crop**2 > 5 * 512**2 * len(SCENES.sizes)
    assert plan.cached_views > 2000 > plan.detail_views


def test_a_gpu_gets_the_larger_encoder_and_fine_tunes_where_a_laptop_does_neither():
    def trial(spec, depths):
        return {depth: 0.6 + 0.03 * ("base" in spec.encoder) + depth / 100 for depth in depths}

    laptop, gpu = (planned(STREETS, speed, trial=trial) for speed in (Assumed(600), h100s(600)))
    assert (laptop.model.encoder, laptop.stages[-1].kind) == ("dinov2-small", "detail")
    assert (gpu.model.encoder, gpu.stages[-1].kind) == ("dinov2-base", "whole")


@given(
    st.integers(2, 1024),
    st.integers(1, 512),
    st.sampled_from(["auto", "tiny", "unet", "compact"]),
    st.sampled_from([60, 20_000]),
)
def test_tiles_and_batches_are_shaped_to_the_classes_and_bands(classes, bands, model, seconds):
    profile = Profile(((3000, 3000),) * 3, (), False, (1 / classes,) * classes, (200.0,) * classes, 0.0, bands=bands)
    plan = planned(profile, Assumed(seconds), model)
    float_bytes = 4 * (classes + bands)
    assert plan.model.tile**2 * float_bytes < 140e6
    assert all(stage.batch * stage.crop**2 * float_bytes < 90e6 for stage in plan.stages if stage.kind != "head")
