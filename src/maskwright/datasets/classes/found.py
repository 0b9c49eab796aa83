"""The classes of a data set, with what matching them to a model's must know of each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from maskwright.schema.classes import GREY, WHITE, Classes, Reading, Value, value_of

_SPARE_NUMBERS = (255, 128, *range(254, 0, -1), 65535)
_SPARE_COLORS = (0, WHITE, *range(GREY, 2 * GREY))


@dataclass(frozen=True)
class FoundClass:
    """A class with what `align` must know of it."""

    name: str | None
    """None unless the data gives one."""
    value: Value
    color: int
    present: bool
    moved: bool = False
    """Whether `--classes` has set its value."""
    has_unmoved_pixels: bool = False
    """Whether the masks also hold that value itself."""
    is_place: bool = False
    """Whether its name is only its place in a list that was not found, as YOLO's `0`."""


@dataclass(frozen=True)
class ClassTable:
    classes: Classes
    found: tuple[FoundClass, ...]
    """By class index."""
    dropped: tuple[FoundClass, ...] = ()
    """The classes that `--ignore` or `--classes` has taken out."""

    @property
    def is_drawn(self) -> bool:
        return bool(self.classes.drawn)


def default_name(value: int, values: Sequence[int], reading: Reading) -> str:
    """0 and one other value are the background and the foreground. Any other class is called by its value."""
    if len(values) == 2 and 0 in values:
        return "background" if value == values[0] else "foreground"
    return str(value_of(value, reading))


def void_to_write(targets: dict[int, int], stored_void: Collection[int], reading: Reading) -> int:
    """What a written mask holds where there is no class: what the labels hold there, or else a spare code."""
    values = set(targets.values())
    if reading != "color":
        return next(code for code in (*stored_void, *_SPARE_NUMBERS) if code not in values)
    # GDAL applies nodata to each band alone, so it must be a level that no class has in any band.
    levels = {value >> shift & 255 for value in values for shift in (0, 8, 16)}
    greys = [level * GREY for level in (0, *range(255, 0, -1)) if level not in levels]
    greys.sort(key=lambda grey: (grey not in stored_void, grey in targets))
    return next(code for code in (*greys, *stored_void, *_SPARE_COLORS) if code not in values)
