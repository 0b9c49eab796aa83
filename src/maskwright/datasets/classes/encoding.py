"""How a set of masks encodes its classes. Decided once for the whole set, never file by file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from maskwright.datasets.classes.noise import LOWEST_SPREAD_LEVEL, find_anchors
from maskwright.datasets.scan.samples import MaskFacts
from maskwright.rasters.labels import convert, is_grey
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import SNAP_DISTANCE, TRANSPARENT, Reading, channels


@dataclass
class Encoding:
    reading: Reading
    counts: Counter[int] = field(default_factory=Counter)
    """Pixels by code. With `snap`, only the codes that others are snapped to."""
    snap: bool = False
    colors: dict[int, int] = field(default_factory=dict)
    """The palette's colour of each code."""

    @property
    def codes(self) -> list[int]:
        return sorted(code for code in self.counts if code > TRANSPARENT)

    def snap_to(self, anchors: Iterable[int]) -> None:
        special = {code: pixels for code, pixels in self.counts.items() if code <= TRANSPARENT}
        self.snap, self.counts = True, Counter(special | {code: self.counts[code] for code in anchors})


def codes_as_read(mask: MaskFacts, reading: Reading) -> np.ndarray:
    """The codes of `mask.counts` under this reading."""
    if mask.kind == "color" and mask.lossy and reading != "color":
        return np.where(mask.codes > TRANSPARENT, mask.codes >> 8 & 255, mask.codes)
    return convert(mask.codes, mask.kind, mask.palette, reading)


def find_encoding(masks: Sequence[MaskFacts], notes: Notes) -> Encoding:
    encoding = Encoding(_reading(masks, notes))
    inner: Counter[int] = Counter()
    exact: set[int] = set()
    for mask in masks:
        try:
            codes = codes_as_read(mask, encoding.reading).tolist()
        except ValueError as error:
            raise notes.stop("encoding", f"This mask {error}", mask.path) from None
        for code, pixels, flat in zip(codes, mask.counts.tolist(), mask.inner.tolist(), strict=True):
            encoding.counts[code] += pixels
            inner[code] += flat
        if not mask.lossy and 2 * np.count_nonzero(mask.inner) >= len(codes):
            exact.update(
                code for code, flat in zip(codes, mask.inner, strict=True) if flat or encoding.reading == "color"
            )
        if mask.palette is not None and encoding.reading == "index":
            encoding.colors |= {i: c for i, c in enumerate(mask.palette.tolist()) if c or i not in encoding.colors}
    lossy = [mask.path for mask in masks if mask.lossy]
    pixels_by_code = {code: encoding.counts[code] for code in encoding.codes}
    if anchors := find_anchors(pixels_by_code, inner, exact, encoding.reading, lossy, notes):
        encoding.snap_to(anchors)
    return encoding


def _used(mask: MaskFacts) -> np.ndarray:
    return mask.codes[mask.codes > TRANSPARENT]


def _reading(masks: Sequence[MaskFacts], notes: Notes) -> Reading:
    coloured = [mask for mask in masks if mask.kind == "color" and _has_color(mask)]
    if coloured:
        if plain := [
            m for m in masks if m.kind == "number" and ((_used(m) > 0) & (_used(m) < 32)).any() and not m.lossy
        ]:
            raise notes.stop(
                "encoding",
                "Some masks hold colours and some class numbers. Save all in one form, or choose with --masks.",
                coloured[0].path,
                plain[0].path,
            )
        notes.assume("Masks are read by colour, with one table for the whole set.")
        return "color"
    palettes = [
        (_used(mask).tolist(), mask.palette[_used(mask)].tolist()) for mask in masks if mask.palette is not None
    ]
    if not palettes:
        return "index"
    colors_of, files_with = defaultdict(set), Counter[int]()
    for indices, colors in palettes:
        files_with.update(set(colors))
        for index, color in zip(indices, colors, strict=True):
            colors_of[index].add(color)
    every = np.array(list(files_with), np.int64)
    grey = bool(is_grey(every).all())
    if any(len(set(colors)) < len(colors) for _, colors in palettes):
        by_color = False  # Two indices of one file share a colour, so colours cannot be the classes.
    elif all(len(colors) == 1 for colors in colors_of.values()):
        # A grey picture that a program packed into a palette, as GIF always does.
        levels = set((every & 255).tolist())
        packed = any(mask.format in ("GIF", "BMP") for mask in masks) or len(palettes) < len(masks)
        by_color = grey and (packed or any(0 < level < LOWEST_SPREAD_LEVEL for level in levels))
    else:
        # Palettes differ. Either each file numbers the same colours anew, or each has colours of its own.
        single = sum(files == 1 for files in files_with.values())
        by_color = grey or single <= max(len(files_with) / 2, 2) or len(files_with) <= len(colors_of) + 1
    if not by_color:
        notes.assume("Palette masks are read by index.")
        return "index"
    notes.assume(f"Palette masks are read by {'grey level' if grey else 'colour, because their indices differ'}.")
    return "grey" if grey else "color"


def _has_color(mask: MaskFacts) -> bool:
    used = _used(mask)
    if mask.lossy:
        return bool(mask.counts[mask.codes > TRANSPARENT][np.ptp(channels(used), axis=1) > SNAP_DISTANCE].sum() > 16)
    return not is_grey(used).all()


def void_codes(encoding: Encoding, masks: Sequence[MaskFacts]) -> dict[int, str]:
    """The codes that mean "no label" by convention, each with the reason."""
    void: dict[int, str] = {}
    if encoding.reading == "color" or encoding.snap:
        return void

    def leaves_two(code: int) -> bool:
        return code in encoding.counts and len(set(encoding.codes) - {code, *void}) >= 2

    for code in {int(mask.nodata) for mask in masks if mask.nodata is not None and abs(mask.nodata) < 2**31}:
        if leaves_two(code):
            void[code] = "the files call it nodata"
    for code in encoding.codes:
        if code < 0 and (leaves_two(code) or code < -1):
            void[code] = "it is negative"
    for code in (65535, 255):
        others = [other for other in encoding.codes if other != code and other not in void]
        if leaves_two(code) and max(others) < code:
            small = max(others) < (LOWEST_SPREAD_LEVEL if code == 255 else 4096)
            if small or len(others) > max(others) / 4 or code in encoding.colors:
                void[code] = "the other values are small class numbers"
    return void
