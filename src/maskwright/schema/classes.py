"""The only mapping between the values in mask files and class indices, both ways.

A *code* is a file's value as one integer: the number itself, or 0xRRGGBB for a colour.
"""

import colorsys
from collections.abc import Sequence
from typing import Literal

import numpy as np

from maskwright.schema.record import Record
from maskwright.support.codecs import runs

IGNORE = -1
UNKNOWN = -2
MISSING = -(2**31)  # The code of NaN, and of a label whose image has no data there.
TRANSPARENT = MISSING + 1
MAX_CLASSES = 1024
SNAP_DISTANCE = 32
LOWEST_SPREAD_LEVEL = 41
"""Below this, grey levels are taken for class numbers."""
GREY = 0x010101
"""A grey level times this is its colour."""
WHITE = 0xFFFFFF
BACKGROUNDS = ("background", "_background_", "__background__", "bg")
IGNORE_NAME = "__ignore__"
"""The name of shapes that mean "no label"."""
MODEL_MADE = "model-made by Maskwright"
"""The mark of predictions that are written for a labelling tool."""
UNNAMED_OBJECT = "object"
"""The one class of shapes that have none."""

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


def channels(codes: np.ndarray, reading: Reading = "color") -> np.ndarray:
    """[..., 3] red, green and blue for colours, or [..., 1] for numbers."""
    return np.stack([codes >> 16 & 255, codes >> 8 & 255, codes & 255], -1) if reading == "color" else codes[..., None]


def distance_to_line(points: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """How far each point is, in its worst channel, from the nearest blend of `start` and `end`."""
    along = ((points - start) @ (end - start) / np.square(end - start).sum()).clip(0, 1)
    return np.abs(points - start - along[:, None] * (end - start)).max(1)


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
    """Code to class index, or to IGNORE."""
    void: Value = 255
    """What is written where there is no class."""
    snap: bool = False
    """Whether codes outside the table are noise or soft edges around those inside it."""
    palette: bool = False
    """Whether masks are written with a palette."""
    drawn: dict[str, int] = {}
    """For labels that are shapes: the code of each name."""

    def __len__(self) -> int:
        return len(self.items)

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.items]

    @property
    def background(self) -> int:
        """The index of the class that is called so, or else of the value 0. IGNORE if there is none."""
        called = [index for index, name in enumerate(self.names) if is_background(name)]
        return called[0] if called else self.table.get(0, IGNORE)

    def lookup(self, codes: np.ndarray) -> np.ndarray:
        """The int16 index of each of a few codes: a class, IGNORE or UNKNOWN."""
        table = {MISSING: IGNORE, TRANSPARENT: IGNORE, **self.table}
        known = np.array(sorted(table), np.int64)
        indices = np.array([table[code] for code in known.tolist()], np.int16)
        codes = codes.astype(np.int64)
        place = np.searchsorted(known, codes).clip(max=len(known) - 1)
        found = np.where(known[place] == codes, indices[place], np.int16(UNKNOWN))
        stray = found == UNKNOWN
        if self.snap and stray.any():
            strays, inverse = np.unique(codes[stray], return_inverse=True)
            found[stray] = self._snapped(strays, known[known > TRANSPARENT], indices[known > TRANSPARENT])[inverse]
        return found

    def _snapped(self, codes: np.ndarray, anchors: np.ndarray, indices: np.ndarray) -> np.ndarray:
        offsets = channels(codes, self.reading)[:, None] - channels(anchors, self.reading)[None]
        distances = np.square(offsets, dtype=np.float32).mean(2)
        nearest = indices[distances.argmin(1)]
        # A blend of two classes can lie nearest to a third, so among many only close values are trusted.
        trusted = distances.min(1) <= SNAP_DISTANCE**2
        if len(anchors) == 2:
            trusted |= (
                distance_to_line(channels(codes, self.reading), *channels(anchors, self.reading)) <= SNAP_DISTANCE
            )
        return np.where(trusted, nearest, IGNORE)

    def to_indices(self, codes: np.ndarray) -> np.ndarray:
        """int16 indices of a whole mask of codes."""
        flat = codes.ravel()
        starts, lengths = runs(flat)
        return np.repeat(self.lookup(flat[starts]), lengths).reshape(codes.shape)

    def as_written(self) -> "Classes":
        """For reading back a mask that holds these classes' own values."""
        table = {code_of(self.void): IGNORE} | {code_of(item.value): at for at, item in enumerate(self.items)}
        return self.replace(table=table, snap=False, reading="color" if self.reading == "color" else "index")

    def _written(self) -> np.ndarray:
        codes = np.array([code_of(value) for value in (*(item.value for item in self.items), self.void)])
        if self.reading == "color":
            return channels(codes).astype(np.uint8)
        return codes.astype(np.int32 if codes.min() < 0 or codes.max() > 65535 else np.min_scalar_type(codes.max()))

    def to_values(self, indices: np.ndarray) -> np.ndarray:
        """Indices [height, width] in the labels' own encoding: numbers, or uint8 colours [height, width, 3]."""
        return self._written().take(indices, axis=0)  # IGNORE picks the last entry, which is `void`.


def is_placeholder(item: Class, classes: Classes) -> bool:
    """Whether we made the name up, as `3` for the value 3 and `foreground` for the other of two."""
    if len(classes) == 2 and item.name in ("foreground", UNNAMED_OBJECT):
        return True
    return item.name == str(item.value)


def has_sure_background(classes: Classes) -> bool:
    """The value 0 is none if it has a name such as `sky`."""
    if classes.background == IGNORE:
        return False
    item = classes.items[classes.background]
    return is_background(item.name) or is_placeholder(item, classes)
