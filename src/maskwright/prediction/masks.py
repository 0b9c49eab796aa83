"""From logits to a mask, with its confidence and its objects."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.objects.depths import LEVELS
from maskwright.objects.finding import ObjectFinder
from maskwright.objects.scratch import Scratch
from maskwright.prediction.caution import Caution, foreground
from maskwright.rasters.images import read_pixels
from maskwright.rasters.raster import Raster
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE
from maskwright.schema.window import Window
from maskwright.tiling.tiler import Blended

Parts = Iterable[tuple[Blended, np.ndarray]]
"""Each with its likeliest classes."""
_CONFIDENCES = np.dtype([("own", np.uint8), ("background", np.uint8)])


class Wanted(NamedTuple):
    """What a Part needs beside its classes."""

    confidence: bool = False
    objects: bool = False

    @classmethod
    def by_any(cls, wishes: Iterable["Wanted"]) -> "Wanted":
        return cls(*map(any, zip(*wishes, strict=True)))


class Part(NamedTuple):
    """A window of a mask. An image's parts hold each pixel once. With objects, they are whole rows or slices in order."""

    window: Window
    indices: np.ndarray
    """int16 class indices, and IGNORE where the image has no data."""
    pixels: np.ndarray = np.empty(0)
    confidence: np.ndarray = np.empty(0)
    """uint8: the probability of each pixel's class, in percent."""
    objects: np.ndarray = np.empty(0)
    """int32 numbers, in the order in which they first appear."""
    object_count: int = 0
    """In the whole image."""


def mask_parts(parts: Parts, image: Raster, card: Card, caution: Caution, wanted: Wanted) -> Iterator[Part]:
    if caution.threshold is not None:
        parts = _thresholded(parts, caution.threshold, card.classes.background)
    if wanted.objects or caution.min_size > 1:
        yield from _by_objects(parts, image, card, caution.min_size, wanted)
        return
    for blended, indices in parts:
        part = Part(blended.window, indices, blended.pixels)
        yield part._replace(confidence=_confidence(blended.probabilities(), indices)) if wanted.confidence else part


def _thresholded(parts: Parts, threshold: float, background: int) -> Parts:
    for blended, likeliest in parts:
        sureness, others = foreground(blended.probabilities(), background)
        indices = np.where(sureness >= threshold, others, np.int16(background))
        yield blended, np.where(likeliest == IGNORE, likeliest, indices)


def _by_objects(parts: Parts, image: Raster, card: Card, min_size: int, wanted: Wanted) -> Iterator[Part]:
    """No part is final until the whole image is predicted, so they wait on disk."""
    background = card.classes.background
    with ObjectFinder(image, background) as finder, closing(Scratch(image.width, _CONFIDENCES)) as confidences:
        for blended, indices in parts:
            depths = blended.depths() if wanted.objects else None
            finder.add(blended.window, indices, None if depths is None else _as_bytes(depths, LEVELS))
            if wanted.confidence:
                probabilities = blended.probabilities()
                both = np.stack([_confidence(probabilities, indices), _as_bytes(probabilities[background], 100)], -1)
                confidences.write(blended.window, both.view(_CONFIDENCES)[..., 0])

        count = finder.find(min_size)
        for window, indices, numbers in finder.strips():
            part = Part(window, indices, read_pixels(image, card.bands, window), objects=numbers, object_count=count)
            if wanted.confidence:
                both = confidences.read(window)
                part = part._replace(confidence=np.where(indices == background, both["background"], both["own"]))
            yield part


def _confidence(probabilities: Tensor, indices: np.ndarray) -> np.ndarray:
    chosen = torch.from_numpy(indices).to(probabilities.device, torch.int64).clamp(min=0)
    return _as_bytes(probabilities.gather(0, chosen[None])[0], 100)


def _as_bytes(shares: Tensor, whole: int) -> np.ndarray:
    return (whole * shares).round().byte().cpu().numpy()
