"""Applying `Classes` to pixels: codes to class indices, with noise snapped to its class, and indices to values."""

import numpy as np

from maskwright.schema.classes import IGNORE, MISSING, SNAP_DISTANCE, TRANSPARENT, UNKNOWN, Classes, Reading, code_of
from maskwright.support.codecs import runs


def channels(codes: np.ndarray, reading: Reading = "color") -> np.ndarray:
    """[..., 3] red, green and blue for colours, or [..., 1] for numbers."""
    return np.stack([codes >> 16 & 255, codes >> 8 & 255, codes & 255], -1) if reading == "color" else codes[..., None]


def distance_to_line(points: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """How far each point is, in its worst channel, from the nearest blend of `start` and `end`."""
    along = ((points - start) @ (end - start) / np.square(end - start).sum()).clip(0, 1)
    return np.abs(points - start - along[:, None] * (end - start)).max(1)


def lookup(classes: Classes, codes: np.ndarray) -> np.ndarray:
    """The int16 index of each of a few codes: a class, IGNORE or UNKNOWN."""
    table = {MISSING: IGNORE, TRANSPARENT: IGNORE, **classes.table}
    known = np.array(sorted(table), np.int64)
    indices = np.array([table[code] for code in known.tolist()], np.int16)
    codes = codes.astype(np.int64)
    place = np.searchsorted(known, codes).clip(max=len(known) - 1)
    found = np.where(known[place] == codes, indices[place], np.int16(UNKNOWN))
    stray = found == UNKNOWN
    if classes.snap and stray.any():
        strays, inverse = np.unique(codes[stray], return_inverse=True)
        anchors = channels(known[known > TRANSPARENT], classes.reading)
        found[stray] = _snapped(channels(strays, classes.reading), anchors, indices[known > TRANSPARENT])[inverse]
    return found


def _snapped(points: np.ndarray, anchors: np.ndarray, indices: np.ndarray) -> np.ndarray:
    distances = np.square(points[:, None] - anchors[None], dtype=np.float32).mean(2)
    # A blend of two classes can lie nearest to a third, so among many only close values are trusted.
    trusted = distances.min(1) <= SNAP_DISTANCE**2
    if len(anchors) == 2:
        trusted |= distance_to_line(points, *anchors) <= SNAP_DISTANCE
    return np.where(trusted, indices[distances.argmin(1)], IGNORE)


def to_indices(classes: Classes, codes: np.ndarray) -> np.ndarray:
    """int16 indices of a whole mask of codes."""
    flat = codes.ravel()
    starts, lengths = runs(flat)
    return np.repeat(lookup(classes, flat[starts]), lengths).reshape(codes.shape)


def to_values(classes: Classes, indices: np.ndarray) -> np.ndarray:
    """Indices [height, width] in the labels' own encoding: numbers, or uint8 colours [height, width, 3]."""
    codes = np.array([code_of(value) for value in (*(item.value for item in classes.items), classes.void)])
    if classes.reading == "color":
        values = channels(codes).astype(np.uint8)
    else:
        values = codes.astype(np.int32 if codes.min() < 0 or codes.max() > 65535 else np.min_scalar_type(codes.max()))
    return values.take(indices, axis=0)  # IGNORE picks the last entry, which is `void`.
