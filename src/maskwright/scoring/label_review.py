"""Where a model is sure that a label is wrong, and which images it would learn most from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch

from maskwright.prediction.model import Predictor
from maskwright.rasters.previews import Preview, as_photo
from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.sample import Sample

_SIDE = 520
_MARGIN = 0.8
"""A pixel is contradicted when the model's class leads the label's by this much probability."""
_USUAL = 0.9
_FLOOR = 0.002
_MOST_ORDERED = 500


Pair = tuple[int, int]
"""A label's class, and the class that a model is sure of."""


class Conflict(NamedTuple):
    area: float
    """As a share of the image."""
    share: float
    """Of the smaller of the labelled and the predicted class."""
    box: tuple[int, int, int, int]
    """Top, left, height and width of its largest region, in the image's own pixels."""


@dataclass(frozen=True)
class Inspection:
    """One image as a model saw it. The layers are small: `photo`, `truth`, `predicted` and `contradicted`."""

    layers: dict[str, np.ndarray]
    stride: int
    uncertainty: np.ndarray
    """By class: the sum over pixels of p (1 - p), as a share of the image."""

    def conflicts(self) -> dict[Pair, Conflict]:
        truth, predicted, marked = (self.layers[name] for name in ("truth", "predicted", "contradicted"))
        pairs, found = np.unique(truth[marked].astype(np.int32) << 16 | predicted[marked]), {}
        for label, guess in (divmod(pair, 1 << 16) for pair in pairs.tolist()):
            sides = truth == label, (predicted == guess) & (truth != IGNORE)
            region = marked & sides[0] & sides[1]
            parts = cv2.connectedComponentsWithStats(region.view(np.uint8))[2][1:]
            left, top, width, height, _ = (parts[parts[:, 4].argmax()] * self.stride).tolist()
            share = region.sum() / min(side.sum() for side in sides)
            found[label, guess] = Conflict(float(region.mean()), float(share), (top, left, height, width))
        return found


def inspect_sample(predictor: Predictor, sample: Sample, classes: Classes) -> Inspection:
    preview, uncertainty = Preview(sample.height, sample.width, _SIDE), np.zeros(len(classes))
    with SampleReader.of(sample, classes, predictor.card.bands) as reader:
        for part, predicted in predictor.parts(reader.image):
            truth = reader.labels(part.window, part.pixels)
            chances = part.probabilities().cpu()
            lead = chances.amax(0) - chances.gather(0, torch.tensor(truth).long().clamp(min=0)[None])[0]
            uncertainty += (chances * (1 - chances) * torch.tensor(predicted != IGNORE)).sum((1, 2)).numpy()
            preview.add(
                part.window,
                photo=as_photo(part.pixels, predictor.card),
                truth=truth,
                predicted=predicted,
                contradicted=(lead > _MARGIN).numpy() & (truth != IGNORE),
            )
    return Inspection(preview.layers, preview.stride, uncertainty / (sample.height * sample.width))


def label_error_scores(conflicts: Sequence[dict[Pair, Conflict]]) -> list[tuple[float, Pair | None]]:
    """For each image a score, and the pair of classes that adds most to it.

    Every model mixes up some classes, so a conflict counts by how far it exceeds what is usual for its pair, and by
    how much of a class it takes in: a model errs on part of an object, and a wrong label on all of it.
    """
    areas = {pair: [own[pair].area if pair in own else 0.0 for own in conflicts] for pair in set().union(*conflicts)}
    usual = {pair: np.quantile(own, _USUAL, method="lower") + _FLOOR for pair, own in areas.items()}
    found = []
    for own in conflicts:
        excess = {pair: float(np.log1p(one.area / usual[pair]) ** 4 * one.share**2) for pair, one in own.items()}
        found.append((sum(excess.values()) ** 0.25, max(excess, key=excess.__getitem__, default=None)))
    return found


def rank_for_labelling(uncertainty: np.ndarray, new: np.ndarray, known: np.ndarray) -> list[tuple[int, float]]:
    """Positions in `new`, best first, with their scores. `new` and `known` hold a vector of features for each image.

    Each pick is the most doubtful for its distance from the labelled images and from the picks before it.
    `uncertainty` is [images, classes]. Each class counts alike, however small, as it does in mIoU.
    """
    uncertainty = np.sqrt(uncertainty / (uncertainty.mean(0) + 1e-9)).mean(1)
    every = np.concatenate([new, known])
    every = (every - every.mean(0)) / (every.std(0) + 1e-6) / np.sqrt(every.shape[1])
    new, distance = every[: len(new)], np.full(len(new), 2.0)
    for vector in every[len(new) :]:
        distance = np.minimum(distance, np.linalg.norm(new - vector, axis=1))
    order: list[tuple[int, float]] = []
    left = np.ones(len(new), bool)
    while left.any() and len(order) < _MOST_ORDERED:
        pick = int(np.where(left, uncertainty * distance, -1).argmax())
        order.append((pick, float(uncertainty[pick] * distance[pick])))
        left[pick], distance = False, np.minimum(distance, np.linalg.norm(new - new[pick], axis=1))
    rest = [(int(at), float(uncertainty[at] * distance[at])) for at in np.flatnonzero(left)]
    return order + sorted(rest, key=lambda item: -item[1])
