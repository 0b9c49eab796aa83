"""How many tiles, and mirrored or turned copies of them, go through a frozen encoder."""

from typing import NamedTuple

from maskwright.errors import count
from maskwright.models.encoders import encoder_of
from maskwright.planning.draft import Given, Reasons
from maskwright.planning.measures import tile_sizes
from maskwright.planning.refit import wants_refit
from maskwright.planning.scale import TileCost
from maskwright.schema.plan import Augment, ModelSpec

_CACHE_SHARE = 0.7
"""Of the disk cache. The rest is for decoded pixels."""
_FLOAT16_BYTES = 2
_CONTEXT_BYTES = 700e6
"""The memory for the head's answers, which the detail network trains on."""
_CONTEXT_BYTES_PER_TOKEN_AND_CLASS = 16 * _FLOAT16_BYTES
LEAST_VIEWS = 2
_POSES_WITH_TURNS = 4
_POSES_WITH_MIRROR = 2
_REFIT_TILE_SHARE = 0.6
_REFIT_IMAGE_SHARE = 0.95


class ViewCost(NamedTuple):
    tile: TileCost
    handling: float
    """Seconds for each token once it is encoded. On a GPU they outweigh the encoder's."""

    @property
    def seconds(self) -> float:
        return self.tile.seconds + self.handling * self.tile.tokens

    @property
    def encoding_share(self) -> float:
        return self.tile.seconds / self.seconds


class CachedViews(NamedTuple):
    number: int
    """Of the training images. In a refit, the validation images get as many for their size."""
    most: int
    """That there are, and that there is room for."""
    for_detail: int | None
    """That memory holds the head's answers for, if that is fewer."""
    refit: bool
    refits_detail: bool
    """In a short run, only the head learns from what is held out."""
    seconds: float
    """To encode all, with those for a refit."""
    training_share: float
    """Of those seconds and of the tokens, the part that is not for a refit."""
    tokens: float
    reasons: Reasons


def useful_views(given: Given, spec: ModelSpec, tile: TileCost) -> float:
    """With all the time in the world, and with those for a refit."""
    profile = given.profile
    sizes = profile.sizes + (profile.sizes_for_refit if wants_refit(profile) else ())
    return min(
        len(tile_sizes(sizes, spec.tile, given.profile.bands)) * _poses(given.augment), _room_on_disk(given, spec, tile)
    )


def choose_cached_views(given: Given, spec: ModelSpec, cost: ViewCost, seconds: float) -> CachedViews:
    profile, tile = given.profile, cost.tile
    tiles = len(tile_sizes(profile.sizes, spec.tile, profile.bands))
    room = _room_on_disk(given, spec, tile)
    most = max(LEAST_VIEWS, min(room, seconds / cost.seconds))

    # Validation images are worth a refit only when every training image, and most tiles, are in use.
    growth_by_refit = 1 + len(tile_sizes(profile.sizes_for_refit, spec.tile, profile.bands)) / tiles
    needed = max(_REFIT_TILE_SHARE * tiles, _REFIT_IMAGE_SHARE * len(profile.sizes))
    has_time_for_refit = most >= growth_by_refit * needed
    refit = wants_refit(profile) and (profile.needs_refit or has_time_for_refit)
    growth = growth_by_refit if refit else 1

    poses = _poses(given.augment)
    number = max(1, int(min(most / growth, tiles * poses)))
    encoded = number * growth
    most_at_any_speed = max(number, int(min(room / growth, tiles * poses)))
    for_detail = max(1, int(_room_for_answers(given, tile) / growth))
    return CachedViews(
        number,
        most=most_at_any_speed,
        for_detail=for_detail if for_detail < most_at_any_speed else None,
        refit=refit,
        refits_detail=refit and has_time_for_refit,
        seconds=encoded * tile.seconds,
        training_share=1 / growth,
        tokens=encoded * tile.tokens,
        reasons={"tiles": _views_reason(number, tiles)},
    )


def _poses(augment: Augment) -> int:
    if augment.turn:
        return _POSES_WITH_TURNS
    return _POSES_WITH_MIRROR if augment.mirror else 1


def _room_on_disk(given: Given, spec: ModelSpec, tile: TileCost) -> float:
    token_bytes = _FLOAT16_BYTES * encoder_of(spec).width
    return _CACHE_SHARE * given.cache_bytes / (tile.tokens * token_bytes)


def _room_for_answers(given: Given, tile: TileCost) -> float:
    return _CONTEXT_BYTES / (tile.tokens * _CONTEXT_BYTES_PER_TOKEN_AND_CLASS * len(given.profile.shares))


def _views_reason(views: int, tiles: int) -> str:
    cut = f"the training images make {count(tiles, 'tile')}, and the encoder describes"
    if views < tiles:
        return f"{cut} about {views:,} of them, the most varied first. There is no time or room for more."
    if views == tiles:
        return f"{cut} them all."
    return f"{cut} them all, and about {views - tiles:,} mirrored or turned copies."
