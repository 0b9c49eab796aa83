"""Where a model is sure that a label is wrong, and which images it would learn most from."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from maskwright.inference.model import Predictor
from maskwright.rasters.labels import open_label
from maskwright.rasters.previews import Preview, as_photo
from maskwright.rasters.raster import open_raster
from maskwright.runlength import histogram
from maskwright.schema.catalog import Sample
from maskwright.schema.classes import IGNORE, Classes

_SIDE = 520
_MARGIN = 0.8
"""A pixel is contradicted when the model's class leads the label's by this much probability."""
_USUAL = 0.75
_FLOOR = 0.002
_MOST_ORDERED = 500


@dataclass(frozen=True)
class Looked:
    """One image as a model saw it. The layers are small: `photo`, `truth`, `predicted` and `contradicted`."""

    layers: dict[str, np.ndarray]
    stride: int
    doubt: float
    """The mean over pixels of one less the lead of the best class over the second."""

    def conflicts(self, classes: int) -> dict[tuple[int, int], float]:
        """By label and predicted class: the contradicted share of the image."""
        truth, predicted, marked = (self.layers[name] for name in ("truth", "predicted", "contradicted"))
        pairs, counts = histogram(truth[marked].astype(np.int32) * classes + predicted[marked])
        return {divmod(int(pair), classes): n / marked.size for pair, n in zip(pairs, counts.tolist(), strict=True)}


def look(predictor: Predictor, sample: Sample, classes: Classes) -> Looked:
    preview = Preview(sample.height, sample.width, _SIDE)
    with open_raster(sample.image) as image, open_label(sample.label, image, classes) as read:
        for part, predicted in predictor.parts(image):
            truth, chances = (
                np.where(predicted == IGNORE, np.int16(IGNORE), read(part.window)),
                part.probabilities().cpu(),
            )
            best = chances.amax(0)
            second = chances.scatter(0, torch.tensor(predicted).long().clamp(min=0)[None], 0).amax(0)
            lead = best - chances.gather(0, torch.tensor(truth).long().clamp(min=0)[None])[0]
            preview.add(
                part.window,
                photo=as_photo(part.pixels, predictor.card),
                truth=truth,
                predicted=predicted,
                contradicted=(lead > _MARGIN).numpy() & (truth != IGNORE),
                doubt=(1 - best + second).numpy() * (predicted != IGNORE),
            )
    doubt = float(preview.layers.pop("doubt").mean())
    return Looked(preview.layers, preview.stride, doubt)


def suspicion(conflicts: Sequence[dict[tuple[int, int], float]]) -> list[tuple[float, tuple[int, int] | None]]:
    """For each image a score, and the pair of classes that adds most to it.

    Every model mixes up some classes, so a conflict counts by how far it exceeds what is usual for its pair.
    """
    pairs = {pair for own in conflicts for pair in own}
    usual = {
        pair: np.quantile([own.get(pair, 0.0) for own in conflicts], _USUAL, method="lower") + _FLOOR for pair in pairs
    }
    found = []
    for own in conflicts:
        excess = {pair: float(np.log1p(share / usual[pair]) ** 2) for pair, share in own.items()}
        found.append((sum(excess.values()) ** 0.5, max(excess, key=excess.__getitem__, default=None)))
    return found


def regions(looked: Looked) -> dict[tuple[int, int], tuple[int, int, int, int]]:
    """By label and predicted class: top, left, height and width of the largest contradicted region, in full pixels."""
    truth, predicted, marked = (looked.layers[name] for name in ("truth", "predicted", "contradicted"))
    boxes = {}
    for pair in looked.conflicts(1 + int(max(truth.max(), predicted.max(), 0))):
        region = marked & (truth == pair[0]) & (predicted == pair[1])
        parts = cv2.connectedComponentsWithStats(region.view(np.uint8))[2][1:]
        left, top, width, height, _ = (parts[parts[:, 4].argmax()] * looked.stride).tolist()
        boxes[pair] = top, left, height, width
    return boxes


def worth_labelling(doubts: np.ndarray, new: np.ndarray, known: np.ndarray) -> list[tuple[int, float]]:
    """Positions in `new`, best first, with their scores. `new` and `known` hold a vector of features for each image.

    Each pick is the most doubtful for its distance from the labelled images and from the picks before it.
    """
    every = np.concatenate([new, known])
    every = (every - every.mean(0)) / (every.std(0) + 1e-6) / np.sqrt(every.shape[1])
    new, distance = every[: len(new)], np.full(len(new), 2.0)
    for vector in every[len(new) :]:
        distance = np.minimum(distance, np.linalg.norm(new - vector, axis=1))
    order: list[tuple[int, float]] = []
    left = np.ones(len(new), bool)
    while left.any() and len(order) < _MOST_ORDERED:
        pick = int(np.where(left, doubts * distance, -1).argmax())
        order.append((pick, float(doubts[pick] * distance[pick])))
        left[pick], distance = False, np.minimum(distance, np.linalg.norm(new - new[pick], axis=1))
    rest = [(int(at), float(doubts[at] * distance[at])) for at in np.flatnonzero(left)]
    return order + sorted(rest, key=lambda item: -item[1])
