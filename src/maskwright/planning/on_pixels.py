"""Plans with one stage, which trains on crops of pixels."""

from maskwright.models.families import family_of
from maskwright.planning.budget import usable
from maskwright.planning.draft import Draft, Given, Overhead
from maskwright.planning.measures import mean_tile_area, total_pixels
from maskwright.planning.memory import with_bounded_batch, with_bounded_tile
from maskwright.planning.recipes import stage_of
from maskwright.planning.refit import wants_refit
from maskwright.planning.sizing import crops_reason, fill_time, grow_batch, grow_detail
from maskwright.planning.validation import forward_seconds, less_validation, plan_validation
from maskwright.schema.plan import ModelSpec
from maskwright.schema.profile import Profile

_DETAIL_WIDTHS_FROM_STEPS = {9000: (32, 64, 96, 128), 60_000: (48, 96, 128, 192, 256)}
_WIDE_CROPS_FROM_STEPS = 12_000
_LARGE_TILE = 1024
"""A small network predicts as well in tiles far larger than its crops."""
_LARGE_TILE_OVERLAP = 64
_LEAST_TILE = 64
_READ_TILE_SECONDS = 0.01
_DECODE_PIXEL_SECONDS = 1.5e-8
_MOST_DECODING_SHARE = 0.2
"""A large set is not decoded whole in a short run."""


def plan_on_pixels(given: Given, spec: ModelSpec) -> Draft:
    """The stage gets the time that validation and decoding the images leave."""
    profile, speed = given.profile, given.speed
    recipe = family_of(spec).recipe()
    stage = with_bounded_batch(given, stage_of(profile, recipe))
    if recipe.grows:
        spec, stage = grow_detail(given, spec, stage, speed.left(), _DETAIL_WIDTHS_FROM_STEPS, _WIDE_CROPS_FROM_STEPS)
    spec = with_tiles(profile, spec)
    stage = grow_batch(given, spec, stage, speed.left())

    step_seconds = speed.step(spec, stage)
    area = mean_tile_area(profile, spec.tile)
    forward = forward_seconds(stage, step_seconds, area)
    validation = plan_validation(given, spec, once=_READ_TILE_SECONDS, each_time=forward)
    seconds = less_validation(usable(speed.left()), validation)
    seconds -= min(_DECODE_PIXEL_SECONDS * total_pixels(profile.sizes), _MOST_DECODING_SHARE * seconds)
    timed = fill_time(speed, spec, stage, seconds, crops_reason(stage), refit=wants_refit(profile))
    overheads = {stage.name: Overhead(after=validation.seconds)}
    return Draft(spec, timed.stages, validation.tiles, validation.reasons | timed.reasons, overheads)


def with_tiles(profile: Profile, spec: ModelSpec) -> ModelSpec:
    """A network that sees its whole input should predict at about the size that it trained at."""
    recipe = family_of(spec).recipe()
    if recipe.is_small:
        return with_bounded_tile(profile, spec.replace(tile=_LARGE_TILE, overlap=_LARGE_TILE_OVERLAP))
    crop = stage_of(profile, recipe).crop
    return with_bounded_tile(profile, spec.replace(tile=max(2 * crop, _LEAST_TILE), overlap=crop // 4))
