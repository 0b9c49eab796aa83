"""The only mapping between the values in mask files and class indices. `io/codes.py` applies it to pixels.

A *code* is a file's value as one integer: the number itself, or 0xRRGGBB for a colour.
A *label index* is what a pixel has once it is read: its class's index or, where classes overlap, that of its combination.
"""

import colorsys
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, count, product
from operator import not_
from typing import Literal

import numpy as np
from pydantic import Field

from maskwright.schema.record import OMITTED, Record

IGNORE = -1
UNKNOWN = -2
MISSING = -(2**31)  # The code of NaN, and of a label whose image has no data there.
TRANSPARENT = MISSING + 1
MAX_CLASSES = 1024
MAX_COMBINATIONS = 2**15 - 1
"""Of classes that overlap. A label index is an int16."""
SNAP_DISTANCE = 32
LOWEST_SPREAD_LEVEL = 41
"""Below this, grey levels are taken for class numbers."""
GREY = 0x010101
"""A grey level times this is its colour."""
WHITE = 0xFFFFFF
HEX_COLOR = re.compile("#[0-9a-fA-F]{6}")
BACKGROUNDS = ("background", "_background_", "__background__", "bg")
IGNORE_NAME = "__ignore__"
"""The name of shapes that mean "no label"."""
MODEL_MADE = "model-made by Maskwright"
"""The mark of predictions, in the files that could be read as labels."""
UNNAMED_OBJECT = "object"
"""The one class of shapes that have none."""
_NO_DATA_IN_BINARY = 1
"""It looks like the background, and 255 is the class."""

Reading = Literal["index", "grey", "color"]
Value = int | str


def hex_color(code: int) -> str:
    return f"#{code:06x}"


def rgb_as_hex(rgb: Sequence[int] | np.ndarray) -> str:
    red, green, blue = map(int, rgb[:3])
    return f"#{red:02x}{green:02x}{blue:02x}"


def code_of(value: Value) -> int:
    return int(value[1:], 16) if isinstance(value, str) else value


def value_of(code: int, reading: Reading) -> Value:
    return hex_color(code) if reading == "color" else code


def display_color(index: int) -> str:
    """A colour for a class that has none, far in hue from its neighbours."""
    rgb = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 0.95 if index % 2 else 0.75)
    return rgb_as_hex([round(255 * part) for part in rgb]) if index else "#000000"


def is_background(name: str) -> bool:
    return name.casefold() in BACKGROUNDS


class Class(Record):
    name: str
    value: Value
    color: str


class Classes(Record):
    """`items[i]` is class index `i`, and its `value` is what a predicted mask holds."""

    items: tuple[Class, ...]
    reading: Reading = "index"
    """What a palette pixel means: its index, its grey level or its colour. With `color`, grey files are colours too."""
    table: dict[int, int]
    """Code to label index, or to IGNORE."""
    void: Value = 255
    """What is written where there is no class."""
    snap: bool = False
    """Whether codes outside the table are noise or soft edges around those inside it."""
    palette: bool = False
    """Whether masks are written with a palette."""
    drawn: dict[str, int] = {}
    """For labels that are shapes: the code of each name."""
    combinations: tuple[tuple[int, ...], ...] | None = OMITTED
    """If classes may overlap: those of each label index. The first has none, and `items` has no background."""
    nested: bool = Field(default=False, exclude_if=not_)
    """Whether the classes are regions of one label map, which painting their values in order gives back."""

    def __len__(self) -> int:
        return len(self.items)

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.items]

    @property
    def background(self) -> int:
        """The index of the class that is called so, or else of the value 0. IGNORE if there is none."""
        if self.overlap:
            return IGNORE
        called = [index for index, name in enumerate(self.names) if is_background(name)]
        return called[0] if called else self.table.get(0, IGNORE)

    @property
    def sure_background(self) -> int:
        """The background if it is called so or has no name. IGNORE if the value 0 has a name such as `sky`."""
        if self.background == IGNORE:
            return IGNORE
        item = self.items[self.background]
        return self.background if is_background(item.name) or is_placeholder(item, self) else IGNORE

    def shown(self, *, with_unnamed_zero: bool = False) -> list[int]:
        """The indices that an output draws: none that is called background, and as a rule not the sure background."""
        hidden = IGNORE if with_unnamed_zero else self.sure_background
        return [index for index, name in enumerate(self.names) if index != hidden and not is_background(name)]

    @property
    def foreground(self) -> list[int]:
        """All indices but the background's."""
        background = self.background
        return [index for index in range(len(self)) if index != background]

    @property
    def overlap(self) -> bool:
        return self.combinations is not None

    @property
    def empty_label(self) -> int:
        """The label index of a pixel that holds nothing."""
        return 0 if self.overlap else self.background

    @property
    def label_count(self) -> int:
        return len(self.combinations or self.items)

    @property
    def membership(self) -> np.ndarray:
        """bool [label indices + 1, classes], so that `membership[labels]` is multi-hot. IGNORE picks the last row, of none."""
        if self.combinations is None:
            return np.eye(len(self) + 1, len(self), dtype=bool)
        return _membership(self.combinations, len(self))

    @property
    def nesting(self) -> list[list[int]]:
        """If `nested`: the indices of each region, and of another that it always lies in."""
        if not self.nested:
            return []
        members = self.membership.astype(np.float32)
        together = members.T @ members
        is_inside = (together == together.diagonal()[:, None]) & (together > 0) & ~np.eye(len(self), dtype=bool)
        return list(np.argwhere(is_inside).tolist())

    def masks(self, labels: np.ndarray) -> np.ndarray:
        """Label indices in the form of a model's mask. Where classes overlap: int8 [classes, ...] of 0, 1 and IGNORE."""
        if not self.overlap:
            return labels
        table = self.membership.T.astype(np.int8)
        table[:, IGNORE] = IGNORE
        return table.take(labels, 1)

    def by_class(self, counts: np.ndarray) -> np.ndarray:
        """From counts [..., label indices]. Where classes overlap, one more entry at the end counts the pixels with none."""
        if not self.overlap:
            return counts
        return np.concatenate([counts @ self.membership[:-1], counts[..., :1]], -1)

    @property
    def counted(self) -> int:
        """How many entries `by_class` gives."""
        return len(self) + self.overlap

    @property
    def empty_entry(self) -> int:
        """The entry of `by_class` for the pixels that hold nothing. IGNORE if there is none."""
        return len(self) if self.overlap else self.background

    def where(self, labels: np.ndarray, index: int) -> np.ndarray:
        """Which pixels `by_class` counts in this entry."""
        if not self.overlap:
            return labels == index
        return labels == 0 if index == len(self) else self.membership[:, index][labels]

    def binary(self, index: int) -> "Classes":
        """One of overlapping classes, as 255 on a background of 0."""
        return _on_background([self.items[index].replace(value=255)]).replace(void=_NO_DATA_IN_BINARY)

    def flattened(self) -> "Classes":
        """Overlapping classes as those of one label map: a background, and then each of them."""
        return _on_background(self.items)

    @property
    def by_value(self) -> dict[int, int]:
        """The index of each class, by the code of its own value."""
        return {code_of(item.value): index for index, item in enumerate(self.items)}

    def as_written(self) -> "Classes":
        """For reading back a mask that holds these classes' own values."""
        table = {code_of(self.void): IGNORE} | self.by_value
        return self.replace(table=table, snap=False, reading="color" if self.reading == "color" else "index")


@lru_cache(maxsize=8)
def _membership(combinations: tuple[tuple[int, ...], ...], classes: int) -> np.ndarray:
    table = np.zeros((len(combinations) + 1, classes), bool)
    for row, members in zip(table, combinations, strict=False):
        row[list(members)] = True
    table.flags.writeable = False
    return table


def _on_background(items: Sequence[Class]) -> Classes:
    items = (Class(name=BACKGROUNDS[0], value=0, color=display_color(0)), *items)
    table = {code_of(item.value): index for index, item in enumerate(items)}
    void = next(value for value in chain(range(255, 0, -1), count(256)) if value not in table)
    return Classes(items=items, table=table, void=void)


def is_placeholder(item: Class, classes: Classes) -> bool:
    """Whether we made the name up, as `3` for the value 3 and `foreground` for the other of two."""
    if len(classes) == 2 and item.name in ("foreground", UNNAMED_OBJECT):
        return True
    return item.name == str(item.value)


def same_classes(these: Classes, those: Classes) -> dict[int, int]:
    """The index among `those` of each of `these` that has one: by name, or by value where either name is made up."""

    def are_same(one: Class, other: Class) -> bool:
        is_made_up = is_placeholder(one, these) or is_placeholder(other, those)
        return is_made_up and one.value == other.value

    by_name = {name.casefold(): index for index, name in reversed(list(enumerate(those.names)))}
    found: dict[int, int] = {}
    for index, item in enumerate(these.items):
        is_alike = index < len(those) and those.names[index] == item.name  # Two classes can have one name.
        if is_alike or item.name.casefold() in by_name:
            found[index] = index if is_alike else by_name[item.name.casefold()]
    for (index, item), (place, other) in product(enumerate(these.items), enumerate(those.items)):
        if index not in found and are_same(item, other) and place not in found.values():
            found[index] = place
    if (
        len(these) == len(those) == 2
        and found == {0: 0}
        and (is_placeholder(these.items[1], these) or is_placeholder(those.items[1], those))
    ):
        found[1] = 1
    return found
