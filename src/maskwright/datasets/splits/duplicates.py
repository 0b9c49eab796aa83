"""Finding copies of one picture: exact, recompressed, resized, brightened, flipped or turned."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from maskwright.datasets.splits.keypoints import keypoints_line_up, small_grey
from maskwright.datasets.splits.named_copies import confirmed_families, name_of

_PICTURES_KEPT = 16
_LEAST_LIKENESS = 0.92
"""The correlation of two textures from which they show one picture."""
_LEAST_SIGNATURE_LIKENESS = 0.75
_MOST_CANDIDATES = 4
"""Signatures are cheap and rough. Only so many of the nearest are compared in full."""
_SIGNATURE_FREQUENCIES = slice(2, 14)
"""Lower ones are shared by many pictures, and higher ones do not survive resizing."""
_PRINTED_FREQUENCIES = slice(4, 20)
_PRINT_SIDE = _PRINTED_FREQUENCIES.stop - _PRINTED_FREQUENCIES.start
_ROWS_AT_ONCE = 256
_LEAST_CONTRAST = 0.005
_LEAST_NORM = 4.0
"""The texture of a flat picture stays shorter than 1, and so matches nothing."""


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
    for index, other in _sharing_a_key(digests, names):
        groups.merge(index, other)
    for index, other in _candidates(pictures):
        if not groups.connected(index, other) and look_alike(pictures[index].thumbnail, pictures[other].thumbnail):
            groups.merge(index, other)
    _join_named_copies(pictures, groups)
    return _firsts(groups)


def joined(*partitions: Sequence[Hashable]) -> list[int]:
    """For each position, the first one that it is linked to, through keys that they share in any of the lists."""
    return linked(len(partitions[0]), _sharing_a_key(*partitions))


def linked(size: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """For each of so many positions, the first one that these links lead to."""
    groups = DisjointSet(range(size))
    for index, other in links:
        groups.merge(index, other)
    return _firsts(groups)


def _sharing_a_key(*partitions: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Each position with the first one that has its key, list by list."""
    for keys in partitions:
        first_with: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            yield index, first_with.setdefault(key, index)


def _firsts(groups: DisjointSet) -> list[int]:
    first_under: dict[int, int] = {}
    return [first_under.setdefault(groups[index], index) for index in range(len(groups))]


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
    texture = _texture(other)
    turns = np.stack([side[::y, ::x].ravel() for side in (texture, texture.T) for y in (1, -1) for x in (1, -1)])
    return float((turns @ _texture(thumbnail).ravel()).max()) > _LEAST_LIKENESS


def fingerprint(thumbnail: np.ndarray) -> str:
    """256 bits in hexadecimal, of which a copy in the same pose has nearly all. Runs store it. Empty if it is flat."""
    texture = _texture(thumbnail)
    if np.linalg.norm(texture) < _LEAST_LIKENESS:
        return ""
    return np.packbits(cv2.dct(texture)[_PRINTED_FREQUENCIES, _PRINTED_FREQUENCIES] > 0).tobytes().hex()


def as_bytes(fingerprints: Sequence[str]) -> np.ndarray:
    return np.array([list(bytes.fromhex(one) or bytes(_PRINT_SIDE**2 // 8)) for one in fingerprints], np.uint8)


def bits_apart(one: str, others: np.ndarray) -> np.ndarray:
    """[poses, others], from a fingerprint in each flip and turn, the plain one first. A flat picture has no poses.

    A flip turns the signs of the odd frequencies along its axis.
    """
    if not one:
        return np.zeros((0, len(others)), int)
    bits = np.unpackbits(as_bytes([one])).reshape(_PRINT_SIDE, _PRINT_SIDE)
    odd = np.arange(_PRINTED_FREQUENCIES.start, _PRINTED_FREQUENCIES.stop, dtype=np.uint8) % 2
    poses = [side ^ down ^ across for side in (bits, bits.T) for down in (0, odd[:, None]) for across in (0, odd)]
    return np.array([np.bitwise_count(others ^ np.packbits(pose)).sum(1) for pose in poses])


def _candidates(pictures: Sequence[Picture]) -> Iterator[tuple[int, int]]:
    """Each picture's position with those of the earlier pictures whose signatures are nearest."""
    signatures = np.stack([_signature(_texture(picture.thumbnail)) for picture in pictures])
    for start in range(0, len(pictures), _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        for index, likeness in enumerate(signatures[start:stop] @ signatures[:stop].T, start):
            near = np.flatnonzero(likeness[:index] > _LEAST_SIGNATURE_LIKENESS)
            nearest_first = near[np.argsort(-likeness[near], kind="stable")]
            for other in nearest_first[:_MOST_CANDIDATES].tolist():
                yield index, other


def _texture(thumbnail: np.ndarray) -> np.ndarray:
    """Fine structure with its contrast evened out, so that a shared frame or vignette does not make a match."""
    plane = thumbnail.astype(np.float32)
    detail = plane - cv2.blur(plane, (3, 3))
    detail = np.tanh(detail / (np.median(np.abs(detail)) + _LEAST_CONTRAST))
    return detail / max(float(np.linalg.norm(detail)), _LEAST_NORM)


def _signature(texture: np.ndarray) -> np.ndarray:
    """The same for all eight flips and turns: they only change the signs of a cosine transform, or transpose it."""
    amplitudes = np.abs(cv2.dct(texture)[_SIGNATURE_FREQUENCIES, _SIGNATURE_FREQUENCIES])
    vector = (amplitudes + amplitudes.T)[np.triu_indices(len(amplitudes))]
    vector -= vector.mean()
    return vector / (np.linalg.norm(vector) + 1e-9)
