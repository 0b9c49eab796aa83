"""Whether each image is flagged, and how `--threshold` and `--min-size` trade misses against false alarms."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

import numpy as np

from maskwright.inference.postprocessing import Prediction
from maskwright.io.masks import number_regions
from maskwright.io.raster import Raster
from maskwright.io.volume import shape_of
from maskwright.schema.classes import IGNORE
from maskwright.schema.sample import Sample
from maskwright.schema.scores import ImageCounts, Verdict, Verdicts, is_flagged

_THRESHOLDS = (0.5, 0.7, 0.3, 0.9, 0.1, 0.97, 0.99, 0.999)
_MIN_SIZES = (0, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
"""Both from the mildest, which is named where several do equally well."""
_MAX_PIXELS = 1 << 25
"""An image is held whole to try them."""


def has_trade_off(samples: Sequence[Sample], background: int) -> bool:
    """Whether some images are empty and others are not."""
    if background == IGNORE or any(sample.window.area > _MAX_PIXELS for sample in samples):
        return False
    return len({is_flagged(sample.pixels, background) for sample in samples if sample.pixels.any()}) == 2


class RegionSizes:
    """An image's largest region at each threshold. It is flagged at any `--min-size` up to that."""

    def __init__(self, image: Raster) -> None:
        self._shape = shape_of(image)
        self._foreground = np.zeros((image.height, image.width), np.float32)
        self._indices = np.zeros((image.height, image.width), np.int16)

    def watch(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Passes on all of the image's predictions, and notes each."""
        for prediction in predictions:
            probability, indices = prediction.target.foreground(prediction.probabilities())
            self._foreground[prediction.box] = probability * (prediction.indices != IGNORE)
            self._indices[prediction.box] = indices
            yield prediction

    def largest(self, is_labelled: np.ndarray) -> tuple[int, ...]:
        """Of those that reach a labelled pixel."""
        found = []
        for threshold in _THRESHOLDS:
            regions = number_regions(((self._indices + 1) * (self._foreground >= threshold)).reshape(self._shape))
            counted = regions[is_labelled & (regions > 0)]
            found.append(int(np.bincount(regions.ravel())[counted].max(initial=0)))
        return tuple(found)


def verdicts(images: Sequence[ImageCounts], background: int) -> Verdicts | None:
    images = [image for image in images if any(image.true)]
    if background == IGNORE:
        return None
    holds = np.array([is_flagged(image.true, background) for image in images], bool)
    if holds.all():
        return None

    def verdict(flagged: np.ndarray, threshold: float | None = None, min_size: int = 0) -> Verdict:
        missed, false_alarms = int((holds & ~flagged).sum()), int((~holds & flagged).sum())
        return Verdict(threshold=threshold, min_size=min_size, missed=missed, false_alarms=false_alarms)

    tried = []
    if all(image.largest_regions for image in images):
        largest = np.array([image.largest_regions for image in images]).T
        for min_size, (threshold, sizes) in product(_MIN_SIZES, zip(_THRESHOLDS, largest, strict=True)):
            tried.append(verdict(sizes >= max(min_size, 1), threshold, min_size))
    return Verdicts(
        empty_images=int((~holds).sum()),
        other_images=int(holds.sum()),
        as_scored=verdict(np.array([is_flagged(image.predicted, background) for image in images], bool)),
        curve=_pareto_front(tried),
    )


def _pareto_front(tried: Sequence[Verdict]) -> tuple[Verdict, ...]:
    curve: list[Verdict] = []
    for verdict in sorted(tried, key=lambda verdict: (verdict.missed, verdict.false_alarms)):
        if not curve or verdict.false_alarms < curve[-1].false_alarms:
            curve.append(verdict)
    return tuple(curve)
