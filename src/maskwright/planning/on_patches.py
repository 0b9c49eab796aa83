"""Plans for a 3-D network: one stage, which trains on patches of volumes."""

import math

import numpy as np

from maskwright.models.families import family_of
from maskwright.models.families.base import Recipe
from maskwright.planning import recipes
from maskwright.planning.augmentation import for_passes
from maskwright.planning.budget import usable
from maskwright.planning.draft import Draft, Given, Overhead
from maskwright.planning.refit import wants_refit
from maskwright.planning.sizing import fill_time, grow_batch
from maskwright.planning.validation import forward_seconds, less_validation, plan_validation
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.volume import Shape3

_LEAST_PATCH = 32**3
_MOST_PATCH_ON_CPU = 96**3
_MOST_PATCH_ON_GPU = 128**3
_MOST_PATCH_VALUES = 10 << 20
"""Voxels times classes and bands, on a CPU. A step holds about eight float32 copies."""
_MOST_TILE_VALUES = 1 << 25
_MOST_TILE = (96, 192)
"""Its slices, and its height and width."""
_MOST_OVERLAP = 16
_WANTED_STEPS = 1500
"""Patches are no larger than leaves time for these."""
_LEAST_DEEPEST_SIDE = 5
"""Levels are added while the deepest keeps this many cells along a patch's longest side."""
_WIDTHS_FROM_STEPS = {0: (32, 48, 64, 96, 128), 6000: (48, 64, 96, 128, 192), 40_000: (64, 96, 128, 192, 256)}
_LEAST_LEVELS = 3


def plan_on_patches(given: Given, spec: ModelSpec) -> Draft:
    speed, profile = given.speed, given.profile
    is_ours = family_of(spec).recipe is Recipe.DETAIL
    stage = recipes.PATCH_STAGE if is_ours else recipes.OWN_PATCH_STAGE

    probed = stage.replace(patch=_patch(given, spec, _LEAST_PATCH))
    affordable = speed.left() / speed.step(spec, probed) * math.prod(probed.crop_shape)
    most = min(max(affordable / _WANTED_STEPS, _LEAST_PATCH), _most_voxels(given))
    patch = _patch(given, spec, most)
    if is_ours and "detail" not in given.fixed:
        spec = _sized(spec, patch, steps=affordable / math.prod(patch))
    stage = grow_batch(given, spec, stage.replace(patch=_patch(given, spec, most)), speed.left())
    spec = _with_tiles(given, spec)

    assert profile.volume is not None
    assert spec.volume is not None
    tile = np.minimum(_typical_shape(given), (spec.volume.depth, spec.tile, spec.tile)).prod()
    forward = forward_seconds(stage, speed.step(spec, stage), float(tile))
    validation = plan_validation(given, spec, once=0, each_time=forward, available=profile.volume.validation_cases)
    seconds = less_validation(usable(speed.left()), validation)
    timed = fill_time(speed, spec, stage, seconds, _patches_reason(stage), refit=wants_refit(profile))
    overheads = {stage.name: Overhead(after=validation.seconds)}
    augment = for_passes(given.augment, _passes(given, timed.stages))
    return Draft(spec, timed.stages, validation.tiles, validation.reasons | timed.reasons, overheads, augment=augment)


def _passes(given: Given, stages: list[Stage]) -> float:
    """How often training sees a voxel."""
    assert given.profile.volume is not None
    seen = sum(stage.steps * stage.batch_pixels for stage in stages)
    return seen / sum(map(math.prod, given.profile.volume.shapes))


def _typical_shape(given: Given) -> np.ndarray:
    assert given.profile.volume is not None
    return np.median(given.profile.volume.shapes, axis=0)


def _most_voxels(given: Given) -> float:
    return (
        _MOST_PATCH_ON_GPU
        if given.gpus
        else min(_MOST_PATCH_ON_CPU, _MOST_PATCH_VALUES / given.profile.values_per_pixel)
    )


def _patch(given: Given, spec: ModelSpec, most: float) -> Shape3:
    """A typical volume, from which the side that is longest in millimetres is cut until it is small enough."""
    assert spec.volume is not None
    unit = np.array(family_of(spec).patch_multiple())
    sides = np.maximum(np.round(_typical_shape(given) / unit + 0.25), 1).astype(int) * unit
    while sides.prod() > min(most, _most_voxels(given)) and (sides > unit).any():
        longest = np.where(sides > unit, sides * np.array(spec.volume.spacing), 0).argmax()
        sides[longest] -= unit[longest]
    slices, rows, columns = sides.tolist()
    return slices, rows, columns


def _sized(spec: ModelSpec, patch: Shape3, steps: float) -> ModelSpec:
    """As deep as the patch has room for, and as wide as the time can train."""
    widths = [widths for least, widths in _WIDTHS_FROM_STEPS.items() if steps >= least][-1]
    levels = int(math.log2(max(patch) / _LEAST_DEEPEST_SIDE))
    return spec.replace(detail=widths[: max(levels, _LEAST_LEVELS)])


def _with_tiles(given: Given, spec: ModelSpec) -> ModelSpec:
    assert spec.volume is not None
    most_depth, most_side = _MOST_TILE
    voxels = _MOST_TILE_VALUES / given.profile.values_per_pixel
    depth = min(most_depth, int((voxels / 4) ** (1 / 3)))
    tile = min(most_side, int(math.sqrt(voxels / depth)))
    volume = spec.volume.replace(depth=depth)
    return spec.replace(tile=tile, overlap=min(_MOST_OVERLAP, tile // 4), volume=volume)


def _patches_reason(stage: Stage) -> str:
    return f"it learns from random boxes of {' x '.join(map(str, stage.crop_shape))} voxels, {stage.batch} at a time."
