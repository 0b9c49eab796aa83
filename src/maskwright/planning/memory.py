"""Tiles and batches that stay within a laptop's memory, however many classes and bands there are."""

from maskwright.planning.draft import Given, Reasons
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.profile import Profile
from maskwright.schema.window import most_tile

_MOST_BATCH_VALUES = 20 << 20
"""Pixels times classes and bands, in one process's batch. A step holds about eight float32 copies."""
_CROP_STEP = 32
_LEAST_CROP = 64
_LEAST_BATCH = 2


def largest_tile(profile: Profile) -> int:
    return most_tile(len(profile.shares), profile.bands)


def with_bounded_tile(profile: Profile, spec: ModelSpec) -> ModelSpec:
    tile = largest_tile(profile)
    return spec.replace(tile=tile, overlap=min(spec.overlap, tile // 4)) if spec.tile > tile else spec


def memory_reasons(profile: Profile, spec: ModelSpec) -> Reasons:
    if spec.tile != largest_tile(profile):
        return {}
    held = f"{len(profile.shares):,} classes and {profile.bands} bands"
    return {"memory": f"with {held}, images are worked on in tiles of at most {spec.tile} pixels, to save memory."}


def fits_memory(given: Given, stage: Stage) -> bool:
    """On a GPU, a batch that is too large is found at its first step, and is done in parts."""
    values = stage.batch_pixels * given.profile.values_per_pixel
    return given.gpus > 0 or values <= _MOST_BATCH_VALUES


def with_bounded_batch(given: Given, stage: Stage) -> Stage:
    """Smaller crops first, since BatchNorm needs several."""
    while not fits_memory(given, stage) and stage.crop >= _LEAST_CROP + _CROP_STEP:
        stage = stage.replace(crop=stage.crop - _CROP_STEP)
    while not fits_memory(given, stage) and stage.batch > _LEAST_BATCH:
        stage = stage.replace(batch=stage.batch - 1)
    return stage
