"""Plans for a 3-D network: one stage, which trains on patches of volumes."""

import math

import numpy as np

from maskwright.models.families import family_of
from maskwright.planning.augmentation import for_passes
from maskwright.planning.budget import usable
from maskwright.planning.draft import Draft, Given, Overhead
from maskwright.planning.refit import wants_refit
from maskwright.planning.sizing import fill_time, grow_batch
from maskwright.planning.validation import forward_seconds, less_validation, plan_validation
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.profile import VolumeProfile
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


def plan_on_patches(given: Given, spec: ModelSpec, volumes: VolumeProfile) -> Draft:
    speed, profile = given.speed, given.profile
    recipe = family_of(spec).recipe()
    stage = recipe.stage

    probed = stage.replace(patch=_patch(given, spec, volumes, _LEAST_PATCH))
    affordable = speed.left() / speed.step(spec, probed) * math.prod(probed.crop_shape)
    most = min(max(affordable / _WANTED_STEPS, _LEAST_PATCH), _most_voxels(given))
    patch = _patch(given, spec, volumes, most)
    if recipe.grows and "detail" not in given.fixed:
        spec = _sized(spec, patch, steps=affordable / math.prod(patch))
    stage = grow_batch(given, spec, stage.replace(patch=_patch(given, spec, volumes, most)), speed.left())
    depth, side = _tile_shape(given)
    spec = spec.replace(tile=side, overlap=min(_MOST_OVERLAP, side // 4), volume=volumes.spec.replace(depth=depth))

    tile = np.minimum(_typical_shape(volumes), (depth, side, side)).prod()
    forward = forward_seconds(stage, speed.step(spec, stage), float(tile))
    validation = plan_validation(given, spec, once=0, each_time=forward, available=volumes.validation_cases)
    seconds = less_validation(usable(speed.left()), validation)
    timed = fill_time(speed, spec, stage, seconds, _patches_reason(stage), refit=wants_refit(profile))
    overheads = {stage.name: Overhead(after=validation.seconds)}
    augment = for_passes(given.augment, _passes(volumes, timed.stages))
    return Draft(spec, timed.stages, validation.tiles, validation.reasons | timed.reasons, overheads, augment=augment)


def _passes(volumes: VolumeProfile, stages: list[Stage]) -> float:
    """How often training sees a voxel."""
    seen = sum(stage.steps * stage.batch_pixels for stage in stages)
    return seen / sum(map(math.prod, volumes.shapes))


def _typical_shape(volumes: VolumeProfile) -> np.ndarray:
    return np.median(volumes.shapes, axis=0)


def _most_voxels(given: Given) -> float:
    return (
        _MOST_PATCH_ON_GPU
        if given.gpus
        else min(_MOST_PATCH_ON_CPU, _MOST_PATCH_VALUES / given.profile.values_per_pixel)
    )


def _patch(given: Given, spec: ModelSpec, volumes: VolumeProfile, most: float) -> Shape3:
    """A typical volume, from which the side that is longest in millimetres is cut until it is small enough."""
    unit = np.array(family_of(spec).patch_multiple())
    sides = np.maximum(np.round(_typical_shape(volumes) / unit + 0.25), 1).astype(int) * unit
    while sides.prod() > min(most, _most_voxels(given)) and (sides > unit).any():
        longest = np.where(sides > unit, sides * np.array(volumes.spec.spacing), 0).argmax()
        sides[longest] -= unit[longest]
    slices, rows, columns = sides.tolist()
    return slices, rows, columns


def _sized(spec: ModelSpec, patch: Shape3, steps: float) -> ModelSpec:
    """As deep as the patch has room for, and as wide as the time can train."""
    widths = [widths for least, widths in _WIDTHS_FROM_STEPS.items() if steps >= least][-1]
    levels = int(math.log2(max(patch) / _LEAST_DEEPEST_SIDE))
    return spec.replace(detail=widths[: max(levels, _LEAST_LEVELS)])


def _tile_shape(given: Given) -> tuple[int, int]:
    """Its slices, and its height and width."""
    most_depth, most_side = _MOST_TILE
    voxels = _MOST_TILE_VALUES / given.profile.values_per_pixel
    depth = min(most_depth, int((voxels / 4) ** (1 / 3)))
    return depth, min(most_side, int(math.sqrt(voxels / depth)))


def _patches_reason(stage: Stage) -> str:
    return f"it learns from random boxes of {' x '.join(map(str, stage.crop_shape))} voxels, {stage.batch} at a time."
