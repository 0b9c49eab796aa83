"""Finding copies of one picture: exact, recompressed, resized, brightened, flipped or turned."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from maskwright.datasets.splits.fingerprints import LEAST_COPY_LIKENESS, texture_of
from maskwright.datasets.splits.groups import firsts, sharing_a_key
from maskwright.datasets.splits.keypoints import keypoints_line_up, small_grey
from maskwright.datasets.splits.named_copies import confirmed_families, name_of

_PICTURES_KEPT = 16
_LEAST_SIGNATURE_LIKENESS = 0.75
_MOST_CANDIDATES = 4
"""Signatures are cheap and rough. Only so many of the nearest are compared in full."""
_SIGNATURE_FREQUENCIES = slice(2, 14)
"""Lower ones are shared by many pictures, and higher ones do not survive resizing."""
_ROWS_AT_ONCE = 256


class Picture(Protocol):
    @property
    def image(self) -> Path: ...

    @property
    def image_digest(self) -> str: ...

    @property
    def thumbnail(self) -> np.ndarray:
        """Grey and square, and of one size for all pictures."""


def find_copies(pictures: Sequence[Picture]) -> list[int]:
    """For each picture, the position of the first one that shows the same; its own if there is none."""
    groups = DisjointSet(range(len(pictures)))
    digests = [picture.image_digest for picture in pictures]
    names = [name_of(picture.image) for picture in pictures]
    for index, other in sharing_a_key(digests, names):
        groups.merge(index, other)
    for index, other in _candidates(pictures):
        if not groups.connected(index, other) and look_alike(pictures[index].thumbnail, pictures[other].thumbnail):
            groups.merge(index, other)
    _join_named_copies(pictures, groups)
    return firsts(groups)


def _join_named_copies(pictures: Sequence[Picture], groups: DisjointSet) -> None:
    grey_of = lru_cache(_PICTURES_KEPT)(small_grey)

    def match(index: int, other: int) -> bool:
        first, second = pictures[index], pictures[other]
        if groups.connected(index, other) or look_alike(first.thumbnail, second.thumbnail):
            return True
        return keypoints_line_up(grey_of(first.image), grey_of(second.image))

    for family in confirmed_families([picture.image for picture in pictures], match):
        original, *copies = family.values()
        for copy in copies:
            groups.merge(original, copy)


def look_alike(thumbnail: np.ndarray, other: np.ndarray) -> bool:
    """Whether their fine structure matches in one of the eight flips and turns, as that of a mirrored copy does."""
    texture = texture_of(other)
    turns = np.stack([side[::y, ::x].ravel() for side in (texture, texture.T) for y in (1, -1) for x in (1, -1)])
    return float((turns @ texture_of(thumbnail).ravel()).max()) > LEAST_COPY_LIKENESS


def _candidates(pictures: Sequence[Picture]) -> Iterator[tuple[int, int]]:
    """Each picture's position with those of the earlier pictures whose signatures are nearest."""
    signatures = np.stack([_signature(texture_of(picture.thumbnail)) for picture in pictures])
    for start in range(0, len(pictures), _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        for index, likeness in enumerate(signatures[start:stop] @ signatures[:stop].T, start):
            near = np.flatnonzero(likeness[:index] > _LEAST_SIGNATURE_LIKENESS)
            nearest_first = near[np.argsort(-likeness[near], kind="stable")]
            for other in nearest_first[:_MOST_CANDIDATES].tolist():
                yield index, other


def _signature(texture: np.ndarray) -> np.ndarray:
    """The same for all eight flips and turns: they only change the signs of a cosine transform, or transpose it."""
    amplitudes = np.abs(cv2.dct(texture)[_SIGNATURE_FREQUENCIES, _SIGNATURE_FREQUENCIES])
    vector = (amplitudes + amplitudes.T)[np.triu_indices(len(amplitudes))]
    vector -= vector.mean()
    return vector / (np.linalg.norm(vector) + 1e-9)
