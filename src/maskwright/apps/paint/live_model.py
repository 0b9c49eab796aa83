"""The model that learns while the user paints."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby, product
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from maskwright.apps.paint.features import TILES_KEPT, FeatureCache, Piece, Place
from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.ink import OBJECT_SHIFT, Ink
from maskwright.apps.paint.lru import LruCache
from maskwright.apps.paint.objects import parts_of_objects
from maskwright.apps.paint.store import Store
from maskwright.data.listing import spread_over
from maskwright.errors import FileError, MaskwrightError
from maskwright.inference.postprocessing import Prediction
from maskwright.inference.predictor import Predictor
from maskwright.inference.watershed import InstanceFinder
from maskwright.io.raster import ArrayRaster
from maskwright.models.networks.guided_filter import resized
from maskwright.models.stroke_classifier import Classifier, Points
from maskwright.schema.classes import IGNORE
from maskwright.schema.painting import MAX_NUMBER, NO_CLASS, Patch, Stroke
from maskwright.schema.window import Window, around
from maskwright.scoring.active_learning import MIN_DOUBT, Spot, best_spot, uncertainty_by_class

_LOGITS_KEPT = 1 << 26
"""In values, of the tiles that neighbours are blended with."""
_MIN_LOG_PROBABILITY = -6.0
_MAX_TILES = 96
"""The training tiles are those that were painted on last."""
_MAX_TILES_OF_MASKS = 12
_MAX_TILES_OF_A_STROKE = 6
_NEW_TILES_FOR_A_SPOT = 2
_TILES_FOR_A_SPOT = 4
"""So many are predicted in full. The tokens alone choose them."""
_MAX_ACCEPTED_TILES = 64
_AWAY_FROM_LABELS = 5
"""In tokens, across."""
_RIM = 5
"""In pixels, across. What lies this near to an outlined object is taken for background, or the prediction would swell."""
_START_WEIGHT = 0.5
_START_POINTS_EVERY = 24
"""In pixels. The run that a painting starts from labels such a grid, so that its other classes are not forgotten."""


class Start:
    """The trained model that a painting starts from. `numbers` are those that its classes have in the painting."""

    def __init__(self, predictor: Predictor, numbers: Sequence[int], gallery: Gallery) -> None:
        self._predictor, self.numbers, self._gallery = predictor, numbers, gallery
        self.log_probabilities = lru_cache(TILES_KEPT)(self._predict)

    def _blend(self, key: str, outer: Window) -> Iterator[Prediction]:
        def read(window: Window) -> np.ndarray:
            return self._gallery.pixels(key, window.inside(outer), self._predictor.config.bands)

        return self._predictor.blend(read, outer[2:])

    def _predict(self, place: Place) -> Tensor:
        found = torch.empty(len(self.numbers), place.window.height, place.window.width)
        for part in self._blend(*place):
            found[:, *part.window.slices] = (
                torch.as_tensor(part.logits()).log_softmax(0).clamp(min=_MIN_LOG_PROBABILITY)
            )
        return found

    def objects(self, key: str, window: Window, numbers: np.ndarray, background: int) -> np.ndarray | None:
        """If it is a model of objects: those that its distance map splits a window's class numbers into.

        What is too small for one becomes `background` in `numbers`.
        """
        config = self._predictor.config
        if not config.model.objects:
            return None
        objects = np.zeros(numbers.shape, np.int32)
        with InstanceFinder(ArrayRaster(numbers[..., None]), background) as finder:
            for part in self._blend(key, window):
                own = numbers[part.window.slices].astype(np.int16)
                finder.add(part.window, np.where(own == NO_CLASS, IGNORE, own), part.distances())
            finder.find(self._predictor.postprocessing.settings(config).replace(min_confidence=0))
            for strip, indices, found in finder.strips():
                numbers[strip.slices], objects[strip.slices] = indices.clip(min=NO_CLASS), found
        return objects


class ClassLogits(NamedTuple):
    numbers: Tensor
    """The class number of each plane of logits."""
    logits: Tensor

    def likeliest(self) -> np.ndarray:
        return self.numbers.to(torch.uint8)[self.logits.max(0).indices].numpy()


class Suggestion(NamedTuple):
    image: str
    x: float
    y: float
    said: str
    """Why, for the page to show."""


class LiveModel:
    """The interactive classifier, with the tiles that it is trained on. Use it from one thread."""

    def __init__(self, store: Store, ink: Ink, features: FeatureCache, start: Start | None) -> None:
        self._store, self._ink, self._features, self._start = store, ink, features, start
        self._places_by_stroke: dict[str, list[Place]] = {}
        self._points = lru_cache(2 * _MAX_TILES)(self._sample)
        self._fitted = lru_cache(1)(self._fit)
        self._version = -1
        self._classifier: Classifier | None = None
        self._kept_scores: LruCache[Place, ClassLogits] = LruCache(1)
        self._offered: list[tuple[str, float, float]] = []

    def classifier(self) -> Classifier | None:
        """None until two classes are painted. It is fitted again if the painting has changed since the last call."""
        version = self._store.version
        if version != self._version:
            # With a third class, it is not known what lies around an object. A trained model knows the edges.
            rim = self._store.painting.background if len(self._active()) == 2 and not self._start else NO_CLASS
            self._classifier = self._fitted(tuple(self._training_tiles().items()), self._active(), rim)
            self._version = version
            self._kept_scores.clear()
        return self._classifier

    def _active(self) -> frozenset[int]:
        return frozenset(one.number for one in self._store.painting.active)

    def _training_tiles(self) -> dict[Place, tuple[int, ...]]:
        """The tiles to learn from, each with the numbers of the strokes that may touch it."""
        painted = self._store.painted()
        strokes = [(number, key, one) for key, found in painted.items() for number, one in found.items()]
        own: dict[Place, None] = {}
        of_masks: dict[Place, None] = {}
        for _, key, stroke in sorted(strokes, key=lambda item: -item[0]):
            places, most = (of_masks, _MAX_TILES_OF_MASKS) if stroke.origin in ("file", "model") else (own, _MAX_TILES)
            if len(places) < most:
                places.update(dict.fromkeys(self._places_of(key, stroke)))
        tiles = {}
        for key, on_image in groupby(sorted(own | of_masks), lambda place: place.key):
            numbers, boxes = np.array(list(painted[key])), np.array(list(map(self._ink.box, painted[key].values())))
            starts, stops = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
            for place in on_image:
                start, size = place.window[:2], place.window[2:]
                tiles[place] = tuple(numbers[((starts < np.add(start, size)) & (stops > start)).all(1)].tolist())
        return tiles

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

    def _sample(self, place: Place, _strokes: tuple[int, ...], active: frozenset[int], rim: int) -> Points | None:
        try:
            numbers = self._ink.numbers(*place) * self._features.has_data(*place)
        except FileError:
            return None
        if not numbers.any():
            return None
        if rim != NO_CLASS:
            in_objects = (self._ink.codes(*place) >> OBJECT_SHIFT > 0).view(np.uint8)
            numbers[_near(in_objects, _RIM) & (numbers == NO_CLASS) & self._features.has_data(*place)] = rim
        if self._start:
            on_grid = np.s_[::_START_POINTS_EVERY, ::_START_POINTS_EVERY]
            guessed = self._of_start(place, active, numbers.shape).likeliest()[on_grid]
            numbers[on_grid] = np.where(_near(numbers, 4 * _START_POINTS_EVERY)[on_grid], numbers[on_grid], guessed)
        return self._features.tile(place).points(np.where(numbers == NO_CLASS, IGNORE, numbers.astype(np.int16)))

    def _fit(
        self, tiles: tuple[tuple[Place, tuple[int, ...]], ...], active: frozenset[int], rim: int
    ) -> Classifier | None:
        found = [points for place, strokes in tiles if (points := self._points(place, strokes, active, rim))]
        if not found:
            return None
        points = Points.joined(found)
        return Classifier(points) if len(points.classes.unique()) > 1 else None

    def _of_start(self, place: Place, active: frozenset[int], size: tuple[int, ...]) -> ClassLogits:
        assert self._start is not None
        is_kept = torch.tensor([number in active for number in self._start.numbers])
        numbers = torch.tensor(self._start.numbers) * is_kept
        return ClassLogits(numbers, resized(self._start.log_probabilities(place), size))

    def _scores(self, place: Place) -> ClassLogits | None:
        """Of one tile alone, by the latest classifier. Do not change them."""
        if place not in self._kept_scores:
            if (scores := self._predict(place)) is None:
                return None
            self._kept_scores.size = _LOGITS_KEPT // scores.logits.numel() + 1
            self._kept_scores[place] = scores
        return self._kept_scores[place]

    def _predict(self, place: Place) -> ClassLogits | None:
        tile, classifier = self._features.tile(place), self._classifier
        painted = ClassLogits(classifier.classes, classifier.logits(tile)) if classifier else None
        if self._start is None:
            return painted
        start = self._of_start(place, self._active(), tile.pixels.shape[:2])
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
        return ClassLogits(numbers, torch.cat([painted.logits, painted.logits.amax(0) + leads]))

    def _blended(self, piece: Piece) -> ClassLogits | None:
        """The mean of the tiles over a piece, with the tiler's weights."""
        axes, size = self._features.axes(piece.key), self._features.shrunk_size(piece.window)
        if all(len(axis) == 1 for axis in axes):
            return self._scores(Place(piece.key, piece.window))
        centres = [
            start + (np.arange(cells) + 0.5) * length / cells
            for start, length, cells in zip(piece.window[:2], piece.window[2:], size, strict=True)
        ]
        covering = (
            range(at, axis.first_overlapping(at) - 1, -1) for axis, at in zip(axes, piece.position, strict=True)
        )
        sums, weights = None, torch.zeros(size)
        for position in product(*covering):
            scores = self._scores(self._features.place(piece.key, position))
            if scores is None:
                return None
            logits, tapers = scores.logits, []
            for dim, (axis, at, places) in enumerate(zip(axes, position, centres, strict=True), 1):
                inside = places[places < axis.starts[at] + axis.size] - axis.starts[at]
                logits = logits.index_select(dim, torch.from_numpy(inside * logits.shape[dim] / axis.size).long())
                tapers.append(torch.from_numpy(axis.taper[inside.astype(int)]))
            weight = torch.outer(*tapers)
            sums = torch.zeros(len(logits), *size) if sums is None else sums
            sums[:, : weight.shape[0], : weight.shape[1]].addcmul_(logits, weight)
            weights[: weight.shape[0], : weight.shape[1]] += weight
        assert scores is not None
        assert sums is not None
        return ClassLogits(scores.numbers, sums / weights)

    def overlay(self, piece: Piece) -> np.ndarray | None:
        """uint8 [3, y, x]: the class where no stroke lies, the uncertainty, and whether the model contradicts a stroke."""
        self.classifier()
        scores = self._blended(piece)
        if scores is None:
            return None
        best, positions = scores.logits.max(0)
        second = scores.logits.scatter(0, positions[None], -torch.inf).amax(0)
        uncertainty = (255 * (second - best).exp()).to(torch.uint8).numpy()
        predicted = scores.numbers.to(torch.uint8)[positions].numpy()
        strokes = _resized_labels(self._ink.numbers(piece.key, piece.window), predicted.shape)
        has_data = _resized_labels(self._features.has_data(piece.key, piece.window).view(np.uint8), predicted.shape)
        is_free = (strokes == NO_CLASS) * has_data
        return np.stack([predicted * is_free, uncertainty * is_free, (strokes != NO_CLASS) & (strokes != predicted)])

    def prediction(self, key: str, window: Window) -> list[Patch]:
        """The predicted classes, and any objects, of the window's pixels that have no label yet."""
        pieces = {piece: part for piece in self._features.pieces(key) if (part := piece.window.shared_with(window))}
        if not pieces:
            return []
        if len(pieces) > _MAX_ACCEPTED_TILES:
            raise MaskwrightError("That is too large an area to accept at once. Zoom in, and accept what is in view.")
        self.classifier()
        window = around(pieces.values())
        numbers, is_labelled = np.zeros(window[2:], np.uint8), np.zeros(window[2:], bool)
        for piece, part in pieces.items():
            scores = self._blended(piece)
            if scores is None:
                raise MaskwrightError("There is no prediction yet. Paint a stroke of two classes first.")
            likeliest = scores._replace(logits=resized(scores.logits, piece.window[2:])).likeliest()
            source, target = part.seen_from(piece.window).slices, part.seen_from(window).slices
            numbers[target] = (likeliest * self._features.has_data(key, piece.window))[source]
            is_labelled[target] = self._ink.numbers(key, piece.window)[source] != NO_CLASS
        objects = self._start.objects(key, window, numbers, self._store.painting.background) if self._start else None
        if objects is not None:
            whole = around(piece.window for piece in self._features.pieces(key))
            numbers[parts_of_objects(objects, is_labelled, window, whole)] = NO_CLASS
        numbers[is_labelled] = NO_CLASS
        slices = {part: part.seen_from(window).slices for part in pieces.values()}
        return [Patch.of(numbers[at], part, None if objects is None else objects[at]) for part, at in slices.items()]

    def next_spot(self) -> Suggestion:
        """Where the prediction that the page shows is unsure, or else where it contradicts a label.

        It is looked for in all tiles that are encoded, and in a few more each time.
        """
        features, classifier = self._features, self.classifier()
        if classifier is None and self._start is None:
            raise MaskwrightError("Paint a stroke of two classes first. Then the model can say where it is unsure.")
        features.encode_more(_NEW_TILES_FOR_A_SPOT, labelled=self._store.painted())
        places = features.encoded()
        if classifier:
            coarse = {
                one: ClassLogits(classifier.classes, classifier.coarse_logits(features.tokens(one))) for one in places
            }
            places.sort(key=lambda place: self._unsure_spot(place, coarse[place], min_doubt=0).worth, reverse=True)
        shown = [(place, scores) for place in places[:_TILES_FOR_A_SPOT] if (scores := self._scores(place))]
        looks: dict[str, Callable[[Place, ClassLogits], Spot]] = {
            "The model is unsure in the ring. Paint there with the right class.": self._unsure_spot,
            "The model disagrees with the label in the ring. Correct it, if it is wrong.": self._disputed_spot,
            "The model is sure of nearly all that it has looked at. It is most unsure in the ring.": partial(
                self._unsure_spot, min_doubt=0
            ),
        }
        for said, look in looks.items() if shown else ():
            spot, (key, window) = max((look(place, scores), place) for place, scores in shown)
            if spot.worth:
                x, y = window.left + spot.across * window.width, window.top + spot.down * window.height
                self._offered.append((key, x, y))
                return Suggestion(key, x, y, said)
        raise MaskwrightError("There is nothing to paint where the model has just looked. Ask again to search further.")

    def _unsure_spot(self, place: Place, scores: ClassLogits, min_doubt: float = MIN_DOUBT) -> Spot:
        strokes = torch.zeros(MAX_NUMBER + 1, dtype=torch.long)
        if self._classifier:
            strokes[self._classifier.classes] = self._classifier.strokes_by_class
        allowed = self._allowed(place, away_from=self._ink.numbers(*place) != NO_CLASS)
        return best_spot(uncertainty_by_class(scores.logits.softmax(0)), allowed, strokes[scores.numbers], min_doubt)

    def _disputed_spot(self, place: Place, scores: ClassLogits) -> Spot:
        labels = torch.from_numpy(_resized_labels(self._ink.numbers(*place), scores.logits.shape[1:]))
        probabilities = scores.logits.softmax(0)
        lead = probabilities.amax(0) - (probabilities * (scores.numbers[:, None, None] == labels)).sum(0)
        return best_spot((lead * (labels != NO_CLASS))[None], self._allowed(place), torch.zeros(1))

    def _allowed(self, place: Place, away_from: np.ndarray | None = None) -> Tensor:
        """The tokens that may be suggested. They have data, and are not near a spot that was offered before.

        No other tile covers them, so this one's scores are those that are shown.
        """
        (key, window), grid = place, self._features.tokens(place).shape[:2]
        is_taken = (
            ~self._features.has_data(*place) if away_from is None else away_from | ~self._features.has_data(*place)
        )
        for image, x, y in self._offered:
            if image == key and (pixel := window.shared_with(Window(int(y), int(x), 1, 1))):
                is_taken[pixel.seen_from(window).slices] = True
        is_blended = np.add.outer(
            *(
                axis.total_weight[side] != axis.taper
                for axis, side in zip(self._features.axes(key), window.slices, strict=True)
            )
        )
        taken, blended = (
            cv2.resize(one.astype(np.float32), grid[::-1], interpolation=cv2.INTER_AREA) > 0
            for one in (is_taken, is_blended)
        )
        return torch.from_numpy(~(_near(taken.view(np.uint8), _AWAY_FROM_LABELS) | blended))


def _near(values: np.ndarray, across: int) -> np.ndarray:
    return cv2.dilate(values, np.ones((across, across), np.uint8)) > 0


def _resized_labels(numbers: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(numbers, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
