"""Near-copies by content alone: two images that are far more like each other than either is like the rest of the set.

That finds another exposure, frame or crop of one thing. A frame or an anatomy that all images share does not count.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from maskwright.support.cache import cache_key, common_cache

_MIN_IMAGES = 8
_MIN_DEVIATIONS = 6
"""By so many standard deviations, a pair's likeness must exceed that of each of the two to the others."""
_MIN_LIKENESS = 0.4
_CLEAR_LIKENESS = 0.5
"""Below it, one long edge can make a match. That may put an image into a group, but joins no two and is called no leak."""
_MAD_TO_DEVIATION = 1.4826
_BAND_PASS = (0.5, 2.0)
"""Two sigmas, in pixels of the thumbnail, as all lengths are here."""
_MIN_CONTRAST = 0.005
_MAX_SHIFT = 7
_DEGREES = (0, -7, 7)
_MARGIN = 2
_MAX_COMPARISONS = 50_000_000
"""Pairs times alignments: a fifth of a second. A large set is tried at fewer alignments, and a huge one at one."""
_REFERENCES = 256
_MAX_FOR_AN_IMAGE = 16
_ROWS_AT_ONCE = 1024


class Comparable(Protocol):
    @property
    def image(self) -> Path: ...

    @property
    def image_digest(self) -> str: ...

    @property
    def thumbnail(self) -> np.ndarray:
        """Grey and square, and of one size for all images."""


class NearCopies(NamedTuple):
    """Pairs of positions."""

    clear: list[tuple[int, int]]
    possible: list[tuple[int, int]]

    def joining(self, groups: Sequence[int]) -> list[int]:
        """Joins the groups of every clear pair, so that none can leak. A possible pair makes no group of over half."""
        sizes, merged = Counter(groups), DisjointSet(groups)
        with_a_single = [two for two in self.possible if min(sizes[groups[one]] for one in two) == 1]
        for place, (first, second) in enumerate((*self.clear, *with_a_single)):
            size = sizes[merged[groups[first]]] + sizes[merged[groups[second]]]
            if (place < len(self.clear) or size <= len(groups) / 2) and merged.merge(groups[first], groups[second]):
                sizes[merged[groups[first]]] = size
        return [merged[group] for group in groups]


def find_near_copies(images: Sequence[Comparable]) -> NearCopies:
    if len(images) < _MIN_IMAGES:
        return NearCopies([], [])
    cache = common_cache()  # A thumbnail stands for the bands that were chosen.
    key = cache_key("near-copies", "".join(one.image_digest for one in images), images[0].thumbnail)
    found = cache.get(key)
    if found is None:
        found = _search(np.array([one.thumbnail for one in images], np.float32))
        cache.put(key, np.vstack([[0, 0, 0], found]))  # An empty file cannot be mapped.
    pairs = (found[found[:, 2] >= least, :2].astype(int).tolist() for least in (_CLEAR_LIKENESS, _MIN_LIKENESS))
    return NearCopies(*(list(map(tuple, rows)) for rows in pairs))


def _search(thumbnails: np.ndarray) -> np.ndarray:
    """Rows of two positions and their likeness. A pair can be there both ways."""
    textures = _textures(thumbnails)
    number = len(textures)
    alignments = _alignments()[: max(1, _MAX_COMPARISONS // number**2)]
    templates = next(_aligned(textures, alignments[:1]))
    centres, spreads, candidates = [], [], []
    for start in range(0, number, _ROWS_AT_ONCE):
        each = (moved @ templates.T for moved in _aligned(textures[start : start + _ROWS_AT_ONCE], alignments))
        likeness = next(each)
        for other in each:
            np.maximum(likeness, other, out=likeness)
        usual = _fisher(likeness[:, :: math.ceil(number / _REFERENCES)])
        centres.append(np.median(usual, 1))
        spreads.append(np.median(abs(usual - centres[-1][:, None]), 1))
        least = np.tanh(centres[-1] + _MIN_DEVIATIONS * _MAD_TO_DEVIATION * spreads[-1]).clip(min=_MIN_LIKENESS)
        for index, row in enumerate(likeness, start):
            near = np.flatnonzero(row > least[index - start])
            near = near[np.argsort(-row[near], kind="stable")[:_MAX_FOR_AN_IMAGE]]
            candidates += [(index, other, row[other]) for other in near.tolist() if other != index]
    spread = np.concatenate(spreads)
    limits = np.concatenate(centres) + _MIN_DEVIATIONS * _MAD_TO_DEVIATION * spread.clip(min=np.median(spread))
    found = np.array(candidates).reshape(-1, 3)
    return found[_fisher(found[:, 2]) > limits[found[:, :2].astype(int)].max(1)]


def _fisher(correlations: np.ndarray) -> np.ndarray:
    return np.arctanh(correlations.clip(-0.999, 0.999))


def _textures(thumbnails: np.ndarray) -> np.ndarray:
    """Band-passed, with the contrast evened out, and without what all have in common. A flat image has none."""
    fine, coarse = (np.array([cv2.GaussianBlur(one, (0, 0), sigma) for one in thumbnails]) for sigma in _BAND_PASS)
    sizes = np.sort(abs(fine - coarse).reshape(len(fine), -1))[..., None, None]
    textures = np.tanh((fine - coarse) / (sizes[:, sizes.shape[1] // 2] / 2 + _MIN_CONTRAST))
    return (textures - textures.mean(0)) * (sizes[:, -1] > _MIN_CONTRAST)


def _alignments() -> list[tuple[int, int, int]]:
    """Degrees and shifts, the least first. Each pair is compared both ways, so the opposite ones are left out."""
    shifts = range(-_MAX_SHIFT, _MAX_SHIFT + 1)
    half = [one for one in product(_DEGREES, shifts, shifts) if one >= (0, 0, 0)]
    return sorted(half, key=lambda one: math.hypot(one[0] / 2, *one[1:]))


def _aligned(textures: np.ndarray, alignments: Sequence[tuple[int, int, int]]) -> Iterator[np.ndarray]:
    """For each alignment, every other pixel of each texture as a unit vector."""
    side, padded = textures.shape[1], {}
    for degrees, down, across in alignments:
        if degrees not in padded:
            matrix = cv2.getRotationMatrix2D(((side - 1) / 2,) * 2, degrees, 1)
            matrix[:, 2] += _MAX_SHIFT
            padded[degrees] = np.array([cv2.warpAffine(one, matrix, (side + 2 * _MAX_SHIFT,) * 2) for one in textures])
        top, left, length = _MAX_SHIFT + _MARGIN + down, _MAX_SHIFT + _MARGIN + across, side - 2 * _MARGIN
        vectors = padded[degrees][:, top : top + length : 2, left : left + length : 2].reshape(len(textures), -1)
        yield vectors / (np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-6)
