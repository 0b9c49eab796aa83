"""Where a model is sure that a label is wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.inference.predictor import Predictor
from maskwright.io.previews import PREVIEW_SIDE, Preview, as_layer, as_photo, class_mask
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.sample import Sample
from maskwright.support.arrays import chosen, on_host

_MARGIN = 0.8
"""A pixel is contradicted when the model's class leads the label's by this much probability."""
_USUAL_QUANTILE = 0.9
"""A pair's usual conflict is this quantile of its areas over the images."""
_MIN_USUAL_AREA = 0.002
"""Added to it, so that a speck of a pair that is never confused does not stand out."""
_NORM = 4
"""An image's conflicts are summed in this norm, so that one large conflict outweighs many small ones."""


class Pair(NamedTuple):
    """Class indices. Where classes overlap, one of the two is IGNORE, for the absence of the other."""

    labelled: int
    predicted: int


class Conflict(NamedTuple):
    """The pixels of an image that have one class in the label, while the model is sure of another."""

    area: float
    """As a fraction of the image."""
    fraction: float
    """Of the smaller of the labelled and the predicted class."""
    box: tuple[int, int, int, int]
    """Top, left, height and width of its largest region, in the image's own pixels."""


class LabelErrorScore(NamedTuple):
    score: float
    pair: Pair | None
    """The one that adds most to the score."""


@dataclass(frozen=True)
class Inspection:
    """One image as a model saw it. The layers are small: `photo`, `truth`, `predicted` and `contradicted`."""

    layers: dict[str, np.ndarray]
    stride: int
    is_part: bool = False
    """Of a scene. Its surroundings then count for nothing."""
    overlapping: int = 0
    """How many classes there are, if they overlap."""

    def of_class(self, index: int) -> "Inspection":
        """One of the classes that overlap, as 1 on 0."""
        layers = {name: class_mask(self.layers[name], index) for name in ("truth", "predicted", "contradicted")}
        layers["contradicted"] = layers["contradicted"] > 0
        return replace(self, layers=self.layers | layers, overlapping=0)

    def conflicts(self) -> dict[Pair, Conflict]:
        if self.overlapping:
            return {
                Pair(*(index if is_there else IGNORE for is_there in pair)): conflict
                for index in range(self.overlapping)
                for pair, conflict in self.of_class(index).conflicts().items()
            }
        contradicted = self.layers["contradicted"]
        pixel_pairs = np.column_stack([self.layers["truth"][contradicted], self.layers["predicted"][contradicted]])
        pairs = [Pair(*row) for row in np.unique(pixel_pairs, axis=0).tolist()]
        return {pair: self._conflict(pair) for pair in pairs}

    def _conflict(self, pair: Pair) -> Conflict:
        truth = self.layers["truth"]
        labelled = truth == pair.labelled
        predicted = (self.layers["predicted"] == pair.predicted) & (truth != IGNORE)
        region = self.layers["contradicted"] & labelled & predicted
        fraction = region.sum() / min(labelled.sum(), predicted.sum())
        area = region.sum() / (truth != IGNORE).sum() if self.is_part else region.mean()
        return Conflict(float(area), float(fraction), self._box_of_largest_component(region))

    def _box_of_largest_component(self, region: np.ndarray) -> tuple[int, int, int, int]:
        _, _, stats, _ = cv2.connectedComponentsWithStats(region.view(np.uint8))
        components = stats[1:]  # The first is the background.
        largest = components[components[:, cv2.CC_STAT_AREA].argmax()]
        left, top, width, height, _ = (largest * self.stride).tolist()
        return top, left, height, width


def inspect_sample(predictor: Predictor, sample: Sample, classes: Classes) -> Inspection:
    preview = Preview(sample.height, sample.width, PREVIEW_SIDE)
    with SampleReader.of(sample, classes, predictor.config.bands) as reader:
        for prediction in predictor.parts(reader.image):
            predicted = prediction.indices
            truth = classes.masks(reader.labels(prediction.window, prediction.pixels))
            probabilities = on_host(prediction.probabilities())
            if classes.overlap:
                lead = (2 * probabilities - 1) * (1 - 2 * truth) * (predicted != truth)
            else:
                lead = probabilities.max(0) - chosen(probabilities, truth.clip(min=0))
            preview.add(
                prediction.window,
                photo=as_photo(prediction.pixels, predictor.config),
                truth=as_layer(truth),
                predicted=as_layer(predicted),
                contradicted=as_layer((lead > _MARGIN) & (truth != IGNORE) & (predicted != IGNORE)),
            )
    return Inspection(preview.layers, preview.stride, sample.side is not None, len(classes) if classes.overlap else 0)


def label_error_scores(conflicts: Sequence[dict[Pair, Conflict]]) -> list[LabelErrorScore]:
    """For each image, how likely its label is to be wrong.

    Every model mixes up some classes, so a conflict counts by how far it exceeds what is usual for its pair, and by
    how much of a class it takes in: a model errs on part of an object, and a wrong label on all of it.
    """
    usual_areas = {pair: _usual_area(pair, conflicts) for pair in set().union(*conflicts)}
    scores = []
    for image in conflicts:
        terms = {}
        for pair, conflict in image.items():
            excess = np.log1p(conflict.area / usual_areas[pair])
            terms[pair] = float(excess**_NORM * conflict.fraction ** (_NORM / 2))
        worst_pair = max(terms, key=terms.__getitem__, default=None)
        scores.append(LabelErrorScore(sum(terms.values()) ** (1 / _NORM), worst_pair))
    return scores


def _usual_area(pair: Pair, conflicts: Sequence[dict[Pair, Conflict]]) -> float:
    areas = [image[pair].area if pair in image else 0.0 for image in conflicts]
    return float(np.quantile(areas, _USUAL_QUANTILE, method="lower")) + _MIN_USUAL_AREA
