"""Whether a set's masks are read by number, by grey level or by colour."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from maskwright.datasets.scan.facts import MaskFacts
from maskwright.rasters.labels import is_grey
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import LOWEST_SPREAD_LEVEL, SNAP_DISTANCE, TRANSPARENT, Reading, channels

Palette = dict[int, int]
"""The colour of each index that one file uses."""
_MOST_TINTED_PIXELS = 16
_FORMATS_THAT_PACK_GREY = ("GIF", "BMP")
_CLASS_NUMBERS = range(1, 32)


def choose_reading(masks: Sequence[MaskFacts], notes: Notes) -> Reading:
    coloured = [mask for mask in masks if has_color(mask)]
    if coloured:
        _refuse_numbers_beside_colors(coloured[0], masks, notes)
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
    return bool(mask.counts[mask.codes > TRANSPARENT][tinted].sum() > _MOST_TINTED_PIXELS)


def _refuse_numbers_beside_colors(coloured: MaskFacts, masks: Sequence[MaskFacts], notes: Notes) -> None:
    for mask in masks:
        if mask.kind == "number" and not mask.lossy and np.isin(mask.codes, _CLASS_NUMBERS).any():
            message = "Some masks hold colours and some class numbers. Save all in one form, or choose with --masks."
            raise notes.stop("encoding", message, coloured.path, mask.path)


def _used_palette(mask: MaskFacts) -> Palette:
    assert mask.palette is not None
    return dict(zip(mask.visible_codes.tolist(), mask.palette[mask.visible_codes].tolist(), strict=True))


def palette_reading(palettes: Sequence[Palette], *, may_be_packed: bool) -> Reading:
    """`may_be_packed`: a program may have made the palettes from grey pictures, as it must for a GIF."""
    if any(map(repeats_a_color, palettes)):
        return "index"
    colors = np.array([color for palette in palettes for color in palette.values()], np.int64)
    all_grey = bool(is_grey(colors).all())
    if palettes_agree(palettes):
        return "grey" if all_grey and (may_be_packed or has_levels_like_class_numbers(colors)) else "index"
    if all_grey:
        return "grey"
    return "color" if files_share_their_colors(palettes) else "index"


def repeats_a_color(palette: Palette) -> bool:
    """Where indices 0 and 1 are both black, colours cannot be the classes."""
    return len(set(palette.values())) < len(palette)


def palettes_agree(palettes: Sequence[Palette]) -> bool:
    """Whether each index has one colour in all files that use it."""
    colors_of = defaultdict(set)
    for palette in palettes:
        for index, color in palette.items():
            colors_of[index].add(color)
    return all(len(colors) == 1 for colors in colors_of.values())


def has_levels_like_class_numbers(greys: np.ndarray) -> bool:
    """Nobody picks #010101 and #020202 to tell classes apart, so those levels are the numbers 1 and 2."""
    levels = greys & 255
    return bool(((levels > 0) & (levels < LOWEST_SPREAD_LEVEL)).any())


def files_share_their_colors(palettes: Sequence[Palette]) -> bool:
    """True if each file numbers the same colours anew. False if each has random colours for the same numbers."""
    files_with = Counter(color for palette in palettes for color in set(palette.values()))
    in_one_file = sum(files == 1 for files in files_with.values())
    indices = {index for palette in palettes for index in palette}
    return in_one_file <= max(len(files_with) / 2, 2) or len(files_with) <= len(indices) + 1
