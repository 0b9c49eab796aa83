"""The model that learns while the user paints, and the feature cache behind it."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.ink import Ink
from maskwright.apps.paint.store import Store
from maskwright.data.listing import spread_over
from maskwright.errors import FileError, MaskwrightError
from maskwright.inference.predictor import Predictor
from maskwright.io.images import missing_in
from maskwright.models.encoders import encoder_of
from maskwright.models.families import DEFAULT
from maskwright.models.kernels import has_bfloat16
from maskwright.models.networks.guided_filter import resized
from maskwright.models.segmenter import Segmenter
from maskwright.models.segmenter import place as placed_on
from maskwright.models.stroke_classifier import Classifier, Points, Tile
from maskwright.planning.profile import IMAGENET_BY_BANDS, Statistics, usable_statistics
from maskwright.planning.scale import scale_for_strokes, tile_tokens_for_strokes
from maskwright.schema.classes import IGNORE, Class, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.painting import NO_CLASS, Patch, Stroke
from maskwright.schema.window import Window, blocks
from maskwright.scoring.active_learning import best_spot
from maskwright.support.cache import ArrayCache
from maskwright.training.feature_cache import FeatureStore

_STRIDE = encoder_of(DEFAULT).stride
_MAX_TILE = 3072
_TOKENS_KEPT = 96
_TILES_KEPT = 8
_MIN_LOG_PROBABILITY = -6.0
_ONE_CLASS = Classes(items=(Class(name="any", value=0, color="#000000"),), table={})
"""Only the encoder is used."""
_MAX_TILES = 96
"""The training tiles are those that were painted on last."""
_MAX_TILES_OF_MASKS = 12
_MAX_TILES_OF_A_STROKE = 6
_NEW_TILES_FOR_A_SPOT = 2
_MAX_ACCEPTED_TILES = 64
_AWAY_FROM_LABELS = 5
"""In tokens, across."""
_START_WEIGHT = 0.5
_START_POINTS_EVERY = 24
"""In pixels. The run that a painting starts from labels such a grid, so that its other classes are not forgotten."""


class Place(NamedTuple):
    """A tile of an image."""

    key: str
    window: Window


class FeatureCache:
    """The tokens of a gallery's tiles. They are kept on disk, and the latest in memory."""

    def __init__(self, gallery: Gallery, device: torch.device) -> None:
        self._gallery, self._device = gallery, device
        self._tokens: OrderedDict[Place, Tensor] = OrderedDict()
        self._random = random.Random(0)
        self.tile = lru_cache(_TILES_KEPT)(self._tile)
        self.has_data = lru_cache(_TOKENS_KEPT)(self._has_data)

    @cached_property
    def _config(self) -> ModelConfig:
        kind = self._gallery.kind
        scale = scale_for_strokes(kind.side, _STRIDE, is_photo=kind.bands.is_photo and not kind.is_map)
        spec = DEFAULT.replace(scale=scale, detail=())
        mean, std = IMAGENET_BY_BANDS[kind.bands.count] if kind.bands.is_photo else self._statistics()
        return ModelConfig(model=spec, classes=_ONE_CLASS, bands=kind.bands, mean=mean, std=std)

    def _statistics(self) -> Statistics:
        kind = self._gallery.kind
        parts = [self._gallery.middle_pixels(key)[::4, ::4].reshape(-1, kind.bands.count) for key in kind.sampled]
        values = np.ma.masked_invalid(np.concatenate(parts).astype(np.float64))
        return usable_statistics(values.mean(0).filled(0), values.std(0).filled(0))

    @cached_property
    def _feature_store(self) -> FeatureStore:
        model = placed_on(Segmenter(self._config, load=True).eval(), self._device)
        return FeatureStore(model, ArrayCache(), "bf16" if has_bfloat16(self._device) else "fp32")

    def places(self, key: str) -> list[Place]:
        size, scale = self._gallery.size(key), self._config.model.scale
        side = round(tile_tokens_for_strokes(max(size), _STRIDE, scale) * _STRIDE / scale)
        return [Place(key, window) for window in blocks(*size, min(side, _MAX_TILE))]

    def tokens(self, place: Place) -> Tensor:
        if place not in self._tokens:
            self._tokens[place] = self._feature_store.tokens(self._gallery.pixels(*place))
            if len(self._tokens) > _TOKENS_KEPT:
                self._tokens.popitem(last=False)
        self._tokens.move_to_end(place)
        return self._tokens[place]

    def _tile(self, place: Place) -> Tile:
        return Tile(self._gallery.pixels(*place), self.tokens(place), self._config)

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
            return self._gallery.pixels(place.key, window.inside(place.window), self._predictor.config.bands)

        found = torch.empty(len(self.numbers), place.window.height, place.window.width)
        for part in self._predictor.blend(read, place.window[2:]):
            found[:, *part.window.slices] = (
                torch.as_tensor(part.logits()).log_softmax(0).clamp(min=_MIN_LOG_PROBABILITY)
            )
        return found


class Scores(NamedTuple):
    numbers: Tensor
    """The class number of each plane of logits."""
    logits: Tensor

    def likeliest(self) -> np.ndarray:
        return self.numbers.to(torch.uint8)[self.logits.max(0).indices].numpy()


class LiveModel:
    """The interactive classifier, with the tiles that it is trained on. Use it from one thread."""

    def __init__(self, store: Store, ink: Ink, features: FeatureCache, start: Start | None) -> None:
        self._store, self._ink, self._features, self._start = store, ink, features, start
        self._places_by_stroke: dict[str, list[Place]] = {}
        self._points = lru_cache(2 * _MAX_TILES)(self._sample)
        self._fitted = lru_cache(1)(self._fit)
        self._offered: list[tuple[Place, float, float]] = []

    def classifier(self) -> Classifier | None:
        """None until two classes are painted."""
        active = frozenset(one.number for one in self._store.painting.active)
        return self._fitted(tuple(self._training_tiles().items()), active)

    def _training_tiles(self) -> dict[Place, tuple[int, ...]]:
        """The tiles to learn from, each with the numbers of the strokes that may touch it."""
        painted = self._store.painted()
        strokes = [(number, key, one) for key, found in painted.items() for number, one in found.items()]
        by_hand: dict[Place, None] = {}
        of_masks: dict[Place, None] = {}
        for _, key, stroke in sorted(strokes, key=lambda item: -item[0]):
            places, most = (by_hand, _MAX_TILES) if stroke.origin == "hand" else (of_masks, _MAX_TILES_OF_MASKS)
            if len(places) < most:
                places.update(dict.fromkeys(self._places_of(key, stroke)))
        return {
            place: tuple(n for n, one in painted[place.key].items() if self._ink.box(one).shared_with(place.window))
            for place in sorted(by_hand | of_masks)
        }

    def _places_of(self, key: str, stroke: Stroke) -> list[Place]:
        if stroke.id not in self._places_by_stroke:
            try:
                near = [
                    place for place in self._features.places(key) if self._ink.box(stroke).shared_with(place.window)
                ]
            except FileError:  # The page says so when that image is opened.
                near = []
            if stroke.tool == "brush" and len(near) > _MAX_TILES_OF_A_STROKE:
                pixels = [Window(int(y), int(x), 1, 1) for x, y in stroke.points]
                near = [place for place in near if any(map(place.window.shared_with, pixels))]
            self._places_by_stroke[stroke.id] = list(spread_over(near, _MAX_TILES_OF_A_STROKE))
        return self._places_by_stroke[stroke.id]

    def _sample(self, place: Place, _strokes: tuple[int, ...], active: frozenset[int]) -> Points | None:
        try:
            numbers = self._ink.numbers(*place) * self._features.has_data(place)
        except FileError:
            return None
        if not numbers.any():
            return None
        if self._start:
            on_grid = np.s_[::_START_POINTS_EVERY, ::_START_POINTS_EVERY]
            guessed = self._of_start(place, active, numbers.shape).likeliest()[on_grid]
            numbers[on_grid] = np.where(_near(numbers, 4 * _START_POINTS_EVERY)[on_grid], numbers[on_grid], guessed)
        return self._features.tile(place).points(np.where(numbers == NO_CLASS, IGNORE, numbers.astype(np.int16)))

    def _fit(self, tiles: tuple[tuple[Place, tuple[int, ...]], ...], active: frozenset[int]) -> Classifier | None:
        found = [points for place, strokes in tiles if (points := self._points(place, strokes, active))]
        if not found:
            return None
        points = Points.joined(found)
        return Classifier(points) if len(points.classes.unique()) > 1 else None

    def _of_start(self, place: Place, active: frozenset[int], size: tuple[int, ...]) -> Scores:
        assert self._start is not None
        is_kept = torch.tensor([number in active for number in self._start.numbers])
        numbers = torch.tensor(self._start.numbers) * is_kept
        return Scores(numbers, resized(self._start.log_probabilities(place), size))

    def _scores(self, place: Place) -> Scores | None:
        tile, classifier = self._features.tile(place), self.classifier()
        painted = Scores(classifier.classes, classifier.logits(tile)) if classifier else None
        if self._start is None:
            return painted
        active = frozenset(one.number for one in self._store.painting.active)
        start = self._of_start(place, active, tile.pixels.shape[:2])
        if painted is None:
            return start
        for number, logits in zip(painted.numbers, painted.logits, strict=True):
            known = start.logits[start.numbers == number]
            logits += _START_WEIGHT * (known[0] if len(known) else start.logits.amax(0))
        is_new = torch.isin(start.numbers, painted.numbers, invert=True) & (start.numbers != NO_CLASS)
        if is_new.all():
            return painted
        # A class that has no training point wins wherever the run prefers it to those that have.
        leads = start.logits[is_new] - start.logits[~is_new].amax(0)
        numbers = torch.cat([painted.numbers, start.numbers[is_new]])
        return Scores(numbers, torch.cat([painted.logits, painted.logits.amax(0) + leads]))

    def overlay(self, place: Place) -> np.ndarray | None:
        """uint8 [3, y, x]: the class where no stroke lies, the uncertainty, and whether the model contradicts a stroke."""
        scores = self._scores(place)
        if scores is None:
            return None
        best, positions = scores.logits.max(0)
        second = scores.logits.scatter(0, positions[None], -torch.inf).amax(0)
        uncertainty = (255 * (second - best).exp()).to(torch.uint8).numpy()
        predicted = scores.numbers.to(torch.uint8)[positions].numpy()
        strokes = _fitted(self._ink.numbers(*place), predicted.shape)
        has_data = _fitted(self._features.has_data(place).view(np.uint8), predicted.shape)
        is_free = (strokes == NO_CLASS) * has_data
        return np.stack([predicted * is_free, uncertainty * is_free, (strokes != NO_CLASS) & (strokes != predicted)])

    def prediction(self, key: str, window: Window) -> list[Patch]:
        """The predicted classes of the window's pixels that have no label yet."""
        places = [place for place in self._features.places(key) if place.window.shared_with(window)]
        if len(places) > _MAX_ACCEPTED_TILES:
            raise MaskwrightError("That is too much to accept at once. Zoom in, and accept what is in view.")
        patches = []
        for place in places:
            scores, shared = self._scores(place), place.window.shared_with(window) or window
            if scores is None:
                raise MaskwrightError("There is no prediction yet. Paint a stroke of two classes first.")
            numbers = scores._replace(logits=resized(scores.logits, place.window[2:])).likeliest()
            numbers *= (self._ink.numbers(*place) == NO_CLASS) & self._features.has_data(place)
            patches.append(Patch.of(numbers[shared.seen_from(place.window).slices], shared))
        return patches

    def next_spot(self) -> tuple[str, float, float]:
        """An image, and x and y in it. It is looked for in all tiles that are encoded, and in a few more each time."""
        classifier = self.classifier()
        if classifier is None:
            raise MaskwrightError("Paint a stroke of two classes first. Then the model can say where it is unsure.")
        places = self._features.encoded(more=_NEW_TILES_FOR_A_SPOT)
        logits = [classifier.coarse_logits(self._features.tokens(place)) for place in places]
        free = [self._free(place, one.shape[1:]) for place, one in zip(places, logits, strict=True)]
        spot = best_spot(logits, free, classifier.strokes_by_class)
        key, window = place = places[spot.tile]
        self._offered.append((place, spot.down, spot.across))
        return key, window.left + spot.across * window.width, window.top + spot.down * window.height

    def _free(self, place: Place, grid: tuple[int, ...]) -> Tensor:
        """Where a token has data, and is not near a label or a spot that was offered before."""
        is_taken = (self._ink.numbers(*place) != NO_CLASS) | ~self._features.has_data(place)
        taken = cv2.resize(is_taken.astype(np.float32), grid[::-1], interpolation=cv2.INTER_AREA) > 0
        for offered, down, across in self._offered:
            taken[int(down * grid[0]), int(across * grid[1])] |= offered == place
        return torch.from_numpy(~_near(taken.view(np.uint8), _AWAY_FROM_LABELS))


def _near(values: np.ndarray, across: int) -> np.ndarray:
    return cv2.dilate(values, np.ones((across, across), np.uint8)) > 0


def _fitted(numbers: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(numbers, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
