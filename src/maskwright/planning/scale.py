"""How large a frozen encoder sees the images, and what encoding them then costs."""

import math
from typing import NamedTuple

import numpy as np

from maskwright.models.encoders import encoder_of, token_grid
from maskwright.planning.draft import Given, Reasons
from maskwright.planning.measures import tile_sizes, total_pixels, typical_side, typical_size, typical_thickness
from maskwright.planning.memory import with_bounded_tile
from maskwright.planning.refit import wants_refit
from maskwright.schema.plan import ModelSpec
from maskwright.schema.profile import Profile

_SCALES = tuple(round(2 ** (step / 4), 2) for step in range(-12, 7))
"""Few and fixed, so that runs with other budgets often find each other's features in the cache."""
_TILE_TOKENS = 37
"""The side of the pictures that DINOv2 was last trained on."""
_MOST_TOKENS_OF_ONE_TILE = 52
_MOST_TILE = 2048
_OVERLAP_TOKENS = 2
_TOKEN_AREA_PER_THICKNESS = 24.5
"""In pixels of the image. Structures 8 pixels wide need tokens of 14 x 14, and four times as wide ones of 28 x 28."""
_LEAST_SIDE_TOKENS = 14
"""Small images are enlarged to at least this many tokens."""
_SIDE_TOKENS_FOR_STROKES = 42
_SCALE_SPAN_FOR_STROKES = 1.2
"""Training has time for a closer look than the live model."""
_PHOTO_SIDE = 1000
_LARGEST_PHOTO_SIDE = 7500
_SCALE_SPAN = 1.8
"""More than this many times the least scale is not worth its time."""
_PLENTY_OF_TOKENS = 50_000
_ATTENTION_TOKENS = 1500
"""In a tile of this many tokens, attention costs as much as all else."""
_WORTH_A_PROBE = 200
"""With more seconds for encoding than this, the encoder is timed again at its final scale."""


class EncoderCost(NamedTuple):
    """From one timed tile, the time for tiles of any size."""

    seconds_per_work: float

    def of_tile(self, profile: Profile, spec: ModelSpec) -> "TileCost":
        encoder, sizes = encoder_of(spec), tile_sizes(profile.sizes, spec.tile, profile.bands)
        tokens = [math.prod(encoder.grid(*size, spec.scale)) for size in sizes]
        mean_work = float(np.mean([encoder_work(number) for number in tokens]))
        return TileCost(seconds=self.seconds_per_work * mean_work, tokens=float(np.mean(tokens)))


class TileCost(NamedTuple):
    """Of the mean training tile."""

    seconds: float
    tokens: float


class Scaled(NamedTuple):
    spec: ModelSpec
    cost: EncoderCost
    reasons: Reasons


def encoder_work(tokens: int) -> float:
    """The encoder's cost for one tile, in no unit. The second term is attention."""
    return tokens * (1 + tokens / _ATTENTION_TOKENS)


def at_least_scale(given: Given, spec: ModelSpec) -> Scaled:
    """The model at the least scale that the data calls for, with its cost there."""
    low, _ = _allowed_scales(given, spec)
    spec = at_scale(given.profile, spec, low)
    return Scaled(spec, _time_encoder(given, spec), {})


def at_finest_scale(given: Given, spec: ModelSpec) -> ModelSpec:
    _, high = _allowed_scales(given, spec)
    return at_scale(given.profile, spec, high)


def enlarge(given: Given, least: Scaled, seconds: float) -> Scaled:
    """Enlarge the images as far as enough of them can still be encoded, within what their structures call for."""
    low, high = _allowed_scales(given, least.spec)
    most = min(high, _affordable_scale(given.profile, least, seconds))
    spec = at_scale(given.profile, least.spec, max([low, *(scale for scale in _SCALES if scale <= most)]))
    cost = least.cost
    if spec.scale != low and seconds > _WORTH_A_PROBE:
        cost = _time_encoder(given, spec)
    return Scaled(spec, cost, {"scale": _scale_reason(given, spec, high)})


def _scale_reason(given: Given, spec: ModelSpec, high: float) -> str:
    scale = spec.scale
    seen = f"the encoder sees the images at {scale:.0%} of their size"
    if "scale" in given.fixed:
        return f"{seen}, as given."
    if scale < high:
        limit = "A longer --time would enlarge them, which helps with thin things"
    elif scale < useful_scales(given.profile, spec)[1]:
        limit = "Any larger, and the model would be too slow for --fps"
    else:
        limit = "Any larger would add little"
    if given.profile.is_sparse:
        return f"{seen}. {limit}."
    return f"{seen}. The thinner classes are about {typical_thickness(given.profile):.0f} pixels wide. {limit}."


def _affordable_scale(profile: Profile, least: Scaled, seconds: float) -> float:
    """The scale at which the pixels that are worth encoding take just this time."""
    pixels, stride = total_pixels(profile.sizes), encoder_of(least.spec).stride
    if wants_refit(profile):
        pixels += total_pixels(profile.sizes_for_refit)
    # In a large set, a finer view of the most varied tiles is worth more than a coarse view of all.
    enough_pixels = min(pixels, math.sqrt(pixels * _PLENTY_OF_TOKENS) * stride / least.spec.scale)
    tile = least.cost.of_tile(profile, least.spec)
    affordable_tokens = seconds / tile.seconds * tile.tokens
    return stride * math.sqrt(affordable_tokens / enough_pixels)


def _allowed_scales(given: Given, spec: ModelSpec) -> tuple[float, float]:
    if "scale" in given.fixed:
        return spec.scale, spec.scale
    low, high = useful_scales(given.profile, spec)
    return min(low, given.most_scale), min(high, given.most_scale)


def useful_scales(profile: Profile, spec: ModelSpec) -> tuple[float, float]:
    """The least and the largest scale that the data calls for."""
    stride = encoder_of(spec).stride
    if profile.is_sparse:
        scale = scale_for_strokes(typical_side(profile), stride, is_photo=profile.imagery == "photo")
        largest = scale if profile.is_cut else _nearest_scale(_SCALE_SPAN_FOR_STROKES * scale)
        return min(scale, 1.0), largest
    for_thin_classes = stride / math.sqrt(_TOKEN_AREA_PER_THICKNESS * typical_thickness(profile))
    for_small_images = _LEAST_SIDE_TOKENS * stride / typical_side(profile)
    least = max(for_thin_classes, for_small_images)
    return _nearest_scale(least), _nearest_scale(_SCALE_SPAN * least)


def scale_for_strokes(side: float, stride: int, *, is_photo: bool) -> float:
    """Small images are enlarged, and a camera's large photos are shrunk. A scene keeps its size."""
    if is_photo and _PHOTO_SIDE < side < _LARGEST_PHOTO_SIDE:
        return _nearest_scale(_PHOTO_SIDE / side)
    return _nearest_scale(np.clip(_SIDE_TOKENS_FOR_STROKES * stride / side, 1, 2))


def tile_tokens_for_strokes(longest_side: int, stride: int, scale: float) -> int:
    """With few labels, context counts for much. So an image that is little larger than a tile is not cut."""
    return _MOST_TOKENS_OF_ONE_TILE if longest_side * scale <= _MOST_TOKENS_OF_ONE_TILE * stride else _TILE_TOKENS


def _nearest_scale(goal: float) -> float:
    return min(_SCALES, key=lambda scale: abs(math.log(scale / goal)))


def at_scale(profile: Profile, spec: ModelSpec, scale: float) -> ModelSpec:
    """With tiles that hold as many tokens at any scale, as far as memory allows."""
    encoder, longest = encoder_of(spec), max(typical_size(profile.sizes))
    stride = encoder.stride
    tokens = tile_tokens_for_strokes(longest, stride, scale) if profile.is_sparse else _TILE_TOKENS
    if encoder.input_size:  # Whole windows, so that little of them is padding.
        window = encoder.input_size // stride
        tokens = window * max(1, round(tokens / window))
    tile = min(int(tokens * stride / scale), _MOST_TILE)
    overlap = min(round(_OVERLAP_TOKENS * stride / scale), tile // 4)
    return with_bounded_tile(profile, spec.replace(scale=scale, tile=tile, overlap=overlap))


def _time_encoder(given: Given, spec: ModelSpec) -> EncoderCost:
    """On the median tile."""
    height, width = typical_size(tile_sizes(given.profile.sizes, spec.tile, given.profile.bands))
    tokens = math.prod(token_grid(spec, height, width))
    return EncoderCost(given.speed.encode(spec, height, width) / encoder_work(tokens))
