"""Plans for a frozen encoder: encode once, train a head, train a detail network, and fine-tune if there is time."""

from maskwright.planning.budget import usable
from maskwright.planning.cached_views import CachedViews, ViewCost, choose_cached_views, useful_views
from maskwright.planning.draft import Draft, Given, Overhead, Reasons
from maskwright.planning.measures import mean_tile_area
from maskwright.planning.memory import with_bounded_batch
from maskwright.planning.recipes import HEAD_STAGE, detail_stage, head_stage, tuning_stage
from maskwright.planning.refit import SUFFIX, wants_refit
from maskwright.planning.scale import Scaled, TileCost, at_finest_scale, at_least_scale, enlarge
from maskwright.planning.shares import Demands, share_out
from maskwright.planning.sizing import TimedStages, crops_reason, fill_time, grow_batch, grow_detail
from maskwright.planning.validation import Validation, forward_seconds, less_validation, plan_validation
from maskwright.schema.plan import ModelSpec, Stage

_HEAD_EPOCHS = 10
_USEFUL_HEAD_STEPS = (400, 5000)
"""The least and the most. A head draws from a pool of about half a million tokens."""
_USEFUL_DETAIL_STEPS = 1500
"""Beyond these, a second of fine-tuning gains more than a second of the detail network."""
_LEAST_TUNING_STEPS = 200
"""Fewer are not worth a stage."""

_READ_TOKEN_SECONDS = 1.5e-5
_HEAD_FORWARD_SHARE = 0.4
_HANDLING_WITH_REFIT = 1.9
"""A refit reads nearly all tokens once more."""

_WIDE_CROPS_FROM_STEPS = 2500
_DETAIL_WIDTHS_FROM_STEPS = {1500: (32, 64, 96, 128), 20_000: (48, 96, 128, 192)}

_HEAD_REASON = "it learns the classes from the encoder's descriptions, with extra weight on rare classes."
_TUNING_REASON = (
    "there is time to adapt the encoder itself, on all of the training images. That is kept only if it scores better."
)


def plan_on_tokens(given: Given, spec: ModelSpec) -> Draft:
    speed = given.speed
    least = at_least_scale(given, spec)
    head_step = speed.step(spec, HEAD_STAGE)
    handling = _handling_per_token(given, head_step)
    detail = with_bounded_batch(given, detail_stage(given.profile))
    demands = _demands(given, least, detail, head_step, handling)

    # The encoder's share decides on the scale and the views.
    shares = share_out(less_validation(usable(speed.left())), demands, objects=spec.objects)
    for_encoder = shares.encoding * ViewCost(least.cost.of_tile(given.profile, least.spec), handling).encoding_share
    spec, cost, reasons = enlarge(given, least, for_encoder)
    tile = cost.of_tile(given.profile, spec)
    views = choose_cached_views(given, spec, ViewCost(tile, handling), shares.encoding)
    reasons |= views.reasons

    if spec.detail:
        spec, detail = grow_detail(
            given, spec, detail, shares.detail, _DETAIL_WIDTHS_FROM_STEPS, _WIDE_CROPS_FROM_STEPS
        )
        detail = grow_batch(given, spec, detail, shares.detail)
    tuning = _affordable_tuning(given, spec, shares.tuning)
    validation = _validation(given, spec, detail, tile, tunes=tuning is not None)
    reasons |= validation.reasons

    # Seconds become steps, now that the probes have taken theirs. Only the last stage needs a refit.
    shares = share_out(less_validation(usable(speed.left()), validation), demands, objects=spec.objects)
    refit = views.refit and tuning is None
    timed = fill_time(speed, spec, head_stage(given.profile), shares.head, _HEAD_REASON, refit=refit)
    if spec.detail:
        refit = refit and views.refits_detail
        timed = timed.then(fill_time(speed, spec, detail, shares.detail, crops_reason(detail), refit=refit))
    if tuning:
        timed = timed.then(fill_time(speed, spec, tuning, shares.tuning, _TUNING_REASON, refit=views.refit))
    return _draft(spec, timed, views, validation, reasons, handling * views.tokens)


def _draft(
    spec: ModelSpec, timed: TimedStages, views: CachedViews, validation: Validation, reasons: Reasons, handling: float
) -> Draft:
    refits_last = sorted(timed.stages, key=lambda stage: stage.refit)
    return Draft(
        spec,
        refits_last,
        validation.tiles,
        reasons | timed.reasons,
        overheads=_overheads(refits_last, views, handling, validation),
        cached_views=views.number,
        detail_views=views.for_detail,
        most_views=views.most,
        encoding_seconds=views.seconds * views.training_share,
    )


def _demands(given: Given, least: Scaled, detail: Stage, head_step: float, handling: float) -> Demands:
    """For every useful view at the finest useful scale."""
    finest = at_finest_scale(given, least.spec)
    view = ViewCost(least.cost.of_tile(given.profile, finest), handling)
    views = useful_views(given, finest, view.tile)
    fewest, most = _USEFUL_HEAD_STEPS
    head_steps = min(max(fewest, _HEAD_EPOCHS * views * view.tile.tokens / HEAD_STAGE.batch), most)
    detail_step = given.speed.step(least.spec, detail) if least.spec.detail else 0.0
    return Demands(views * view.seconds, head_steps * head_step, _USEFUL_DETAIL_STEPS * detail_step)


def _handling_per_token(given: Given, head_step: float) -> float:
    """Tokens are read for the pool, and again for the head's answers."""
    seconds = _READ_TOKEN_SECONDS + _HEAD_FORWARD_SHARE * head_step / HEAD_STAGE.batch
    return seconds * _HANDLING_WITH_REFIT if wants_refit(given.profile) else seconds


def _affordable_tuning(given: Given, spec: ModelSpec, seconds: float) -> Stage | None:
    if not seconds or given.profile.is_sparse:
        return None
    stage = with_bounded_batch(given, tuning_stage(given.profile, spec))
    if seconds < _LEAST_TUNING_STEPS * given.speed.step(spec, stage):
        return None
    return grow_batch(given, spec, stage, seconds)


def _overheads(stages: list[Stage], views: CachedViews, handling: float, validation: Validation) -> dict[str, Overhead]:
    """Each frozen stage reads all tokens, and the first refit has the validation images encoded."""
    frozen = [stage for stage in stages if not stage.is_end_to_end]
    before = {stage.name: handling / len(frozen) for stage in frozen}
    if "head" + SUFFIX in before:
        before["head" + SUFFIX] += views.seconds * (1 - views.training_share)
    validated = [stage.name for stage in stages if not stage.refit]
    after = dict.fromkeys(validated, validation.seconds / len(validated))
    return {stage.name: Overhead(before.get(stage.name, 0.0), after.get(stage.name, 0.0)) for stage in stages}


def _validation(given: Given, spec: ModelSpec, detail: Stage, tile: TileCost, *, tunes: bool) -> Validation:
    """A watched tile is encoded once. Each time it passes the detail network, and the encoder too if that changes."""
    each_time = 0.0
    if spec.detail:
        each_time += forward_seconds(detail, given.speed.step(spec, detail), mean_tile_area(given.profile, spec.tile))
    if tunes:
        each_time += tile.seconds
    return plan_validation(given, spec, once=tile.seconds, each_time=each_time)
