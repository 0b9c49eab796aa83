"""Finding copies of one picture: exact, recompressed, resized, brightened, flipped or turned."""

import re
from collections.abc import Sequence

import cv2
import numpy as np

from maskwright.datasets.scan.facts import SampleFacts

_ALIKE = 0.92
_CANDIDATES = 4
_AUGMENTED = re.compile(
    r"\.rf\.[0-9a-f]{16,}$|[ _-](aug(mented)?|[hv]?flip(ped)?|rot(ated?)?|mirror(ed)?|copy)[ _-]?\d*$", re.IGNORECASE
)


def _texture(thumbnail: np.ndarray) -> np.ndarray:
    """Fine structure with its contrast evened out, so that a shared frame or vignette does not make a match."""
    plane = thumbnail.astype(np.float32)
    detail = plane - cv2.blur(plane, (3, 3))
    detail = np.tanh(detail / (np.median(np.abs(detail)) + 0.005))
    return detail / max(float(np.linalg.norm(detail)), 4.0)  # A flat picture stays short, and matches nothing.


def _signature(texture: np.ndarray) -> np.ndarray:
    """The same for all eight flips and turns: they only change the signs of a cosine transform, or transpose it."""
    size = np.abs(cv2.dct(texture)[2:14, 2:14])
    vector = (size + size.T)[np.triu_indices(len(size))]
    vector -= vector.mean()
    return vector / (np.linalg.norm(vector) + 1e-9)


def _likeness(a: np.ndarray, b: np.ndarray) -> float:
    turns = np.stack([side[::y, ::x] for side in (b, b.T) for y in (1, -1) for x in (1, -1)])
    return float((turns.reshape(8, -1) @ a.ravel()).max())


def find_copies(pairs: Sequence[SampleFacts]) -> list[int]:
    """For each pair, the position of the first one that shows the same picture; its own if there is none."""
    first = list(range(len(pairs)))

    def root(index: int) -> int:
        while first[index] != index:
            first[index] = first[first[index]]
            index = first[index]
        return index

    def join(a: int, b: int) -> None:
        low, high = sorted((root(a), root(b)))
        first[high] = low

    seen: dict[object, int] = {}
    for index, pair in enumerate(pairs):
        join(index, seen.setdefault(pair.image_digest, index))
        stem = pair.image.stem
        while (plain := _AUGMENTED.sub("", stem)) != stem:
            stem = plain
        join(index, seen.setdefault((None if ".rf." in pair.image.stem else pair.image.parent, stem), index))

    signatures = np.stack([_signature(_texture(pair.thumbnail)) for pair in pairs])
    for start in range(0, len(pairs), 256):
        scores = signatures[start : start + 256] @ signatures[: start + 256].T
        for index, row in enumerate(scores, start):
            close = np.flatnonzero(row[:index] > 0.75)
            for other in close[np.argsort(-row[close], kind="stable")[:_CANDIDATES]].tolist():
                if root(other) != root(index):
                    textures = _texture(pairs[index].thumbnail), _texture(pairs[other].thumbnail)
                    if _likeness(*textures) > _ALIKE:
                        join(index, other)
    return [root(index) for index in range(len(pairs))]
