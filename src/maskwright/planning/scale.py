"""How much the images are enlarged for an encoder, and the tiles and views that they are cut into."""

import math

import numpy as np

from maskwright.models.encoders import encoder_of
from maskwright.planning.profile import typical_side, typical_size, typical_thickness
from maskwright.planning.stages import with_bounded_tile
from maskwright.schema.plan import ModelSpec
from maskwright.schema.profile import Profile

SCALES = tuple(round(2 ** (step / 4), 2) for step in range(-12, 7))
"""Few and fixed, so that runs with other budgets often find each other's features in the cache."""
_TOKEN_PER_THICKNESS = 0.8
_MIN_TOKEN_PIXELS = 8
"""A token should be a little smaller than the thinner classes are wide.

Smaller tokens lose more in context, and in how much of the data the time can encode, than they gain at the edges.
"""
_SCALE_SPAN = 1.2
"""Spare time buys this much more."""
_SIDE_TOKENS = (20, 28)
"""Small images are enlarged to the first, and with spare time to the second, which finds more of their small things."""
_VIEW_TOKENS = 20
"""The side of a view. Many small ones, of many images, teach more than a few large ones, and their attention is cheap."""
_TILE_PER_VIEW = 1.2
"""An image is cut into equal tiles of at most this size, which are then about as large as the views."""
_OVERLAP_TOKENS = 2
_MAX_TILE = 2048
_TILE_TOKENS_FOR_STROKES = 37
"""The side of the images that DINOv2 was last trained on."""
_MAX_TOKENS_OF_ONE_TILE = 52
_SIDE_TOKENS_FOR_STROKES = 42
_PHOTO_SIDE = 1000
_LARGEST_PHOTO_SIDE = 7500


def useful_scales(profile: Profile, spec: ModelSpec) -> tuple[float, float]:
    """The scale that the data calls for, and the largest that is worth spare time."""
    stride = encoder_of(spec).stride
    if profile.is_sparse:
        scale = scale_for_strokes(typical_side(profile), stride, is_photo=profile.imagery == "photo")
        return min(scale, 1.0), scale if profile.is_cut else _nearest_scale(_SCALE_SPAN * scale)
    for_thin_classes = stride / max(_TOKEN_PER_THICKNESS * typical_thickness(profile), _MIN_TOKEN_PIXELS)
    fewest, most = (tokens * stride / typical_side(profile) for tokens in _SIDE_TOKENS)
    return _nearest_scale(max(for_thin_classes, fewest)), _nearest_scale(max(_SCALE_SPAN * for_thin_classes, most))


def scale_for_strokes(side: float, stride: int, *, is_photo: bool) -> float:
    """Small images are enlarged, and a camera's large photos are shrunk. A scene keeps its size."""
    if is_photo and _PHOTO_SIDE < side < _LARGEST_PHOTO_SIDE:
        return _nearest_scale(_PHOTO_SIDE / side)
    return _nearest_scale(np.clip(_SIDE_TOKENS_FOR_STROKES * stride / side, 1, 2))


def tile_tokens_for_strokes(longest_side: int, stride: int, scale: float) -> int:
    """With few labels, context counts for much. So an image that is little larger than a tile is not cut."""
    return (
        _MAX_TOKENS_OF_ONE_TILE
        if longest_side * scale <= _MAX_TOKENS_OF_ONE_TILE * stride
        else _TILE_TOKENS_FOR_STROKES
    )


def _nearest_scale(goal: float) -> float:
    return min(SCALES, key=lambda scale: abs(math.log(scale / goal)))


def at_scale(profile: Profile, spec: ModelSpec, scale: float) -> ModelSpec:
    """With tiles that contain as many tokens at any scale, as far as memory allows."""
    encoder, longest = encoder_of(spec), max(typical_size(profile.sizes))
    stride = encoder.stride
    is_on_a_grid = profile.is_sparse or profile.is_for_anomalies
    tokens = tile_tokens_for_strokes(longest, stride, scale) if is_on_a_grid else _TILE_PER_VIEW * _VIEW_TOKENS
    if encoder.input_size:  # Whole windows, so that little of them is padding.
        window = encoder.input_size // stride
        tokens = window * max(1, round(tokens / window))
    tile = min(int(tokens * stride / scale), _MAX_TILE)
    overlap = min(round(_OVERLAP_TOKENS * stride / scale), tile // 4)
    return with_bounded_tile(profile, spec.replace(scale=scale, tile=tile, overlap=overlap))


def view_side(profile: Profile, spec: ModelSpec) -> int | None:
    """Of the random crops that are encoded, in pixels. None for sparse labels, all of which a grid of tiles covers."""
    if profile.is_sparse:
        return None
    return spec.tile if encoder_of(spec).input_size else round(spec.tile / _TILE_PER_VIEW)
