"""What `paint` stores: its classes, and each stroke."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from maskwright.schema.classes import IGNORE_NAME
from maskwright.schema.record import Record
from maskwright.schema.window import Window
from maskwright.support.codecs import pack, unpack

NO_CLASS = 0
"""The number of what the eraser paints."""
MAX_NUMBER = 255
MAX_POINTS = 20_000
MAX_WIDTH = 512
MAX_BRUSH_LENGTH = 2_000_000
MAX_PATCH_SIDE = 4096
MAX_VALUE = 65534
_FARTHEST = 1e6

Number = Annotated[int, Field(ge=NO_CLASS, le=MAX_NUMBER)]
Coordinate = Annotated[float, Field(ge=-_FARTHEST, le=_FARTHEST)]
Origin = Literal["hand", "file", "model"]


class PaintedClass(Record):
    number: Annotated[int, Field(gt=NO_CLASS, le=MAX_NUMBER)]
    """What strokes call it, whatever its name is."""
    name: Annotated[str, Field(pattern=r"^\S(.{0,98}\S)?$")]
    color: Annotated[str, Field(pattern="^#[0-9a-f]{6}$")]
    deleted: bool = False
    """Its strokes are then passed over, and kept."""
    loaded_as: str | None = None
    value: Annotated[int, Field(ge=0, le=MAX_VALUE)] | None = None
    """Both are what it had in the masks or the model that it came from."""


class Painting(Record):
    """The content of painting.json."""

    images: str
    """Their folder, from the painting's own."""
    classes: tuple[PaintedClass, ...] = ()

    @property
    def active(self) -> list[PaintedClass]:
        return [one for one in self.classes if not one.deleted]

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [" ".join(one.name.casefold().split()) for one in self.active]
        if len(set(names)) < len(names) or IGNORE_NAME in names:
            raise ValueError("another class has that name")
        if len({one.number for one in self.classes}) < len(self.classes):
            raise ValueError("two classes have one number")
        return self


class Patch(Record):
    """The class number of each pixel in a window, or NO_CLASS where it stays as it was."""

    window: Window
    packed: str
    """A byte for each, row by row, through zlib and base64."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if min(self.window) < 0 or not all(0 < side <= MAX_PATCH_SIDE for side in self.window[2:]):
            raise ValueError(f"a patch lies in its image, and has sides of 1 to {MAX_PATCH_SIDE}")
        return self

    @classmethod
    def of(cls, numbers: np.ndarray, window: Window) -> Self:
        return cls(window=window, packed=pack(numbers.astype(np.uint8).tobytes()))

    def unpacked(self) -> np.ndarray:
        content = unpack(self.packed, self.window.area)
        return np.frombuffer(content, np.uint8).reshape(self.window[2:])


class Mark(Record):
    """A stroke as the page sends it."""

    id: Annotated[str, Field(pattern="^[0-9a-zA-Z-]{1,64}$")]
    """One that is sent twice is stored once."""
    tool: Literal["brush", "polygon", "fill"]
    number: Number = NO_CLASS
    points: Annotated[tuple[tuple[Coordinate, Coordinate], ...], Field(max_length=MAX_POINTS)] = ()
    """x and y, in pixels from the image's top left corner."""
    width: Annotated[float, Field(ge=1, le=MAX_WIDTH)] = 1

    @property
    def length(self) -> float:
        return float(np.hypot(*np.diff(np.reshape(self.points, (-1, 2)), axis=0).T).sum())


class Fingerprint(Record):
    """Hashes of an image as it was when it was painted on."""

    image: str
    """Its path in the folder of images."""
    size: int
    """Of its files, in bytes."""
    files: str
    """A hash of them."""
    pixels: str | None
    """A hash that outlasts a change of metadata. A large image has none."""


class Stroke(Mark):
    """A stroke as it is stored."""

    image: str
    """Its path in the folder of images."""
    bands: dict[str, str] = {}
    """If the image is a file for each band: their paths, by name."""
    size: tuple[int, int]
    """The image's height and width."""
    patches: tuple[Patch, ...] = ()
    """Of a fill. A mask that was loaded, and a prediction that was accepted, are fills of several classes."""
    origin: Origin = "hand"
    undone: bool = False
    discarded: bool = False
    """Another was painted after it was undone, so it cannot be redone."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.points) < {"brush": 1, "polygon": 3, "fill": 0}[self.tool]:
            raise ValueError(f"a {self.tool} needs more points")
        return self
