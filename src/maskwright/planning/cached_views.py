"""How many tiles, and mirrored or turned copies of them, go through a frozen encoder."""

from typing import NamedTuple

from maskwright.errors import count
from maskwright.models.families import family_of
from maskwright.planning.draft import Given, Reasons
from maskwright.planning.measures import tile_sizes
from maskwright.planning.refit import wants_refit
from maskwright.planning.scale import TileCost
from maskwright.schema.plan import ModelSpec

_CACHE_SHARE = 0.7
"""Of the disk cache. The rest is for decoded pixels."""
_FLOAT16_BYTES = 2
_CONTEXT_BYTES = 700e6
"""The memory for the head's answers, which the detail network trains on."""
_CONTEXT_BYTES_PER_TOKEN_AND_CLASS = 16 * _FLOAT16_BYTES
_LEAST_VIEWS = 2
_POSES_WITH_TURNS = 4
_POSES_WITHOUT_TURNS = 2
_REFIT_TILE_SHARE = 0.6
_REFIT_IMAGE_SHARE = 0.95


class CachedViews(NamedTuple):
    number: int
    """Of the training images. In a refit, the validation images get as many for their size."""
    refit: bool
    seconds: float
    """To encode all, with those for a refit."""
    tokens: float
    reasons: Reasons


def choose_cached_views(given: Given, spec: ModelSpec, tile: TileCost, seconds: float) -> CachedViews:
    profile = given.profile
    tiles = len(tile_sizes(profile.sizes, spec.tile))
    most = _most_views(given, spec, tile, seconds)

    # Validation images are worth a refit only when every training image, and most tiles, are in use.
    growth_by_refit = 1 + len(tile_sizes(profile.validation_sizes, spec.tile)) / tiles
    needed = max(_REFIT_TILE_SHARE * tiles, _REFIT_IMAGE_SHARE * len(profile.sizes))
    refit = wants_refit(profile) and most >= growth_by_refit * needed
    growth = growth_by_refit if refit else 1

    poses = _POSES_WITH_TURNS if given.augment.turn else _POSES_WITHOUT_TURNS
    number = max(1, int(min(most / growth, tiles * poses)))
    encoded = number * growth
    reasons = {"cached views": _reason(number, tiles)}
    return CachedViews(number, refit, seconds=encoded * tile.seconds, tokens=encoded * tile.tokens, reasons=reasons)


def _most_views(given: Given, spec: ModelSpec, tile: TileCost, seconds: float) -> float:
    """As many as the time, the disk and the memory all allow."""
    token_bytes = _FLOAT16_BYTES * family_of(spec).token_width()
    classes = len(given.profile.shares)
    in_time = seconds / tile.seconds
    on_disk = _CACHE_SHARE * given.cache_bytes / (tile.tokens * token_bytes)
    in_memory = _CONTEXT_BYTES / (tile.tokens * _CONTEXT_BYTES_PER_TOKEN_AND_CLASS * classes)
    return max(_LEAST_VIEWS, min(in_time, on_disk, in_memory))


def _reason(views: int, tiles: int) -> str:
    if views < tiles:
        which = "the most varied first, as many as time and space allow."
    else:
        which = "every tile, and mirrored or turned copies as far as time and space allow."
    return f"{views:,} for {count(tiles, 'training tile')}: {which}"
