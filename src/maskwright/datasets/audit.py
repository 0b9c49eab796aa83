"""Warnings about data that can be trained on, but maybe should not be as it is."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from maskwright.datasets.scan.samples import PairFacts
from maskwright.errors import count, some
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import Classes, channels, code_of
from maskwright.schema.sample import Sample

_RARE = 1e-4
_UNLABELLED = ("void", "unlabeled", "unlabelled", "unknown", "undefined")


def audit(samples: Sequence[Sample], pairs: Sequence[PairFacts], classes: Classes, notes: Notes) -> None:
    _images(pairs, notes)
    _balance(samples, classes, notes)
    _near_values(classes, notes)
    _empty(samples, classes, notes)
    _copies(samples, notes)


def _images(pairs: Sequence[PairFacts], notes: Notes) -> None:
    if turned := [pair.image for pair in pairs if pair.turned]:
        message = (
            f"{count(len(turned), 'image')} with an EXIF orientation will be turned upright, as viewers show them."
        )
        notes.warn("orientation", f"{message} Their labels must have been drawn that way.", *turned)
    if any(pair.alpha for pair in pairs):
        notes.assume("The images' alpha band is not trained on. Wholly transparent pixels count as missing.")
    if missing := sum(pair.missing for pair in pairs):
        notes.assume(f"{count(missing, 'image pixel')} with no data are left out of statistics, loss and scores.")


def _balance(samples: Sequence[Sample], classes: Classes, notes: Notes) -> None:
    pixels = np.sum([sample.pixels for sample in samples], axis=0)
    names = np.array(classes.names)
    if (pixels > 0).sum() < 2:
        left = some(names[pixels > 0]) or "none"
        notes.error("classes", f"Training needs two classes, and the labels leave {left}. Check --ignore and --masks.")
        return
    if (pixels == 0).any():
        notes.warn("absent-class", f"No pixel has these listed classes: {some(names[pixels == 0], 8)}.")
    rare = (pixels > 0) & (pixels < _RARE * pixels.sum())
    if rare.any():
        shares = (f"{name} ({count(int(n), 'pixel')})" for name, n in zip(names[rare], pixels[rare], strict=True))
        notes.warn("rare-class", f"Under 0.01% of the pixels are {some(shares, 8)}. If that is a slip, use --ignore.")
    if voids := [name for name in names[pixels > 0] if name.lower() in _UNLABELLED]:
        notes.warn("void-class", f"{some(voids)} is trained and scored as a class. If it means no label, use --ignore.")
    for split in ("train", "val", "test"):
        part = [sample.pixels for sample in samples if sample.split == split]
        if part and (absent := (pixels > 0) & (np.sum(part, axis=0) == 0)).any():
            effect = "cannot be learned" if split == "train" else "cannot be scored there"
            notes.warn("class-missing-from-split", f"The {split} split lacks {some(names[absent], 8)}, which {effect}.")
    area = sum(sample.height * sample.width for sample in samples)
    if pixels.sum() < area / 2:
        notes.assume(
            f"Labels are sparse: training and scores use the {pixels.sum() / area:.1%} of pixels that have one."
        )


def _near_values(classes: Classes, notes: Notes) -> None:
    points = channels(np.array([code_of(item.value) for item in classes.items], np.int64), classes.reading)
    for index in range(len(points) if len(points) <= 32 else 0):
        for other in range(index):
            if np.abs(points[index] - points[other]).max() <= 4 and 200 < points[index].max() <= 255:
                pair = f"{classes.items[other].value} and {classes.items[index].value}"
                notes.warn("near-values", f"{pair} are two classes. If they are one, give them one name in --classes.")


def _empty(samples: Sequence[Sample], classes: Classes, notes: Notes) -> None:
    background = int(code_of(classes.items[0].value) == 0) if classes.items else 0
    if empty := [sample.sources.files[-1] for sample in samples if not sample.pixels[background:].any()]:
        message = (
            f"{count(len(empty), 'image')} with nothing but background or no label. Check that they were labelled."
        )
        notes.warn("empty-mask", message, *dict.fromkeys(empty))


def _copies(samples: Sequence[Sample], notes: Notes) -> None:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    across = [group for group in groups.values() if len({sample.split for sample in group} - {"unlisted"}) > 1]
    within = [group for group in groups.values() if len(group) > 1 and len({sample.split for sample in group}) == 1]
    for group in across[:100]:
        splits = " and ".join(sorted({sample.split for sample in group}))
        message = f"Duplicates or near-duplicates lie in {splits}, which flatters scores. Move them to one split."
        notes.warn("duplicate-across-splits", message, *(sample.image for sample in group))
    if rest := [sample.image for group in across[100:] for sample in group]:
        notes.warn("duplicate-across-splits", f"So do {len(across) - 100} more groups of near-duplicates.", *rest)
    if within:
        message = f"{count(len(within), 'group')} of duplicates or near-duplicates, each inside one split."
        notes.warn("duplicate", message, *(sample.image for group in within for sample in group))
