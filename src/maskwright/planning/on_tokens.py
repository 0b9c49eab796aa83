"""Plans for a frozen encoder: encode once, train a head, train a detail network, and fine-tune if there is time."""

from maskwright.planning import recipes
from maskwright.planning.budget import usable
from maskwright.planning.cached_views import CachedViews, choose_cached_views
from maskwright.planning.draft import Draft, Given, Overhead
from maskwright.planning.measures import mean_tile_area
from maskwright.planning.refit import REFIT_SHARE, SUFFIX, drop_refits
from maskwright.planning.scale import EncoderCost, TileCost, at_least_scale, encoder_work, enlarge
from maskwright.planning.sizing import TimedStages, crops_reason, fill_time, grow_batch, widen_detail
from maskwright.planning.validation import Validation, forward_seconds, plan_validation
from maskwright.schema.plan import ModelSpec, Stage

_FROZEN_SHARE = 0.4
"""Of the time, what the stages before fine-tuning get. It has the rest."""
_LEAST_TUNING_STEPS = 2500
"""Fewer would gain less than the frozen stages lose."""
_PASSES_PER_TUNING_STEP = 3
"""A step costs about this many passes of the encoder, which rules most budgets out without a probe."""
ENCODING_SHARE = 0.44
"""Of the frozen stages' time, the most that encoding gets."""

_HEAD_EPOCHS = 10
_LEAST_USEFUL_HEAD_STEPS = 400
_HEAD_SHARE = 0.18
"""Of the frozen stages' time, the most that the head gets."""

_READ_TOKEN_SECONDS = 1.5e-5
_HEAD_FORWARD_SHARE = 0.4
_HANDLING_WITH_REFIT = 1.9
"""A refit reads nearly all tokens once more."""

_DETAIL_WIDTHS_FROM_STEPS = {1500: (32, 64, 96, 128), 20_000: (48, 96, 128, 192)}

_HEAD_REASON = "it learns the classes from the encoder's descriptions, with extra weight on rare classes."
_TUNING_REASON = "there is time to adapt the encoder itself to these images. That is kept only if it scores better."


def plan_on_tokens(given: Given, spec: ModelSpec) -> Draft:
    speed = given.speed
    total = usable(speed.left())
    detail = recipes.detail_stage(given.profile, speed.left())

    # The encoder's speed decides on fine-tuning, the scale and the views.
    least = at_least_scale(given, spec)
    tunes = _affords_tuning(least.cost, total)
    frozen_seconds = _FROZEN_SHARE * total if tunes else total
    spec, cost, reasons = enlarge(given, least, ENCODING_SHARE * frozen_seconds)
    tile = cost.of_tile(given.profile, spec)
    views = choose_cached_views(given, spec, tile, ENCODING_SHARE * frozen_seconds)
    reasons |= views.reasons

    # The head takes what it needs, and the detail network gets the rest.
    head_step = speed.step(spec, recipes.HEAD_STAGE)
    head_seconds = _head_seconds(head_step, views.tokens, frozen_seconds)
    detail_seconds = frozen_seconds - views.seconds - head_seconds - _handling_seconds(head_step, views)
    if spec.detail:
        spec = widen_detail(given, spec, detail, detail_seconds, _DETAIL_WIDTHS_FROM_STEPS)
        detail = grow_batch(speed, spec, detail, detail_seconds)
    validation = _validation(given, spec, detail, tile, tunes=tunes)
    reasons |= validation.reasons
    detail_seconds -= validation.seconds
    detail_seconds -= total - usable(speed.left())  # What the probes have taken meanwhile.

    # Seconds become steps.
    timed = fill_time(speed, spec, recipes.HEAD_STAGE, head_seconds, _HEAD_REASON, refit=views.refit)
    if spec.detail:
        timed = timed.then(fill_time(speed, spec, detail, detail_seconds, crops_reason(detail), refit=views.refit))
    if tunes:
        spare = total - frozen_seconds
        timed = _with_tuning(given, spec, timed, spare, head_seconds + detail_seconds, refit=views.refit)
    refits_last = sorted(timed.stages, key=lambda stage: stage.refit)
    return Draft(
        spec,
        refits_last,
        validation.tiles,
        reasons | timed.reasons,
        overheads=_overheads(refits_last, views, _handling_seconds(head_step, views), validation),
        cached_views=views.number,
        most_views=views.most,
        encoding_seconds=views.seconds * views.training_share,
    )


def _overheads(stages: list[Stage], views: CachedViews, handling: float, validation: Validation) -> dict[str, Overhead]:
    """Each frozen stage reads all tokens, and the first refit has the validation images encoded."""
    frozen = [stage for stage in stages if stage.kind != "whole"]
    before = {stage.name: handling / len(frozen) for stage in frozen}
    if "head" + SUFFIX in before:
        before["head" + SUFFIX] += views.seconds * (1 - views.training_share)
    validated = [stage.name for stage in stages if not stage.refit]
    after = dict.fromkeys(validated, validation.seconds / len(validated))
    return {stage.name: Overhead(before.get(stage.name, 0.0), after.get(stage.name, 0.0)) for stage in stages}


def _affords_tuning(cost: EncoderCost, seconds: float) -> bool:
    passes = _PASSES_PER_TUNING_STEP * recipes.TUNING_STAGE.batch
    step_seconds = passes * cost.seconds_per_work * encoder_work(recipes.TUNING_CROP_TOKENS**2)
    return (1 - _FROZEN_SHARE) * seconds / step_seconds >= _LEAST_TUNING_STEPS


def _head_seconds(step_seconds: float, tokens: float, frozen_seconds: float) -> float:
    """What the head can use, within its share of the time."""
    useful_steps = max(_LEAST_USEFUL_HEAD_STEPS, _HEAD_EPOCHS * tokens / recipes.HEAD_STAGE.batch)
    return min(step_seconds * useful_steps, _HEAD_SHARE * frozen_seconds)


def _handling_seconds(head_step: float, views: CachedViews) -> float:
    """Tokens are read for the pool, and again for the head's answers."""
    per_token = _READ_TOKEN_SECONDS + _HEAD_FORWARD_SHARE * head_step / recipes.HEAD_STAGE.batch
    seconds = views.tokens * per_token
    return seconds * _HANDLING_WITH_REFIT if views.refit else seconds


def _validation(given: Given, spec: ModelSpec, detail: Stage, tile: TileCost, *, tunes: bool) -> Validation:
    """A watched tile is encoded once. Each time it passes the detail network, and the encoder too if that changes."""
    each_time = 0.0
    if spec.detail:
        each_time += forward_seconds(detail, given.speed.step(spec, detail), mean_tile_area(given.profile, spec.tile))
    if tunes:
        each_time += tile.seconds
    return plan_validation(given, spec, once=tile.seconds, each_time=each_time)


def _with_tuning(
    given: Given, spec: ModelSpec, frozen: TimedStages, seconds: float, frozen_stage_seconds: float, *, refit: bool
) -> TimedStages:
    """Add fine-tuning. Only the last stage needs a refit, so it also gets the time of the frozen stages' refits."""
    stage = grow_batch(given.speed, spec, recipes.tuning_stage(given.profile, spec.scale), seconds)
    if refit:
        seconds += frozen_stage_seconds * REFIT_SHARE
    tuning = fill_time(given.speed, spec, stage, seconds, _TUNING_REASON, refit=refit)
    return TimedStages(drop_refits(frozen.stages), frozen.reasons).then(tuning)
