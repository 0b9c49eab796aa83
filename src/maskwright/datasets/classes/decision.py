"""The one way from scanned labels to their classes, for training data, other data and predictions alike."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maskwright.datasets.classes.class_files import Entry
from maskwright.datasets.classes.drawn import Drawn
from maskwright.datasets.classes.encoding import Encoding, drawn_encoding, find_encoding
from maskwright.datasets.classes.found import ClassTable
from maskwright.datasets.classes.names import Entries
from maskwright.datasets.classes.reading import choose_reading
from maskwright.datasets.classes.table import Evidence, build_classes
from maskwright.datasets.classes.void import parse_ignore
from maskwright.datasets.scan.facts import MaskFacts
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import SNAP_DISTANCE, Classes, channels
from maskwright.schema.mask_forms import MaskForm, Numbered, Planes


def decide_classes(
    masks: Sequence[MaskFacts],
    options: DataOptions,
    side_files: list[Path],
    notes: Notes,
    *,
    drawn: Drawn | None = None,
    expected: Classes | None = None,
    form: MaskForm | None = None,
    implied: Entries | None = None,
) -> ClassTable:
    """`expected` are the classes that the result will be aligned to. They settle what a few masks alone cannot."""
    if isinstance(form, Numbered):  # What is ignored among the numbers has gone from the masks.
        options = options.replace(ignore=tuple(text for text in options.ignore if not _is_void_of(form, text)))
    if drawn or form:
        encoding = drawn_encoding(masks)
    else:
        encoding = find_encoding(masks, choose_reading(masks, notes), notes)
    if isinstance(form, Planes):
        _check_planes(form, expected, side_files, options, notes)
        encoding.planes = form.values
        implied = {0: Entry("background")} | dict.fromkeys(form.values, Entry())
    if expected and (encoding.snap or encoding.lossy):
        _snap_to_expected(encoding, expected)
    return build_classes(Evidence(encoding, masks, side_files, drawn, expected, implied or {}), options, notes)


def _is_void_of(form: Numbered, text: str) -> bool:
    return any(code != 0 for code in parse_ignore([text], form.reading, {}).codes)


def _check_planes(
    form: Planes, expected: Classes | None, side_files: list[Path], options: DataOptions, notes: Notes
) -> None:
    """Planes count from 0 if they fill their images and else from 1, so other planes could be off by one."""
    if expected is None or side_files or options.classes:
        return
    if form.values[-1] < max(code for code in expected.table if code < 255):
        message = (
            f"These masks have {form.count} planes, and {len(expected)} classes are expected. "
            "Name the planes, in their order, in a file for --classes."
        )
        raise notes.stop("classes", message)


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
