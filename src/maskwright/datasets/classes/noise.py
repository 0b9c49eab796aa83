"""Telling compression noise and soft edges from classes."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import SNAP_DISTANCE, Reading, channels, distance_to_line, value_of

LOWEST_SPREAD_LEVEL = 41
"""Below this, grey levels are taken for class numbers."""
_SAME_COLOR = 8
_SURELY_NOISE = 200


def find_anchors(
    pixels_by_code: Mapping[int, int],
    inner: Counter[int],
    exact: set[int],
    reading: Reading,
    lossy: list[Path],
    notes: Notes,
) -> list[int] | None:
    """The codes that all others are noise around, or None if every code is a class.

    `inner` counts the pixels away from edges, and `exact` holds the codes of the files that are clean.
    """
    codes = np.array(sorted(pixels_by_code), np.int64)
    if len(codes) < (3 if lossy else 6) or (reading != "color" and not 0 <= codes[0] <= codes[-1] <= 255):
        return None
    points = channels(codes, reading)
    pixels, flat = (np.array([table[code] for code in codes.tolist()]) for table in (pixels_by_code, inner))
    anchors = [index for index, code in enumerate(codes.tolist()) if code in exact]
    solid = np.flatnonzero((flat >= 8) & (flat >= (0.02 if lossy else 0.1) * pixels))
    for index in solid[np.argsort(-flat[solid], kind="stable")][:2048].tolist():
        apart = np.abs(points[anchors] - points[index]).max(1)
        # Flat patches of noise lie close to their class, and are far rarer unless they lie very close.
        if (apart > np.where(flat[index] < 0.05 * flat[anchors], SNAP_DISTANCE, _SAME_COLOR)).all():
            anchors.append(index)
    least_strays = max(4, len(anchors))
    if anchors and (reading != "color" or len(anchors) == 1):  # Thin lines have no inside, but they are an extreme.
        extremes = (
            [int(np.abs(points - points[anchors[0]]).sum(1).argmax())] if reading == "color" else [0, len(codes) - 1]
        )
        for index in extremes:
            if np.abs(points[anchors] - points[index]).max(1).min() > SNAP_DISTANCE:
                anchors, least_strays = [*anchors, index], max(12, least_strays)
    if lossy and (len(anchors) < 2 or np.ptp(points[anchors], axis=0).max() <= SNAP_DISTANCE):
        message = "These masks are JPEGs of close values, so compression has mixed their classes. Export them as PNG."
        raise notes.stop("encoding", message, *lossy)
    strays = np.setdiff1d(np.arange(len(codes)), anchors)
    if len(anchors) < 2 or not len(strays):
        return None
    blends = _blended(points[strays], points[anchors])
    if not lossy:
        numbered = (
            reading != "color"
            and (codes < LOWEST_SPREAD_LEVEL).sum() > 1
            and ((codes[anchors] < LOWEST_SPREAD_LEVEL).sum() > 1 or codes[strays].max() < LOWEST_SPREAD_LEVEL)
        )
        soft = pixels[strays][blends].sum() >= 0.9 * pixels[strays].sum()
        if numbered or len(strays) < least_strays or not (soft or len(strays) >= max(_SURELY_NOISE, 4 * len(anchors))):
            return None

    kept = sorted(codes[anchors].tolist())
    shown = [str(value_of(code, reading)) for code in kept]
    rule = f"the nearest of {', '.join(shown)} if within {SNAP_DISTANCE} levels, and are ignored otherwise"
    message = (
        f"{count(len(strays), 'stray value')} on {count(int(pixels[strays].sum()), 'pixel')} come from "
        f"{'JPEG compression' if lossy else 'soft edges or earlier compression'}. "
        f"They become {f'the nearer of {shown[0]} and {shown[1]}' if len(kept) == 2 else rule}."
    )
    if reading == "color":
        message += " A thin class can be lost among them: list every colour with --classes, or export clean PNGs."
    notes.warn("stray-values", message)
    return kept


def _blended(strays: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Which stray values lie on a line between two anchors."""
    close = np.zeros(len(strays), bool)
    for index, start in enumerate(anchors[:64] if len(strays) < 20_000 else ()):
        for end in anchors[:index]:
            close |= distance_to_line(strays, start, end) <= SNAP_DISTANCE / 2
    return close
