"""Warnings about data that can be trained on, but maybe should not be as it is."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from maskwright.datasets.scan.facts import SampleFacts
from maskwright.errors import count, some
from maskwright.schema.catalog import Catalog, Notes
from maskwright.schema.classes import Classes
from maskwright.schema.mask_forms import Layers, Planes, Segments
from maskwright.schema.sample import GAP, Sample
from maskwright.schema.scores import of_absent

_RARE_SHARE = 1e-4
_RARE_SHARE_OF_VOXELS = 1e-6
_NAMES_OF_VOID = ("void", "unlabeled", "unlabelled", "unknown", "undefined")
_MOST_LEAKS_LISTED = 100


def audit(catalog: Catalog, scanned: Sequence[SampleFacts], notes: Notes) -> None:
    samples, classes = catalog.samples, catalog.classes
    _images(scanned, notes)
    pixels = class_pixels(samples)
    names = np.array(classes.names)
    if np.count_nonzero(pixels) < 2:
        left = some(names[pixels > 0]) or "none"
        notes.error("classes", f"Training needs two classes, and the labels leave {left}. Check --ignore and --masks.")
    else:
        _balance(pixels, names, notes, _RARE_SHARE_OF_VOXELS if samples[0].scan else _RARE_SHARE)
        _classes_by_split(catalog, names, notes)
        _sparseness(samples, notes)
    _overlaps(scanned, notes)
    _empty_labels(samples, classes, notes)
    _copies(samples, notes)
    _relatives(samples, notes, is_own_split=catalog.own_validation or "test" in catalog.splits)


def class_pixels(samples: Sequence[Sample]) -> np.ndarray:
    return np.sum([sample.pixels for sample in samples], axis=0)


def _images(scanned: Sequence[SampleFacts], notes: Notes) -> None:
    turned = [facts.image for facts in scanned if facts.picture.turned]
    if turned:
        message = (
            f"{count(len(turned), 'image')} with an EXIF orientation will be turned upright, as viewers show them."
        )
        notes.warn("orientation", f"{message} Their labels must have been drawn that way.", *turned)
    if any(facts.picture.alpha for facts in scanned):
        notes.assume("The images' alpha band is not trained on. Wholly transparent pixels count as missing.")
    missing = sum(facts.picture.missing for facts in scanned)
    if missing:
        notes.assume(f"{count(missing, 'image pixel')} with no data will be left out of statistics, loss and scores.")


def _overlaps(scanned: Sequence[SampleFacts], notes: Notes) -> None:
    if any(isinstance(facts.label.form, Layers | Planes | Segments) for facts in scanned):
        overlap = sum(facts.mask.overlap for facts in scanned)
        notes.assume(f"Where classes overlap, the smaller region wins. That decides {count(overlap, 'pixel')}.")


def _balance(pixels: np.ndarray, names: np.ndarray, notes: Notes, rare_share: float) -> None:
    present = pixels > 0
    if not present.all():
        notes.warn("absent-class", f"No pixel has these listed classes: {some(names[~present], 8)}.")
    rare = np.flatnonzero(present & (pixels < rare_share * pixels.sum()))
    if len(rare):
        shown = some((f"{names[index]} ({count(int(pixels[index]), 'pixel')})" for index in rare), 8)
        notes.warn(
            "rare-class", f"Under {100 * rare_share:g}% of the pixels are {shown}. If that is a slip, use --ignore."
        )
    voids = [name for name in names[present] if name.lower() in _NAMES_OF_VOID]
    if voids:
        notes.warn("void-class", f"{some(voids)} is trained and scored as a class. If it means no label, use --ignore.")


def _classes_by_split(catalog: Catalog, names: np.ndarray, notes: Notes) -> None:
    present = class_pixels(catalog.samples) > 0
    for split in ("train", "val", "test"):
        part = catalog.split(split)
        absent = present & (class_pixels(part) == 0)
        if part and absent.any():
            message = f"The train split lacks {some(names[absent], 8)}, which cannot be learned."
            notes.warn("class-missing-from-split", message if split == "train" else of_absent(names[absent], split))


def _sparseness(samples: Sequence[Sample], notes: Notes) -> None:
    labelled = class_pixels(samples).sum() / sum(sample.window.area for sample in samples)
    if labelled < 0.5:
        notes.assume(f"Labels are sparse: training and scores use the {labelled:.1%} of pixels that have one.")


def _empty_labels(samples: Sequence[Sample], classes: Classes, notes: Notes) -> None:
    is_foreground = np.arange(len(classes)) != classes.background
    empty = [path for s in samples if not s.pixels[is_foreground].any() for path in s.sources.label_files[:1]]
    if empty:
        message = f"{count(len(empty), 'image')} with nothing but background or no label."
        notes.warn("empty-mask", f"{message} Check that they were labelled.", *dict.fromkeys(empty))


def _copies(samples: Sequence[Sample], notes: Notes) -> None:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.kin.original].append(sample)
    leaks = [group for group in groups.values() if _leaks(group)]
    for group in leaks[:_MOST_LEAKS_LISTED]:
        splits = " and ".join(sorted(_splits(group)))
        message = f"Duplicates or near-duplicates lie in {splits}, which flatters scores. Move them to one split."
        notes.warn("duplicate-across-splits", message, *(sample.image for sample in group))
    more = leaks[_MOST_LEAKS_LISTED:]
    if more:
        message = f"The same holds for {count(len(more), 'more group')} of near-duplicates."
        notes.warn("duplicate-across-splits", message, *(sample.image for group in more for sample in group))
    harmless = [group for group in groups.values() if len(group) > 1 and len(_splits(group)) == 1]
    if harmless:
        message = f"{count(len(harmless), 'group')} of duplicates or near-duplicates, each inside one split."
        notes.warn("duplicate", message, *(sample.image for group in harmless for sample in group))


def _relatives(samples: Sequence[Sample], notes: Notes, *, is_own_split: bool) -> None:
    groups = defaultdict(list)
    for sample in samples:
        if sample.kin.original == sample.name:
            groups[sample.group].append(sample)
    leaks = [group for group in groups.values() if _leaks(group)]
    if leaks:
        one_of_each = [{sample.split: sample.image for sample in group} for group in leaks]
        kind = "Scans of one patient" if samples[0].scan else "Related slices, frames or tiles"
        message = f"{kind} lie in two splits, in {count(len(leaks), 'group')}. That flatters scores."
        if is_own_split:
            message += " Move each group to one split."
        else:
            message += " No whole group could be spared: for a score that holds elsewhere, label an unrelated one."
        notes.warn("duplicate-across-splits", message, *(image for images in one_of_each for image in images.values()))


def _leaks(group: Sequence[Sample]) -> bool:
    return len(_splits(group) - {"unlisted", GAP}) > 1


def _splits(samples: Sequence[Sample]) -> set[str]:
    return {sample.split for sample in samples}
