"""Telling compression noise and soft edges from classes.

An *anchor* is a code that is a class. A *stray* is any other, and is snapped to an anchor if it is noise.
Both are given as positions in a Histogram.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import LOWEST_SPREAD_LEVEL, SNAP_DISTANCE, Reading, channels, distance_to_line, value_of

_LEAST_CODES = 6
_LEAST_CODES_IN_JPEG = 3
_LEAST_INTERIOR = 8
_INTERIOR_SHARE = 0.1
_INTERIOR_SHARE_IN_JPEG = 0.02
_SAME_COLOR = 8
_FAR_RARER = 0.05
_LEAST_STRAYS = 4
_LEAST_STRAYS_BESIDE_LINES = 12
_SURELY_NOISE = 200
_SHARE_OF_BLENDS = 0.9
# These three only bound the time that a photo in place of a mask can take.
_MOST_CANDIDATES = 2048
_MOST_ANCHORS_BLENDED = 64
_MOST_STRAYS_BLENDED = 20_000


@dataclass(frozen=True)
class Histogram:
    """Over all masks of a set. Each array has an entry for each of the sorted `codes`."""

    reading: Reading
    codes: np.ndarray
    pixels: np.ndarray
    interior: np.ndarray
    """The pixels that are not on an edge."""
    certain: np.ndarray
    """Whether a clean file has the code."""

    @cached_property
    def points(self) -> np.ndarray:
        return channels(self.codes, self.reading)

    def distances(self, position: int, others: Sequence[int]) -> np.ndarray:
        """In levels of the channel that differs most."""
        return np.abs(self.points[list(others)] - self.points[position]).max(1)


def find_anchors(histogram: Histogram, jpegs: Sequence[Path], notes: Notes) -> list[int] | None:
    """The codes that all others are noise around, or None if every code is a class."""
    if not may_be_noisy(histogram, lossy=bool(jpegs)):
        return None
    solid = solid_anchors(histogram, lossy=bool(jpegs))
    lines = line_anchors(histogram, solid)
    anchors = solid + lines
    if jpegs and are_too_close(histogram, anchors):
        message = "These masks are JPEGs of close values, so compression has mixed their classes. Export them as PNG."
        raise notes.stop("encoding", message, *jpegs)
    strays = np.setdiff1d(np.arange(len(histogram.codes)), anchors)
    if len(anchors) < 2 or not len(strays):
        return None
    if not jpegs:
        enough = max(len(solid), _LEAST_STRAYS_BESIDE_LINES if lines else _LEAST_STRAYS)
        if len(strays) < enough or not are_noise(histogram, anchors, strays):
            return None
    kept = sorted(histogram.codes[anchors].tolist())
    _warn_of_snapping(histogram, kept, strays, notes, lossy=bool(jpegs))
    return kept


def may_be_noisy(histogram: Histogram, *, lossy: bool) -> bool:
    """Noise makes many codes, and only in 8-bit pictures. So 0, 1, 2 is never noisy, nor is 0, 1, ..., 300."""
    codes = histogram.codes
    if len(codes) < (_LEAST_CODES_IN_JPEG if lossy else _LEAST_CODES):
        return False
    return histogram.reading == "color" or bool(codes[0] >= 0 and codes[-1] <= 255)


def solid_anchors(histogram: Histogram, *, lossy: bool) -> list[int]:
    """Codes that fill areas, largest first. A small flat patch of 251 beside much 255 is noise, and no anchor."""
    interior = histogram.interior
    share = _INTERIOR_SHARE_IN_JPEG if lossy else _INTERIOR_SHARE
    solid = np.flatnonzero((interior >= _LEAST_INTERIOR) & (interior >= share * histogram.pixels))
    largest_first = solid[np.argsort(-interior[solid], kind="stable")]
    anchors = np.flatnonzero(histogram.certain).tolist()
    for candidate in largest_first[:_MOST_CANDIDATES].tolist():
        far_rarer = interior[candidate] < _FAR_RARER * interior[anchors]
        reach_of_noise = np.where(far_rarer, SNAP_DISTANCE, _SAME_COLOR)
        if (histogram.distances(candidate, anchors) > reach_of_noise).all():
            anchors.append(candidate)
    return anchors


def line_anchors(histogram: Histogram, solid: list[int]) -> list[int]:
    """Thin lines have no interior, but theirs is an extreme: the darkest, the brightest, or the farthest colour."""
    if histogram.reading != "color":
        extremes = [0, len(histogram.codes) - 1] if solid else []
    elif len(solid) == 1:
        extremes = [int(np.abs(histogram.points - histogram.points[solid[0]]).sum(1).argmax())]
    else:
        extremes = []
    lines: list[int] = []
    for extreme in extremes:
        if histogram.distances(extreme, solid + lines).min() > SNAP_DISTANCE:
            lines.append(extreme)
    return lines


def are_too_close(histogram: Histogram, anchors: list[int]) -> bool:
    """Compression moves a level by more than lies between the classes 0, 1 and 2."""
    return len(anchors) < 2 or np.ptp(histogram.points[anchors], axis=0).max() <= SNAP_DISTANCE


def are_noise(histogram: Histogram, anchors: list[int], strays: np.ndarray) -> bool:
    """In a lossless file, strays are noise if they are blends of anchors, or if there are hundreds of them."""
    if are_class_numbers(histogram, anchors, strays):
        return False
    if len(strays) >= max(_SURELY_NOISE, 4 * len(anchors)):
        return True
    pixels = histogram.pixels[strays]
    blends = _blends(histogram.points[strays], histogram.points[anchors])
    return bool(pixels[blends].sum() >= _SHARE_OF_BLENDS * pixels.sum())


def are_class_numbers(histogram: Histogram, anchors: list[int], strays: np.ndarray) -> bool:
    """Thin classes 1 to 11 beside the areas 0 and 200 are no soft edge, which would reach all the way to 200."""
    if histogram.reading == "color":
        return False
    small = histogram.codes < LOWEST_SPREAD_LEVEL
    return bool(small.sum() > 1 and (small[anchors].sum() > 1 or small[strays].all()))


def _blends(strays: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Which strays lie on a line between two anchors."""
    close = np.zeros(len(strays), bool)
    if len(strays) >= _MOST_STRAYS_BLENDED:
        return close
    for index, start in enumerate(anchors[:_MOST_ANCHORS_BLENDED]):
        for end in anchors[:index]:
            close |= distance_to_line(strays, start, end) <= SNAP_DISTANCE / 2
    return close


def _warn_of_snapping(histogram: Histogram, kept: list[int], strays: np.ndarray, notes: Notes, *, lossy: bool) -> None:
    shown = [str(value_of(code, histogram.reading)) for code in kept]
    if len(kept) == 2:
        rule = f"the nearer of {shown[0]} and {shown[1]}"
    else:
        rule = f"the nearest of {', '.join(shown)} if within {SNAP_DISTANCE} levels, and are ignored otherwise"
    cause = "JPEG compression" if lossy else "soft edges or earlier compression"
    pixels = count(int(histogram.pixels[strays].sum()), "pixel")
    message = f"{count(len(strays), 'stray value')} on {pixels}, from {cause}, will become {rule}."
    if histogram.reading == "color":
        message += " A thin class can be lost among them: list every colour in a class file, or export clean PNGs."
    notes.warn("stray-values", message)
