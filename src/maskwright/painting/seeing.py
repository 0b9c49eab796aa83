"""The feature cache of a gallery's tiles, and the predictions of a model to start from."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.errors import FileError
from maskwright.models.encoders import encoder_of
from maskwright.models.kernels import has_bfloat16
from maskwright.models.presets import DEFAULT
from maskwright.models.segmenter import Segmenter, place
from maskwright.painting.gallery import Gallery
from maskwright.planning.normalisation import IMAGENET_BY_BANDS, Statistics, usable_statistics
from maskwright.planning.scale import scale_for_strokes, tile_tokens_for_strokes
from maskwright.prediction.predictor import Predictor
from maskwright.rasters.images import missing_in
from maskwright.sampling.features import FeatureStore
from maskwright.schema.card import Card
from maskwright.schema.classes import Class, Classes
from maskwright.schema.window import Window, blocks
from maskwright.strokes.tiles import Tile
from maskwright.support.cache import ArrayCache

_STRIDE = encoder_of(DEFAULT).stride
_MOST_TILE = 3072
_TOKENS_KEPT = 96
_TILES_KEPT = 8
_LEAST_LOG_PROBABILITY = -6.0
_ONE_CLASS = Classes(items=(Class(name="any", value=0, color="#000000"),), table={})
"""Only the encoder is used."""


class Place(NamedTuple):
    """A tile of an image."""

    key: str
    window: Window


class Seeing:
    """The tokens of a gallery's tiles. They are kept on disk, and the latest in memory."""

    def __init__(self, gallery: Gallery, device: torch.device) -> None:
        self._gallery, self._device = gallery, device
        self._tokens: OrderedDict[Place, Tensor] = OrderedDict()
        self._random = random.Random(0)
        self.tile = lru_cache(_TILES_KEPT)(self._tile)
        self.has_data = lru_cache(_TOKENS_KEPT)(self._has_data)

    @cached_property
    def _card(self) -> Card:
        kind = self._gallery.kind
        scale = scale_for_strokes(kind.side, _STRIDE, is_photo=kind.bands.is_photo and not kind.is_map)
        spec = DEFAULT.replace(scale=scale, detail=())
        mean, std = IMAGENET_BY_BANDS[kind.bands.count] if kind.bands.is_photo else self._statistics()
        return Card(model=spec, classes=_ONE_CLASS, bands=kind.bands, mean=mean, std=std)

    def _statistics(self) -> Statistics:
        kind = self._gallery.kind
        parts = [self._gallery.middle_pixels(key)[::4, ::4].reshape(-1, kind.bands.count) for key in kind.sampled]
        values = np.ma.masked_invalid(np.concatenate(parts).astype(np.float64))
        return usable_statistics(values.mean(0).filled(0), values.std(0).filled(0))

    @cached_property
    def _features(self) -> FeatureStore:
        model = place(Segmenter(self._card, load=True).eval(), self._device)
        return FeatureStore(model, ArrayCache(), "bf16" if has_bfloat16(self._device) else "fp32")

    def places(self, key: str) -> list[Place]:
        size, scale = self._gallery.size(key), self._card.model.scale
        side = round(tile_tokens_for_strokes(max(size), _STRIDE, scale) * _STRIDE / scale)
        return [Place(key, window) for window in blocks(*size, min(side, _MOST_TILE))]

    def tokens(self, place: Place) -> Tensor:
        if place not in self._tokens:
            self._tokens[place] = self._features.tokens(self._gallery.pixels(*place))
            if len(self._tokens) > _TOKENS_KEPT:
                self._tokens.popitem(last=False)
        self._tokens.move_to_end(place)
        return self._tokens[place]

    def _tile(self, place: Place) -> Tile:
        return Tile(self._gallery.pixels(*place), self.tokens(place), self._card)

    def _has_data(self, place: Place) -> np.ndarray:
        missing = missing_in(self._gallery.pixels(*place))
        return np.broadcast_to(True, place.window[2:]) if missing is None else ~missing

    def encoded(self, more: int) -> list[Place]:
        """Those in memory, after so many `more` are drawn at random."""
        for key in self._random.choices(list(self._gallery.sources), k=more):
            with suppress(FileError):
                self.tokens(self._random.choice(self.places(key)))
        return list(self._tokens)


class Start:
    """The trained model that a painting starts from. `numbers` are those that its classes have in the painting."""

    def __init__(self, predictor: Predictor, numbers: Sequence[int], gallery: Gallery) -> None:
        self._predictor, self.numbers, self._gallery = predictor, numbers, gallery
        self.log_probabilities = lru_cache(_TILES_KEPT)(self._predict)

    def _predict(self, place: Place) -> Tensor:
        def read(window: Window) -> np.ndarray:
            return self._gallery.pixels(place.key, window.inside(place.window), self._predictor.card.bands)

        found = torch.empty(len(self.numbers), place.window.height, place.window.width)
        for part in self._predictor.blend(read, place.window[2:]):
            found[:, *part.window.slices] = part.logits().log_softmax(0).clamp(min=_LEAST_LOG_PROBABILITY)
        return found
