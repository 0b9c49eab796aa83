"""The codes that mean "no label": by convention, or because `--ignore` says so."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from maskwright.datasets.classes.class_files import parse_color
from maskwright.datasets.classes.encoding import Encoding
from maskwright.datasets.classes.one_channel import channel_of_numbers
from maskwright.datasets.scan.facts import MaskFacts
from maskwright.datasets.text import whole_number
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import GREY, IGNORE, LOWEST_SPREAD_LEVEL, Classes, Reading, hex_color

_CLASS_NUMBERS_END = {65535: 4096, 255: LOWEST_SPREAD_LEVEL}
"""For each usual marker of "no label": below what the other values are plainly class numbers."""


def conventional_void(encoding: Encoding, masks: Sequence[MaskFacts], expected: Classes | None) -> dict[int, str]:
    """Each code with its reason. No convention but a number below -1 ever leaves fewer than two classes."""
    if encoding.reading == "color" or encoding.snap:
        return {}
    void: dict[int, str] = {}

    def others(code: int) -> set[int]:
        return set(encoding.codes) - {code, *void}

    for code in _nodata_codes(masks):
        if code in encoding.counts and len(others(code)) >= 2:
            void[code] = "the files call it nodata"
    for code in encoding.codes:
        if code < -1 or (code == -1 and len(others(code)) >= 2):
            void[code] = "it is negative"
    for code in _CLASS_NUMBERS_END:
        if code in encoding.counts and is_void_marker(code, others(code), in_palette=code in encoding.colors):
            void[code] = "the other values are small class numbers"
    if expected and not expected.drawn and expected.table.keys() >= set(encoding.codes):
        # These are the values of the training masks, so one that was made a class there is one here.
        return {code: reason for code, reason in void.items() if expected.table[code] == IGNORE}
    return void


def void_in_training(encoding: Encoding, expected: Classes | None) -> set[int]:
    """A list of classes need not name 11 if the model was trained with `--ignore 11`."""
    if expected is None or expected.drawn or expected.reading != encoding.reading or len(encoding.codes) <= 2:
        return set()
    return {code for code, index in expected.table.items() if index == IGNORE}


def _nodata_codes(masks: Sequence[MaskFacts]) -> set[int]:
    return {int(mask.nodata) for mask in masks if mask.nodata is not None and abs(mask.nodata) < 2**31}


def is_void_marker(marker: int, others: Collection[int], *, in_palette: bool = False) -> bool:
    """255 beside class numbers, as in 0, 1, 255, means "no label". In 0, 255 and in 0, 128, 255 it is a class."""
    if len(others) < 2 or max(others) > marker:
        return False
    small = max(others) < _CLASS_NUMBERS_END[marker]
    counted_up = len(others) > max(others) / 4  # As in 0, 1, ..., 150.
    return small or counted_up or in_palette


def refuse_two_foregrounds(encoding: Encoding, masks: Sequence[MaskFacts], notes: Notes) -> None:
    """Where no mask has both 1 and 255, the 255 is either "no label" or another way to write the object."""
    if encoding.codes != [0, 1, 255]:
        return
    held = {mask.path: set(mask.codes_as(encoding.reading).tolist()) for mask in masks}
    with_ones = [path for path, codes in held.items() if 1 in codes]
    with_255 = [path for path, codes in held.items() if codes == {0, 255}]
    if with_255 and not any(codes >= {1, 255} for codes in held.values()):
        message = (
            "Some masks hold 0 and 1, and others 0 and 255. If 255 means no label, pass --ignore 255. "
            "If both are the object, pass --classes with a file of the line `255 -> 1`."
        )
        raise notes.stop("ambiguous", message, with_ones[0], with_255[0])


class Ignored(NamedTuple):
    """What `--ignore` was given."""

    codes: dict[int, str]
    """Numbers and colours, each with its text."""
    names: list[str]


def parse_ignore(texts: Sequence[str], reading: Reading, palette: Mapping[int, int]) -> Ignored:
    ignored = Ignored({}, [])
    for text in texts:
        code = _code_to_ignore(text, reading, palette)
        if code is None:
            ignored.names.append(text)
        else:
            ignored.codes[code] = text
    return ignored


def ignored_in(encoding: Encoding, texts: Sequence[str]) -> Ignored:
    """Where one channel holds the class numbers, a number means that channel's, and not a grey."""
    channel = channel_of_numbers(encoding)
    if channel:
        colors = {text: hex_color(n * channel.step) for text in texts if (n := whole_number(text)) and 0 < n <= 255}
        texts = [colors.get(text, text) for text in texts]
    return parse_ignore(texts, encoding.reading, encoding.colors)


def _code_to_ignore(text: str, reading: Reading, palette: Mapping[int, int]) -> int | None:
    """A number can name a grey among colours, and a colour can name a palette's index or a grey level."""
    number, color = whole_number(text), parse_color(text)
    if number is not None:
        return number * GREY if reading == "color" and 0 <= number <= 255 else number
    if color is None or reading == "color":
        return color
    if palette:
        return next((index for index, shown in palette.items() if shown == color), None)
    level = color & 255
    return level if color == level * GREY else None
