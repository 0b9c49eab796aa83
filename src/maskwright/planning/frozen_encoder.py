"""Plans for a frozen encoder: encode once and train a head; with time to spare, add a detail network, and fine-tune.

Each part takes its fraction of the time or the seconds that it can use, whichever is less. What it can use depends on
the data alone. So neither more time nor a faster part leaves the encoder with less work done.
"""

import math
from typing import NamedTuple

import numpy as np

from maskwright.errors import count
from maskwright.models.encoders import encoder_of, token_grid
from maskwright.models.families.tokens import MAX_HEAD_BANDS
from maskwright.planning import unlabelled
from maskwright.planning.inputs import Draft, Overhead, PlannerInput, usable
from maskwright.planning.profile import mean_tile_area, tile_sizes, total_pixels, typical_size, typical_thickness
from maskwright.planning.scale import SCALES, at_scale, useful_scales, view_side
from maskwright.planning.stages import (
    TimedStages,
    Validation,
    crops_reason,
    detail_stage,
    fill_time,
    forward_seconds,
    grow_batch,
    grow_detail,
    head_stage,
    less_validation,
    plan_validation,
    tuning_stage,
    wants_refit,
    with_bounded_batch,
)
from maskwright.schema.plan import REFIT_SUFFIX, ModelSpec, Stage
from maskwright.schema.profile import Profile, Size

_FRACTIONS = (0.6, 0.4)
"""Of the time, the most for encoding and for the head."""
_FRACTIONS_WITH_UNLABELLED = (0.47, 0.53)
_FRACTIONS_BEFORE_DETAIL = (0.48, 0.18)
_FRACTIONS_WITH_OBJECTS = (0.33, 0.08)
"""Only the detail network learns to tell objects apart."""
_TUNING_FRACTION_OF_SURPLUS = 0.75
_ATTENTION_TOKENS = 1500
"""In a tile of this many tokens, attention costs as much as all else."""
_CACHE_FRACTION = 0.7
"""Of the disk cache. The rest is for decoded pixels."""
_FLOAT16_BYTES = 2
_CONTEXT_BYTES = 700e6
"""The memory for the head's answers, which the detail network trains on."""
_CONTEXT_BYTES_PER_TOKEN_AND_CLASS = 16 * _FLOAT16_BYTES
MIN_VIEWS = 2
_VIEWS_OF_A_TILE = 4
"""How often it pays to encode each place, in another crop or orientation."""
_COVERING_BEFORE_ENLARGING = 1.5
_MAX_VIEWS = 5000
_HEAD_EPOCHS = 8
_USEFUL_HEAD_STEPS = (400, 10_000)
"""The least and the most."""
_MIN_DETAIL_STEPS = 150
_USEFUL_DETAIL_STEPS = 1500
"""Beyond these, a second of fine-tuning gains more than a second of the detail network."""
_MIN_TUNING_STEPS = 200
"""Fewer are not worth a stage."""
_VALIDATION_FOR_UNLABELLED = 0.04
"""Of the time."""
_SECONDS_TO_SAVE = 0.4
_READ_TOKEN_SECONDS = 8e-6
_HEAD_FORWARD_FRACTION = 0.4
_WIDE_CROPS_FROM_STEPS = 2500
_DETAIL_WIDTHS_FROM_STEPS = {1500: (32, 64, 96, 128), 20_000: (48, 96, 128, 192)}
_HEAD_REASON = "trains on the frozen encoder's cached features, with a class-balanced loss."
_TUNING_REASON = "the budget allows fine-tuning the encoder end to end. It is kept only if validation improves."


class Seconds(NamedTuple):
    """For each part."""

    encoding: float
    head: float
    detail: float
    tuning: float = 0.0


def detail_has_a_job(profile: Profile) -> bool:
    """One that a head cannot do: telling objects apart, finding the edges of sparse labels, or seeing every band."""
    return profile.has_objects or profile.is_sparse or profile.bands > MAX_HEAD_BANDS


def needs_detail(inputs: PlannerInput, spec: ModelSpec) -> bool:
    return bool(spec.detail) and (detail_has_a_job(inputs.profile) or "detail" in inputs.fixed)


def max_fractions(inputs: PlannerInput, spec: ModelSpec) -> tuple[float, float]:
    """Of the time, for encoding and for the head."""
    if spec.objects:
        return _FRACTIONS_WITH_OBJECTS
    if needs_detail(inputs, spec):
        return _FRACTIONS_BEFORE_DETAIL
    return _FRACTIONS_WITH_UNLABELLED if unlabelled.useful_views(inputs.profile, spec) else _FRACTIONS


def _allot(seconds: float, useful: Seconds, fractions: tuple[float, float]) -> Seconds:
    """The detail network gets what is left, and the encoder is fine-tuned only in time that this has no need of."""
    encoding_fraction, head_fraction = fractions
    encoding = min(encoding_fraction * seconds, useful.encoding)
    head = min(head_fraction * seconds, useful.head)
    rest = seconds - encoding - head
    tuning = _TUNING_FRACTION_OF_SURPLUS * max(rest - useful.detail, 0)
    return Seconds(encoding, head, rest - tuning, tuning)


def encoder_work(tokens: int) -> float:
    """The encoder's cost for one tile, in no unit. The second term is attention."""
    return tokens * (1 + tokens / _ATTENTION_TOKENS)


class ViewCost(NamedTuple):
    """Of the mean view."""

    encoding: float
    """In seconds."""
    tokens: float
    covering: float
    """How many such views it takes to cover the training images once."""

    @property
    def seconds(self) -> float:
        """With loading its tokens for the head. On a GPU, that outweighs the encoder."""
        return self.encoding + _READ_TOKEN_SECONDS * self.tokens


class EncoderCost(NamedTuple):
    """From one timed view, the time for views at any scale."""

    seconds_per_work: float

    @classmethod
    def timed(cls, inputs: PlannerInput, spec: ModelSpec) -> "EncoderCost":
        height, width = typical_size(_view_sizes(inputs.profile, spec))
        return cls(inputs.speed.encode(spec, height, width) / encoder_work(math.prod(token_grid(spec, height, width))))

    def of_views(self, profile: Profile, spec: ModelSpec) -> ViewCost:
        sizes = _view_sizes(profile, spec)
        tokens = [math.prod(token_grid(spec, *size)) for size in sizes]
        work = float(np.mean([encoder_work(number) for number in tokens]))
        covering = total_pixels(profile.sizes) * len(sizes) / total_pixels(sizes)
        return ViewCost(self.seconds_per_work * work, float(np.mean(tokens)), covering)


def _view_sizes(profile: Profile, spec: ModelSpec) -> list[Size]:
    side = view_side(profile, spec)
    if side is None:
        return tile_sizes(profile.sizes, spec.tile, profile.bands)
    return [(min(height, side), min(width, side)) for height, width in profile.sizes]


def allowed_scales(inputs: PlannerInput, spec: ModelSpec) -> list[ModelSpec]:
    """The model at each scale from the one that the data calls for to the largest that is worth spare time."""
    if "scale" in inputs.fixed:
        return [at_scale(inputs.profile, spec, spec.scale)]
    low, high = (min(scale, inputs.max_scale) for scale in useful_scales(inputs.profile, spec))
    scales = sorted({low, high, *(scale for scale in SCALES if low < scale < high)})
    return [at_scale(inputs.profile, spec, scale) for scale in scales]


def _growth_by_refit(profile: Profile) -> float:
    """Held-out images get as many views for their size as the training images."""
    return 1 + wants_refit(profile) * total_pixels(profile.sizes_for_refit) / total_pixels(profile.sizes)


def useful_views(inputs: PlannerInput, spec: ModelSpec, view: ViewCost) -> float:
    """With all the time in the world, and with those for a refit."""
    augment, token_bytes = inputs.augment, _FLOAT16_BYTES * encoder_of(spec).width
    times: float = _VIEWS_OF_A_TILE
    if view_side(inputs.profile, spec) is None or view.covering <= len(inputs.profile.sizes):  # No crop can shift.
        times = min(times, (4 if augment.turn else 1) * (2 if augment.mirror else 1))
    room = _CACHE_FRACTION * inputs.cache_bytes / (view.tokens * token_bytes)
    return max(MIN_VIEWS, min(times * view.covering * _growth_by_refit(inputs.profile), room, _MAX_VIEWS))


def _scale_reason(inputs: PlannerInput, spec: ModelSpec, finest: ModelSpec) -> str:
    seen = f"the encoder's input is resized to {spec.scale:.0%}"
    if "scale" in inputs.fixed:
        return f"{seen}, as given."
    if spec.scale < finest.scale:
        limit = "A larger budget would raise the scale a little"
    elif spec.scale < useful_scales(inputs.profile, spec)[1]:
        limit = "A larger scale would miss --fps"
    else:
        limit = "A larger scale would add little"
    if inputs.profile.is_sparse or inputs.profile.level:  # The profile of slides has capped widths.
        return f"{seen}. {limit}."
    return f"{seen}. The thinner classes are about {typical_thickness(inputs.profile):.0f} pixels wide. {limit}."


def _views_reason(views: int, view: ViewCost, side: int | None) -> str:
    kind = "tile" if side is None else "crop"
    which = "" if side is None else f" of up to {side} pixels"
    times, cached = views / view.covering, f"features are cached for about {count(views, kind)}{which}"
    if times < 1:
        return f"{cached}: {max(times, 0.01):.0%} of the training pixels, with rare classes oversampled."
    return f"{cached}, which cover the training images {times:.1f} times."


def _at_affordable_scale(inputs: PlannerInput, scaled: list[ModelSpec], cost: EncoderCost, seconds: float) -> ModelSpec:
    """The finest at which the time covers the images well, or just once if their labels are sparse."""
    profile = inputs.profile
    times = _growth_by_refit(profile) * (1 if profile.is_sparse else _COVERING_BEFORE_ENLARGING)
    for spec in reversed(scaled[1:]):
        view = cost.of_views(profile, spec)
        if times * view.covering * view.seconds <= seconds:
            return spec
    return scaled[0]


def _useful_seconds(inputs: PlannerInput, finest: ModelSpec, cost: EncoderCost, head: Stage) -> Seconds:
    """Beyond these, a part gains little. The detail network's are endless until it has been timed."""
    view = cost.of_views(inputs.profile, finest)
    views = useful_views(inputs, finest, view) + unlabelled.useful_views(inputs.profile, finest)
    fewest, most = _USEFUL_HEAD_STEPS
    head_steps = min(max(fewest, _HEAD_EPOCHS * views * view.tokens / head.batch), most)
    return Seconds(views * view.seconds, head_steps * inputs.speed.step(finest, head), math.inf)


def plan_on_tokens(inputs: PlannerInput, spec: ModelSpec) -> Draft:
    speed, profile = inputs.speed, inputs.profile
    scaled, fractions = allowed_scales(inputs, spec), max_fractions(inputs, spec)
    head, detail = head_stage(profile, spec), with_bounded_batch(inputs, detail_stage(profile))
    cost = EncoderCost.timed(inputs, scaled[0])
    useful = _useful_seconds(inputs, scaled[-1], cost, head)
    seconds = _allot(less_validation(inputs, usable(speed.left())), useful, fractions)
    has_unlabelled = unlabelled.useful_views(profile, scaled[0]) > 0
    spec = scaled[0] if has_unlabelled else _at_affordable_scale(inputs, scaled, cost, seconds.encoding)

    if not _has_time_for_detail(inputs, spec, detail, seconds.detail):
        spec = spec.replace(detail=())
    useful = useful._replace(detail=_USEFUL_DETAIL_STEPS * speed.step(spec, detail if spec.detail else head))
    seconds = _allot(less_validation(inputs, usable(speed.left())), useful, fractions)
    if spec.detail:
        spec, detail = grow_detail(
            inputs, spec, detail, seconds.detail, _DETAIL_WIDTHS_FROM_STEPS, _WIDE_CROPS_FROM_STEPS
        )
        detail = grow_batch(inputs, spec, detail, seconds.detail)
    tuning = _affordable_tuning(inputs, spec, seconds.tuning)
    view = cost.of_views(profile, spec)
    validation = _validation(inputs, spec, detail, view, tunes=tuning is not None)

    # Seconds become views and steps, now that the probes have taken theirs.
    seconds = _allot(less_validation(inputs, usable(speed.left()), validation), useful, fractions)
    growth, most = _growth_by_refit(profile), useful_views(inputs, spec, view)
    affordable = seconds.encoding / view.seconds
    guessed = unlabelled.affordable_views(
        unlabelled.useful_views(profile, spec), affordable, growth * view.covering, most
    )
    encoded = max(MIN_VIEWS, min(most, affordable - guessed))
    spare = max(affordable - encoded - guessed, 0) * view.seconds + (0 if tuning else seconds.tuning) + seconds.detail
    refit = wants_refit(profile) and tuning is None  # Only the last stage needs one.
    timed = _head_stages(inputs, spec, head, seconds.head + (0 if spec.detail else spare), guessed, refit=refit)
    if spec.detail:
        timed = timed.then(fill_time(speed, spec, detail, spare, crops_reason(detail), refit=refit))
    if tuning:
        timed = timed.then(fill_time(speed, spec, tuning, seconds.tuning, _TUNING_REASON, refit=wants_refit(profile)))

    stages = sorted(timed.stages, key=lambda stage: stage.refit)
    views, most_views = (max(1, int(number / growth)) for number in (encoded, most))
    for_detail = max(
        1, int(_CONTEXT_BYTES / (view.tokens * _CONTEXT_BYTES_PER_TOKEN_AND_CLASS * len(profile.fractions) * growth))
    )
    side = view_side(profile, spec)
    reasons = {"scale": _scale_reason(inputs, spec, scaled[-1]), "tiles": _views_reason(views, view, side)}
    return Draft(
        spec,
        stages,
        validation.tiles,
        reasons | validation.reasons | timed.reasons,
        overheads=_overheads(inputs, spec, stages, views, guessed, view, validation),
        cached_views=views,
        view=side,
        unlabelled_views=guessed,
        detail_views=for_detail if for_detail < most_views else None,
        most_views=most_views,
        encoding_seconds=views * view.encoding,
    )


def _head_stages(
    inputs: PlannerInput, spec: ModelSpec, head: Stage, seconds: float, unlabelled_views: int, *, refit: bool
) -> TimedStages:
    if not unlabelled_views:
        return fill_time(inputs.speed, spec, head, seconds, _HEAD_REASON, refit=refit)
    first, why = unlabelled.FIRST_STAGE_FRACTION * seconds, unlabelled.stage_reason(unlabelled_views)
    timed = fill_time(inputs.speed, spec, head, first, _HEAD_REASON, refit=False)
    return timed.then(fill_time(inputs.speed, spec, unlabelled.stage_after(head), seconds - first, why, refit=refit))


def _has_time_for_detail(inputs: PlannerInput, spec: ModelSpec, stage: Stage, seconds: float) -> bool:
    if needs_detail(inputs, spec):
        return True
    return bool(spec.detail) and seconds > 1 and seconds > _MIN_DETAIL_STEPS * inputs.speed.step(spec, stage)


def _affordable_tuning(inputs: PlannerInput, spec: ModelSpec, seconds: float) -> Stage | None:
    if not seconds or inputs.profile.is_sparse:
        return None
    stage = with_bounded_batch(inputs, tuning_stage(inputs.profile, spec))
    if seconds < _MIN_TUNING_STEPS * inputs.speed.step(spec, stage):
        return None
    return grow_batch(inputs, spec, stage, seconds)


def _overheads(
    inputs: PlannerInput,
    spec: ModelSpec,
    stages: list[Stage],
    views: int,
    guessed: int,
    view: ViewCost,
    validation: Validation,
) -> dict[str, Overhead]:
    """Before its steps, a frozen stage reads its tokens, and the first refit has the held-out images encoded."""
    head, growth = stages[0], _growth_by_refit(inputs.profile)
    reading = views * view.tokens * _READ_TOKEN_SECONDS
    answering = reading + views * view.tokens * _HEAD_FORWARD_FRACTION * inputs.speed.step(spec, head) / head.batch
    refitting = (growth - 1) * views * view.seconds + (reading if spec.detail else 0) + _SECONDS_TO_SAVE
    before = {
        "head": reading,
        "head" + REFIT_SUFFIX: refitting,
        unlabelled.STAGE: guessed * view.seconds,
        unlabelled.STAGE + REFIT_SUFFIX: refitting,
        "detail": answering,
        "detail" + REFIT_SUFFIX: growth * answering,
    }
    validated = [stage.name for stage in stages if not stage.refit]
    after = dict.fromkeys(validated, validation.seconds / len(validated))
    return {stage.name: Overhead(before.get(stage.name, 0.0), after.get(stage.name, 0.0)) for stage in stages}


def _validation(inputs: PlannerInput, spec: ModelSpec, detail: Stage, view: ViewCost, *, tunes: bool) -> Validation:
    """A watched tile is encoded once. Each time it passes the detail network, and the encoder too if that changes."""
    each_time = 0.0
    if spec.detail:
        each_time += forward_seconds(detail, inputs.speed.step(spec, detail), mean_tile_area(inputs.profile, spec.tile))
    if tunes:
        each_time += view.encoding
    if unlabelled.useful_views(inputs.profile, spec):
        least = min(unlabelled.VALIDATION_TILES, int(_VALIDATION_FOR_UNLABELLED * inputs.speed.left() / view.encoding))
        return plan_validation(inputs, spec, once=view.encoding, each_time=each_time, least=max(least, 2))
    return plan_validation(inputs, spec, once=view.encoding, each_time=each_time)
