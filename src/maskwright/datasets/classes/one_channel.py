"""Class numbers that are held in one channel of a colour mask, with 0 in the other two."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from maskwright.datasets.classes.class_files import Entry
from maskwright.datasets.classes.encoding import Encoding
from maskwright.schema.classes import LOWEST_SPREAD_LEVEL, Classes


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
