"""How a set of masks encodes its classes. Decided once for the whole set, never file by file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from maskwright.datasets.classes.noise import Histogram, find_anchors
from maskwright.datasets.scan.facts import MaskFacts
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import TRANSPARENT, Reading


@dataclass
class Encoding:
    reading: Reading
    counts: Counter[int] = field(default_factory=Counter)
    """Pixels by code. With `snap`, only the codes that others are snapped to."""
    snap: bool = False
    colors: dict[int, int] = field(default_factory=dict)
    """The palette's colour of each code."""
    lossy: bool = False
    """Whether compression may have moved the codes, even where it has made no stray ones."""
    zero_is_nodata: bool = False
    planes: range = range(0)
    """The values of the planes, if each class has one."""

    @property
    def codes(self) -> list[int]:
        return sorted(code for code in self.counts if code > TRANSPARENT)

    def snap_to(self, anchors: Iterable[int]) -> None:
        """Take every other code for noise around these."""
        kept = {*anchors, *(code for code in self.counts if code <= TRANSPARENT)}
        self.counts = Counter({code: self.counts[code] for code in kept})
        self.snap = True


def find_encoding(masks: Sequence[MaskFacts], reading: Reading, notes: Notes) -> Encoding:
    encoding = Encoding(reading, colors=_palette_colors(masks) if reading == "index" else {})
    encoding.lossy = any(mask.lossy for mask in masks)
    encoding.zero_is_nodata = any(mask.nodata == 0 for mask in masks)
    interior: Counter[int] = Counter()
    certain: set[int] = set()
    for mask in masks:
        try:
            codes = mask.codes_as(reading)
        except ValueError as error:
            raise notes.stop("encoding", f"This mask {error}", mask.path) from None
        for code, pixels, inside in zip(codes.tolist(), mask.counts.tolist(), mask.interior.tolist(), strict=True):
            encoding.counts[code] += pixels
            interior[code] += inside
        if is_clean(mask):
            certain.update((codes if reading == "color" else codes[mask.interior > 0]).tolist())

    codes = np.array(encoding.codes, np.int64)
    histogram = Histogram(
        reading=reading,
        codes=codes,
        pixels=np.array([encoding.counts[code] for code in encoding.codes]),
        interior=np.array([interior[code] for code in encoding.codes]),
        certain=np.isin(codes, list(certain)),
    )
    anchors = find_anchors(histogram, [mask.path for mask in masks if mask.lossy], notes)
    if anchors:
        encoding.snap_to(anchors)
    return encoding


def drawn_encoding(masks: Sequence[MaskFacts]) -> Encoding:
    """Of labels that we have drawn ourselves, so that every code is exact."""
    counts: Counter[int] = Counter()
    for mask in masks:
        counts.update(dict(zip(mask.codes.tolist(), mask.counts.tolist(), strict=True)))
    return Encoding("index", counts)


def is_clean(mask: MaskFacts) -> bool:
    """In a lossless mask of which at least half the codes fill an area, the codes are classes and not noise."""
    return not mask.lossy and 2 * int(np.count_nonzero(mask.interior)) >= len(mask.codes)


def _palette_colors(masks: Sequence[MaskFacts]) -> dict[int, int]:
    """Black pads a short palette, so it never replaces a colour from another file."""
    colors: dict[int, int] = {}
    for mask in masks:
        if mask.palette is not None:
            colors |= {at: color for at, color in enumerate(mask.palette.tolist()) if color or at not in colors}
    return colors
