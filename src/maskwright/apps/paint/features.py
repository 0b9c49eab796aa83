"""The tiles of a gallery's images, and the frozen encoder's features of them."""

import random
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.lru import LruCache
from maskwright.errors import FileError
from maskwright.io.images import missing_in
from maskwright.models.encoders import encoder_of
from maskwright.models.families import DEFAULT
from maskwright.models.kernels import has_bfloat16
from maskwright.models.segmenter import Segmenter
from maskwright.models.segmenter import place as placed_on
from maskwright.models.stroke_classifier import Tile
from maskwright.planning.profile import IMAGENET_BY_BANDS, Statistics, usable_statistics
from maskwright.planning.scale import scale_for_strokes, tile_tokens_for_strokes
from maskwright.schema.classes import Class, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.window import Window, window_of
from maskwright.support.cache import ArrayCache
from maskwright.tiler import Axis, tile_box
from maskwright.training.feature_cache import FeatureStore

_STRIDE = encoder_of(DEFAULT).stride
_MAX_TILE = 3072
_OVERLAP_TOKENS = 5
"""With few labels, two tiles can differ over whole regions, and a narrow blend would still show as a straight line."""
_TOKENS_KEPT = 128
TILES_KEPT = 8
_ONE_CLASS = Classes(items=(Class(name="any", value=0, color="#000000"),), table={})
"""Only the encoder is used."""


class Place(NamedTuple):
    """A tile of an image."""

    key: str
    window: Window


class Piece(NamedTuple):
    """A part of an image that the page asks for. Unlike tiles, pieces do not overlap."""

    key: str
    window: Window
    position: tuple[int, ...]
    """Its row and column, which are also those of the last tile that covers it."""


class FeatureCache:
    """The tokens of a gallery's tiles. They are kept on disk, and the latest in memory."""

    def __init__(self, gallery: Gallery, device: torch.device) -> None:
        self._gallery, self.device = gallery, device
        self._tokens: LruCache[Place, Tensor] = LruCache(_TOKENS_KEPT)
        self._random = random.Random(0)
        self.axes = lru_cache(_TOKENS_KEPT)(self._axes)
        self.tile = lru_cache(TILES_KEPT)(self._tile)
        self.has_data = lru_cache(_TOKENS_KEPT)(self._has_data)

    @cached_property
    def _config(self) -> ModelConfig:
        traits = self._gallery.traits
        scale = scale_for_strokes(traits.side, _STRIDE, is_photo=traits.bands.is_photo and not traits.is_map)
        spec = DEFAULT.replace(scale=scale, detail=())
        mean, std = IMAGENET_BY_BANDS[traits.bands.count] if traits.bands.is_photo else self._statistics()
        return ModelConfig(model=spec, classes=_ONE_CLASS, bands=traits.bands, mean=mean, std=std)

    def _statistics(self) -> Statistics:
        traits = self._gallery.traits
        values = np.ma.masked_invalid(
            np.concatenate(list(map(self._gallery.sample, traits.sampled))).astype(np.float64)
        )
        return usable_statistics(values.mean(0).filled(0), values.std(0).filled(0))

    @cached_property
    def _feature_store(self) -> FeatureStore:
        model = placed_on(Segmenter(self._config, load=True).eval(), self.device)
        return FeatureStore(model, ArrayCache(), "bf16" if has_bfloat16(self.device) else "fp32")

    def _axes(self, key: str) -> list[Axis]:
        size, scale = self._gallery.size(key), self._config.model.scale
        side, overlap = (
            round(tokens * _STRIDE / scale)
            for tokens in (tile_tokens_for_strokes(max(size), _STRIDE, scale) + _OVERLAP_TOKENS, _OVERLAP_TOKENS)
        )
        return [Axis(length, min(side, _MAX_TILE), overlap) for length in size]

    def places(self, key: str) -> list[Place]:
        return [self.place(key, position) for position in product(*(range(len(axis)) for axis in self.axes(key)))]

    def place(self, key: str, position: Sequence[int]) -> Place:
        return Place(key, window_of(tile_box(self.axes(key), position)))

    def pieces(self, key: str) -> list[Piece]:
        rows, columns = (list(enumerate(map(slice, axis.starts, axis.ends))) for axis in self.axes(key))
        return [Piece(key, window_of((ys, xs)), (row, column)) for row, ys in rows for column, xs in columns]

    def shrunk_size(self, window: Window) -> list[int]:
        """The size that a window is predicted at."""
        return [max(1, round(min(self._config.model.scale, 1) * side)) for side in window[2:]]

    def tokens(self, place: Place) -> Tensor:
        if place not in self._tokens:
            self._tokens[place] = self._feature_store.tokens(self._gallery.pixels(*place))
        return self._tokens[place]

    def _tile(self, place: Place) -> Tile:
        return Tile(self._gallery.pixels(*place), self.tokens(place), self._config)

    def _has_data(self, key: str, window: Window) -> np.ndarray:
        missing = missing_in(self._gallery.pixels(key, window))
        return np.broadcast_to(True, window[2:]) if missing is None else ~missing

    def encode_more(self, number: int, labelled: Collection[str]) -> None:
        """Tiles that are drawn at random, of images without labels if there are any."""
        keys = [key for key in self._gallery.sources if key not in labelled] or list(self._gallery.sources)
        for key in self._random.choices(keys, k=number):
            with suppress(FileError):
                self.tokens(self._random.choice(self.places(key)))

    def encoded(self) -> list[Place]:
        """Those in memory, the latest first."""
        return [place for place in reversed(self._tokens) if place.key in self._gallery.sources]
