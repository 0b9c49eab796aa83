"""How a set of masks encodes its classes: by number, grey level or colour, and with what noise.

An *anchor* is a code that is a class. A *stray* is any other, and is snapped to an anchor if it is noise.
Both are given as positions in a Histogram.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.facts import MaskFacts
from maskwright.data.infer.class_files import Entry
from maskwright.errors import count
from maskwright.io.codes import channels, distance_to_line
from maskwright.io.masks import is_grey
from maskwright.schema.classes import LOWEST_SPREAD_LEVEL, SNAP_DISTANCE, TRANSPARENT, Classes, Reading, value_of

_MIN_CODES = 6
_MIN_CODES_IN_JPEG = 3
_MIN_INTERIOR = 8
_INTERIOR_FRACTION = 0.1
_INTERIOR_FRACTION_IN_JPEG = 0.02
_SAME_COLOR = 8
_FAR_RARER = 0.05
_MIN_STRAYS = 4
_MIN_STRAYS_BESIDE_LINES = 12
_SURELY_NOISE = 200
_FRACTION_OF_BLENDS = 0.9
# These three only bound the time that a photo in place of a mask can take.
_MAX_CANDIDATES = 2048
_MAX_ANCHORS_BLENDED = 64
_MAX_STRAYS_BLENDED = 20_000
Palette = dict[int, int]
"""The colour of each index that one file uses."""
_MAX_TINTED_PIXELS = 16
_FORMATS_THAT_PACK_GREY = ("GIF", "BMP")
_CLASS_NUMBERS = range(1, 32)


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


def find_anchors(histogram: Histogram, jpegs: Sequence[Path]) -> list[int] | None:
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
        enough = max(len(solid), _MIN_STRAYS_BESIDE_LINES if lines else _MIN_STRAYS)
        if len(strays) < enough or not are_noise(histogram, anchors, strays):
            return None
    kept = sorted(histogram.codes[anchors].tolist())
    _warn_of_snapping(histogram, kept, strays, lossy=bool(jpegs))
    return kept


def may_be_noisy(histogram: Histogram, *, lossy: bool) -> bool:
    """Noise makes many codes, and only in 8-bit images. So 0, 1, 2 is never noisy, nor is 0, 1, ..., 300."""
    codes = histogram.codes
    if len(codes) < (_MIN_CODES_IN_JPEG if lossy else _MIN_CODES):
        return False
    return histogram.reading == "color" or bool(codes[0] >= 0 and codes[-1] <= 255)


def solid_anchors(histogram: Histogram, *, lossy: bool) -> list[int]:
    """Codes that fill areas, largest first. A small flat patch of 251 beside much 255 is noise, and no anchor."""
    interior = histogram.interior
    fraction = _INTERIOR_FRACTION_IN_JPEG if lossy else _INTERIOR_FRACTION
    solid = np.flatnonzero((interior >= _MIN_INTERIOR) & (interior >= fraction * histogram.pixels))
    largest_first = solid[np.argsort(-interior[solid], kind="stable")]
    anchors = np.flatnonzero(histogram.certain).tolist()
    for candidate in largest_first[:_MAX_CANDIDATES].tolist():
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
    return bool(pixels[blends].sum() >= _FRACTION_OF_BLENDS * pixels.sum())


def are_class_numbers(histogram: Histogram, anchors: list[int], strays: np.ndarray) -> bool:
    """Thin classes 1 to 11 beside the areas 0 and 200 are no soft edge, which would reach all the way to 200."""
    if histogram.reading == "color":
        return False
    small = histogram.codes < LOWEST_SPREAD_LEVEL
    return bool(small.sum() > 1 and (small[anchors].sum() > 1 or small[strays].all()))


def _blends(strays: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Which strays lie on a line between two anchors."""
    close = np.zeros(len(strays), bool)
    if len(strays) >= _MAX_STRAYS_BLENDED:
        return close
    for index, start in enumerate(anchors[:_MAX_ANCHORS_BLENDED]):
        for end in anchors[:index]:
            close |= distance_to_line(strays, start, end) <= SNAP_DISTANCE / 2
    return close


def _warn_of_snapping(histogram: Histogram, kept: list[int], strays: np.ndarray, *, lossy: bool) -> None:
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


def choose_reading(masks: Sequence[MaskFacts]) -> Reading:
    coloured = [mask for mask in masks if has_color(mask)]
    if coloured:
        for mask in masks:
            if mask.kind == "number" and not mask.lossy and np.isin(mask.codes, _CLASS_NUMBERS).any():
                message = (
                    "Some masks contain colours and some class numbers. Save all in one form, or choose with --masks."
                )
                raise notes.stop("encoding", message, coloured[0].path, mask.path)
        notes.assume("Masks are read by colour, with one table for the whole set.")
        return "color"
    palettes = [_used_palette(mask) for mask in masks if mask.palette is not None]
    if not palettes:
        return "index"
    packed = len(palettes) < len(masks) or any(mask.format in _FORMATS_THAT_PACK_GREY for mask in masks)
    reading = palette_reading(palettes, may_be_packed=packed)
    how = {"index": "index", "grey": "grey level", "color": "colour, because their indices differ"}[reading]
    notes.assume(f"Palette masks are read by {how}.")
    return reading


def has_color(mask: MaskFacts) -> bool:
    """RGB with equal channels holds numbers, and so does a grey JPEG that compression has tinted a little."""
    if mask.kind != "color":
        return False
    if not mask.lossy:
        return not is_grey(mask.visible_codes).all()
    tinted = np.ptp(channels(mask.visible_codes), axis=1) > SNAP_DISTANCE
    return bool(mask.counts[mask.codes > TRANSPARENT][tinted].sum() > _MAX_TINTED_PIXELS)


def _used_palette(mask: MaskFacts) -> Palette:
    assert mask.palette is not None
    return dict(zip(mask.visible_codes.tolist(), mask.palette[mask.visible_codes].tolist(), strict=True))


def palette_reading(palettes: Sequence[Palette], *, may_be_packed: bool) -> Reading:
    """`may_be_packed`: a program may have made the palettes from grey images, as it must for a GIF."""
    if any(len(set(palette.values())) < len(palette) for palette in palettes):  # Colours cannot be the classes.
        return "index"
    colors = np.array([color for palette in palettes for color in palette.values()], np.int64)
    all_grey = bool(is_grey(colors).all())
    pairs = {pair for palette in palettes for pair in palette.items()}
    if len(dict(pairs)) == len(pairs):  # Each index has one colour in all files.
        # Nobody picks #010101 and #020202 to tell classes apart, so those levels are the numbers 1 and 2.
        are_numbers = any(0 < color & 255 < LOWEST_SPREAD_LEVEL for _, color in pairs)
        return "grey" if all_grey and (may_be_packed or are_numbers) else "index"
    if all_grey:
        return "grey"
    return "color" if files_share_their_colors(palettes) else "index"


def files_share_their_colors(palettes: Sequence[Palette]) -> bool:
    """True if each file numbers the same colours anew. False if each has random colours for the same numbers."""
    files_with = Counter(color for palette in palettes for color in set(palette.values()))
    in_one_file = sum(files == 1 for files in files_with.values())
    indices = {index for palette in palettes for index in palette}
    return in_one_file <= max(len(files_with) / 2, 2) or len(files_with) <= len(indices) + 1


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


def find_encoding(masks: Sequence[MaskFacts], reading: Reading) -> Encoding:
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
    anchors = find_anchors(histogram, [mask.path for mask in masks if mask.lossy])
    if anchors:
        encoding.snap_to(anchors)
    return encoding


def drawn_encoding(masks: Sequence[MaskFacts]) -> Encoding:
    """Of labels that we have drawn ourselves, so that every code is exact."""
    counts: Counter[int] = Counter()
    for mask in masks:
        for code, pixels in mask.code_counts():
            counts[code] += pixels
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


class Channel(NamedTuple):
    name: str
    step: int
    """The code of the colour that holds 1 in this channel."""

    def numbers(self, codes: Iterable[int]) -> dict[int, int]:
        """By code, for the colours that lie in this channel."""
        return {code: code // self.step for code in codes if code == code & 255 * self.step}

    def as_numbers(self, encoding: Encoding) -> Encoding:
        counts = {number: encoding.counts[code] for code, number in self.numbers(encoding.codes).items()}
        return Encoding("index", Counter(counts), zero_is_nodata=encoding.zero_is_nodata)

    def with_numbers(self, classes: Classes) -> Classes:
        if classes.reading != "color":
            return classes
        table = {number: classes.table[code] for code, number in self.numbers(classes.table).items()}
        return classes.replace(table=table)

    def as_colors(self, entries: dict[int, Entry]) -> dict[int, Entry]:
        """From entries by number to entries by code."""
        return {
            number * self.step: replace(entry, to=entry.to * self.step) if isinstance(entry.to, int) else entry
            for number, entry in entries.items()
            if 0 <= number <= 255
        }


_CHANNELS = (Channel("red", 1 << 16), Channel("green", 1 << 8), Channel("blue", 1))


def channel_of_numbers(encoding: Encoding) -> Channel | None:
    """Nobody picks #070000 to be seen, so that is the number 7. #800000 alone is a colour."""
    if encoding.reading != "color" or encoding.lossy or encoding.snap:
        return None
    for channel in _CHANNELS:
        numbers = channel.numbers(encoding.codes).values()
        if len(numbers) == len(encoding.codes) and any(0 < number < LOWEST_SPREAD_LEVEL for number in numbers):
            return channel
    return None
