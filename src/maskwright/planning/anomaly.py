"""The plan of `--anomaly`: the encoder's scale, and how many good images go into the memory bank."""

import math
from dataclasses import replace

import numpy as np

from maskwright.errors import count
from maskwright.models.encoders import encoder_of, token_grid
from maskwright.planning.inputs import Machine, budget_seconds, usable
from maskwright.planning.model_choice import ModelChoice, meet_frame_rate
from maskwright.planning.profile import typical_side, typical_size
from maskwright.planning.scale import at_scale
from maskwright.schema.plan import Augment, ModelSpec, Plan, Stage, StageTimes, Timing
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request
from maskwright.schema.window import tiles

STAGE = "bank"
AFTER_ENCODING = 0.25
"""Choosing the bank and the threshold takes this fraction of the encoder's time."""
_SIDE_TOKENS = (64, 56, 48, 40, 32, 28, 24, 20, 16, 12, 8)
"""The sides at which a typical image may be seen."""
_USUAL_SIDE = 32
"""Under `--steps`, at most."""
_MIN_SIDE = 20
"""Small images are enlarged to this, and no further. Only `--fps` goes lower."""
_ENOUGH_IMAGES = 64
"""With time for so many, further time buys a larger scale before it buys more images."""
_TOKENS_PER_ENTRY = 8
_BANK_SIZES = (8192, 16384)
_MAX_TOKENS = 2_000_000
_MAX_SCALE = 8.0


def plan_anomaly(profile: Profile, model: ModelChoice, request: Request, machine: Machine) -> Plan:
    """A step is one good image."""
    seconds, fixed = budget_seconds(request, profile), "scale" in model.fixed
    specs = [at_scale(profile, model.spec, model.spec.scale)] if fixed else _by_scale(profile, model.spec)
    reasons = {"model": model.reason}
    if request.fps:
        fast = meet_frame_rate(profile, model, request.fps, machine, [replace(model, spec=spec) for spec in specs])
        specs, reasons["speed"] = specs[specs.index(fast.spec) :], str(fast.speed_reason)
    specs = [spec for spec in specs if _side_tokens(profile, spec) >= _MIN_SIDE] or specs[:1]

    def image_seconds(spec: ModelSpec) -> float:
        windows = tiles(*typical_size(profile.sizes), spec.tile, spec.overlap)
        return len(windows) * machine.speed.encode(spec, windows[0].height, windows[0].width)

    def affordable(spec: ModelSpec) -> int:
        each = image_seconds(spec) * (1 + AFTER_ENCODING)
        return int(usable(machine.speed.left()) / each)

    if request.steps is None:
        spec = next((one for one in specs if affordable(one) >= min(profile.cases, _ENOUGH_IMAGES)), specs[-1])
    else:
        spec = next((one for one in specs if _side_tokens(profile, one) <= _USUAL_SIDE), specs[-1])
    tokens = math.prod(token_grid(spec, *typical_size(profile.sizes)))
    most = min(_MAX_TOKENS, machine.cache_bytes // (2 * encoder_of(spec).width)) // tokens
    images = min(profile.cases, max(2, request.steps or most))
    expected = images if request.steps else min(images, max(2, affordable(spec)))
    if "bank" not in model.fixed:
        bank = np.clip(expected * tokens // _TOKENS_PER_ENTRY, *_BANK_SIZES)
        spec = spec.replace(bank=int(min(bank, expected * tokens)))
    reasons[STAGE] = (
        f"{spec.bank:,} patch features from {'about ' * (expected < images)}{count(expected, 'good image')}. "
        "The threshold is set by leave-one-out."
    )
    times = StageTimes(steps=expected * image_seconds(spec))
    return Plan(
        model=spec,
        stages=(Stage(name=STAGE, kind="head", steps=images, batch=machine.processes, rate=0),),
        augment=Augment(mirror=False),
        validations=0,
        precision=machine.precision,
        seconds=seconds,
        timing=None if seconds is None else Timing(stages={STAGE: times}),
        reasons=reasons,
    )


def _side_tokens(profile: Profile, spec: ModelSpec) -> int:
    return round(typical_side(profile) * spec.scale / encoder_of(spec).stride)


def _by_scale(profile: Profile, spec: ModelSpec) -> list[ModelSpec]:
    """Largest first."""
    scales = {side: round(side * encoder_of(spec).stride / typical_side(profile), 3) for side in _SIDE_TOKENS}
    useful = [min(scale, _MAX_SCALE) for side, scale in scales.items() if scale <= 1 or side <= _MIN_SIDE]
    return [at_scale(profile, spec, max(scale, 0.02)) for scale in useful]
