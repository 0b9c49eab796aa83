"""Plans with one stage, which trains on crops of pixels."""

from typing import NamedTuple

from maskwright.models.families import family_of
from maskwright.models.families.base import Recipe
from maskwright.planning import recipes
from maskwright.planning.budget import usable
from maskwright.planning.draft import Draft, Given, Reasons
from maskwright.planning.measures import mean_tile_area, total_pixels
from maskwright.planning.refit import wants_refit
from maskwright.planning.sizing import crops_reason, fill_time, grow_batch, widen_detail
from maskwright.planning.validation import forward_seconds, plan_validation
from maskwright.schema.plan import ModelSpec, Stage

_DETAIL_WIDTHS_FROM_STEPS = {9000: (32, 64, 96, 128), 60_000: (48, 96, 128, 192, 256)}
_LARGE_TILE = 1024
"""A small network sees only its near surroundings, so it predicts as well in tiles far larger than its crops."""
_LARGE_TILE_OVERLAP = 64
_LEAST_TILE = 64
_READ_TILE_SECONDS = 0.01
_DECODE_PIXEL_SECONDS = 1.5e-8


class _Start(NamedTuple):
    """What a recipe settles: the model with its tiles, and its stage without the steps."""

    spec: ModelSpec
    stage: Stage
    reasons: Reasons


def plan_on_pixels(given: Given, spec: ModelSpec) -> Draft:
    """The stage gets the time that validation and decoding the images leave."""
    profile, speed = given.profile, given.speed
    spec, stage, reasons = _RECIPES[family_of(spec).recipe](given, spec)
    stage = grow_batch(speed, spec, stage, speed.left())

    step_seconds = speed.step(spec, stage)
    area = mean_tile_area(profile, spec.tile)
    forward = forward_seconds(stage, step_seconds, area)
    validation = plan_validation(given, spec, once=_READ_TILE_SECONDS, each_time=forward)
    # Each crop may come from a tile that has not been decoded yet, until all have been.
    pixels_reached = area * stage.batch * speed.left() / step_seconds
    decoding_seconds = _DECODE_PIXEL_SECONDS * min(total_pixels(profile.sizes), pixels_reached)

    seconds = usable(speed.left()) - validation.seconds - decoding_seconds
    timed = fill_time(speed, spec, stage, seconds, crops_reason(stage), refit=wants_refit(profile))
    return Draft(spec, timed.stages, validation.tiles, reasons | validation.reasons | timed.reasons)


def _detail(given: Given, spec: ModelSpec) -> _Start:
    stage = recipes.lone_detail_stage(given.profile, given.speed.left())
    spec, reasons = widen_detail(given, spec, stage, given.speed.left(), _DETAIL_WIDTHS_FROM_STEPS)
    return _Start(_with_large_tiles(spec), stage, reasons)


def _compact(given: Given, spec: ModelSpec) -> _Start:
    return _Start(_with_large_tiles(spec), recipes.compact_stage(given.profile), {})


def _standard(given: Given, spec: ModelSpec) -> _Start:
    stage = recipes.standard_stage(given.profile)
    return _Start(_with_tiles_near(stage.crop, spec), stage, {})


def _transformer(given: Given, spec: ModelSpec) -> _Start:
    stage = recipes.transformer_stage(given.profile)
    return _Start(_with_tiles_near(stage.crop, spec), stage, {})


def _with_large_tiles(spec: ModelSpec) -> ModelSpec:
    return spec.replace(tile=_LARGE_TILE, overlap=_LARGE_TILE_OVERLAP)


def _with_tiles_near(crop: int, spec: ModelSpec) -> ModelSpec:
    """A network that sees its whole input should predict at about the size that it trained at."""
    return spec.replace(tile=max(2 * crop, _LEAST_TILE), overlap=crop // 4)


_RECIPES = {
    Recipe.DETAIL: _detail,
    Recipe.COMPACT: _compact,
    Recipe.STANDARD: _standard,
    Recipe.TRANSFORMER: _transformer,
}
