"""What a model's probabilities say about a whole image: how good its mask is likely to be, and how likely it is flagged."""

import math
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from maskwright.io.masks import number_regions
from maskwright.io.raster import Raster
from maskwright.io.scratch import Scratch
from maskwright.io.volume import shape_of
from maskwright.models.targets import Target
from maskwright.schema.classes import IGNORE
from maskwright.schema.counts import is_flagged
from maskwright.support.arrays import beside, on_host

if TYPE_CHECKING:
    from maskwright.inference.postprocessing import Part, Prediction

MAX_PIXELS = 1 << 25
"""An image is held whole to try thresholds together with a least size."""
_SCORE_DIGITS = 6
_FOREGROUND = np.dtype([("probability", np.float32), ("index", np.int16)])


class Evidence:
    """`watch` all of an image's predictions, `add_mask` each part of its post-processed mask, and then ask."""

    def __init__(self, image: Raster, target: Target, *, with_regions: bool = False) -> None:
        self.unfamiliar: str | None = None
        """As a Prediction has it."""
        self._target, self._shape, self._whole = target, shape_of(image), image.whole
        self._background = target.classes.empty_entry
        self._predicted, self._right, self._true = np.zeros((3, target.classes.counted))
        """Pixels, as `Classes.by_class` has them. The last two are as many as the probabilities expect."""
        self._peaks = np.zeros(target.class_axis or 1)
        """The highest probability of foreground: in the image, or in the layer of each of the classes that overlap."""
        self._layers = None
        if with_regions and self._background != IGNORE and image.whole.area <= MAX_PIXELS:
            self._layers = Scratch(image.width, _FOREGROUND)
            weakref.finalize(self, self._layers.close)

    def watch(self, predictions: Iterable["Prediction"]) -> Iterator["Prediction"]:
        for prediction in predictions:
            self._add(prediction)
            yield prediction

    def _add(self, prediction: "Prediction") -> None:
        self.unfamiliar = prediction.unfamiliar
        probabilities, has_data = prediction.probabilities(), prediction.indices != IGNORE
        shown = probabilities if has_data.all() else probabilities * beside(probabilities, has_data)
        self._true[: len(shown)] += on_host(shown.sum((1, 2)))
        if self._background == IGNORE:
            return
        layers = self._target.foreground(probabilities) * has_data
        self._peaks = np.maximum(self._peaks, layers.max((1, 2)))
        if self._layers:
            pixels = np.zeros(layers.shape[1:], _FOREGROUND)
            pixels["index"] = self._target.likeliest_other(probabilities)
            for layer, foreground in enumerate(layers):
                pixels["probability"] = foreground
                self._layers.below(layer * self._whole.height).write(prediction.window, pixels)

    def add_mask(self, part: "Part") -> None:
        self._predicted += self._target.count_pixels(part.indices)
        self._right += self._target.count_pixels(part.indices, part.confidence) / 100

    @property
    def _highest(self) -> float:
        return float(self._peaks.max())

    @property
    def flagged(self) -> bool | None:
        return is_flagged(self._predicted, self._background)

    def main_class(self, *, beside_background: bool) -> int | None:
        """That with the most pixels."""
        pixels = self._found if beside_background else self._predicted
        return int(pixels.argmax()) if pixels.any() else None

    @property
    def _found(self) -> np.ndarray:
        return self._predicted * (np.arange(len(self._true)) != self._background)

    @property
    def confidence(self) -> float | None:
        """The IoU that the probabilities expect, as a mean over the predicted classes beside the background.

        For a mask of background alone, it is the probability that even its least sure pixel is that. None without data.
        """
        counted = self._found > 0
        if not counted.any():
            return 1 - self._highest if self._predicted.any() else None
        return min(1.0, float(np.mean(self._right[counted] / (self._predicted + self._true - self._right)[counted])))

    def score(self, min_size: int = 0) -> float | None:
        """The highest `--threshold` at which the image is flagged. None without data or without a background."""
        if self._background == IGNORE or not self._predicted.any():
            return None
        unit = 10**_SCORE_DIGITS
        thresholds = range(1, math.floor(self._highest * unit) + 1)
        if min_size <= 1 or not self._layers:
            return len(thresholds) / unit
        return bisect_left(thresholds, True, key=lambda level: self.largest_region(level / unit) < min_size) / unit

    def largest_region(self, threshold: float, is_labelled: np.ndarray | None = None) -> int:
        """In pixels, of those that reach a labelled one. The image is flagged at any `--min-size` up to that."""
        assert self._layers is not None
        largest = 0
        for layer in np.flatnonzero(self._peaks >= threshold).tolist():
            pixels = self._layers.below(layer * self._whole.height).read(self._whole).reshape(self._shape)
            regions = number_regions((pixels["index"] + 1) * (pixels["probability"] >= threshold))
            sizes = np.bincount(regions.ravel())
            sizes[0] = 0
            reached = sizes if is_labelled is None or is_labelled.all() else sizes[regions[is_labelled]]
            largest = max(largest, int(reached.max(initial=0)))
        return largest
