"""What a model's probabilities say about a whole image: how good its mask is likely to be, and how likely it is flagged."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from maskwright.io.masks import number_regions
from maskwright.io.raster import Raster
from maskwright.io.volume import shape_of
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.scores import is_flagged
from maskwright.support.arrays import beside, on_host

if TYPE_CHECKING:
    from maskwright.inference.postprocessing import Part, Prediction

MAX_PIXELS = 1 << 25
"""An image is held whole to try thresholds together with a least size."""
_SCORE_DIGITS = 6


class Evidence:
    """`watch` all of an image's predictions, `add_mask` each part of its post-processed mask, and then ask."""

    def __init__(self, image: Raster, classes: Classes, *, with_regions: bool = False) -> None:
        self.unfamiliar: str | None = None
        """As a Prediction has it."""
        self._background, self._shape = classes.background, shape_of(image)
        self._predicted, self._right, self._true = np.zeros((3, len(classes)))
        """Pixels by class. The last two are as many as the probabilities expect."""
        self._highest = 0.0
        self._has_regions = with_regions and classes.background != IGNORE and image.whole.area <= MAX_PIXELS
        size = (image.height, image.width) if self._has_regions else (0, 0)
        self._foreground, self._indices = np.zeros(size, np.float32), np.zeros(size, np.int16)

    def watch(self, predictions: Iterable["Prediction"]) -> Iterator["Prediction"]:
        for prediction in predictions:
            self._add(prediction)
            yield prediction

    def _add(self, prediction: "Prediction") -> None:
        self.unfamiliar = prediction.unfamiliar
        probabilities, has_data = prediction.probabilities(), prediction.indices != IGNORE
        shown = probabilities if has_data.all() else probabilities * beside(probabilities, has_data)
        self._true += on_host(shown.sum((1, 2)))
        if self._background == IGNORE:
            return
        foreground = (1 - on_host(probabilities[self._background])) * has_data
        self._highest = max(self._highest, float(foreground.max()))
        if self._has_regions:
            self._foreground[prediction.box] = foreground
            self._indices[prediction.box] = prediction.target.foreground(probabilities)[1]

    def add_mask(self, part: "Part") -> None:
        bins, classes = (part.indices + 1).ravel(), len(self._true)
        self._predicted += np.bincount(bins, minlength=classes + 1)[1:]
        self._right += np.bincount(bins, part.confidence.ravel(), classes + 1)[1:] / 100

    @property
    def flagged(self) -> bool | None:
        return is_flagged(self._predicted, self._background)

    @property
    def main_class(self) -> int | None:
        """That with the most pixels, beside the background."""
        return int(self._found.argmax()) if self._found.any() else None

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
        if min_size <= 1 or not self._has_regions:
            return len(thresholds) / unit
        return bisect_left(thresholds, True, key=lambda level: self.largest_region(level / unit) < min_size) / unit

    def largest_region(self, threshold: float, is_labelled: np.ndarray | None = None) -> int:
        """In pixels, of those that reach a labelled one. The image is flagged at any `--min-size` up to that."""
        if threshold > self._highest:
            return 0
        regions = number_regions(((self._indices + 1) * (self._foreground >= threshold)).reshape(self._shape))
        sizes = np.bincount(regions.ravel())
        sizes[0] = 0
        return int((sizes if is_labelled is None or is_labelled.all() else sizes[regions[is_labelled]]).max(initial=0))
