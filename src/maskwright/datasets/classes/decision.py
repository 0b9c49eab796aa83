"""The one way from scanned labels to their classes, for training data, other data and predictions alike."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maskwright.datasets.classes.drawn import Drawn
from maskwright.datasets.classes.encoding import Encoding, drawn_encoding, find_encoding
from maskwright.datasets.classes.reading import choose_reading
from maskwright.datasets.classes.table import ClassTable, Evidence, build_classes
from maskwright.datasets.scan.facts import MaskFacts
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import SNAP_DISTANCE, Classes, channels


def decide_classes(
    masks: Sequence[MaskFacts],
    options: DataOptions,
    side_files: list[Path],
    notes: Notes,
    *,
    drawn: Drawn | None = None,
    expected: Classes | None = None,
) -> ClassTable:
    """`expected` are the classes that the result will be aligned to. They settle what a few masks alone cannot."""
    if drawn:
        encoding = drawn_encoding(masks)
    else:
        encoding = find_encoding(masks, choose_reading(masks, notes), notes)
    if expected and encoding.snap:
        _snap_to_expected(encoding, expected)
    return build_classes(Evidence(encoding, masks, side_files, drawn, expected), options, notes)


def _snap_to_expected(encoding: Encoding, expected: Classes) -> None:
    """Noisy masks of the expected colours have the expected thin classes too, which noise hides."""
    if (encoding.reading == "color") != (expected.reading == "color") or expected.drawn:
        return
    codes = [code for code in expected.table if code >= 0]
    known = channels(np.array(codes), encoding.reading)
    found = channels(np.array(encoding.codes), encoding.reading)
    are_apart = (np.abs(known[:, None] - known).max(2) <= SNAP_DISTANCE).sum() == len(known)
    are_near = (np.abs(found[:, None] - known).max(2).min(1) <= SNAP_DISTANCE).all()
    if are_apart and are_near:
        encoding.snap_to(codes)
