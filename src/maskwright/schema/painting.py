"""What `paint` stores: its classes, each stroke, and the history that they make."""

import uuid
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from maskwright.schema.classes import IGNORE_NAME, is_background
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
MAX_OBJECTS = 4_000_000
_FARTHEST = 1e6

Number = Annotated[int, Field(ge=NO_CLASS, le=MAX_NUMBER)]
Coordinate = Annotated[float, Field(ge=-_FARTHEST, le=_FARTHEST)]
Points = Annotated[tuple[tuple[Coordinate, Coordinate], ...], Field(max_length=MAX_POINTS)]
"""x and y, in pixels from the image's top left corner."""
Id = Annotated[str, Field(pattern="^[0-9a-zA-Z-]{1,64}$")]
ObjectId = Annotated[int, Field(ge=0, le=MAX_OBJECTS)]
"""0 is no object."""
Origin = Literal["hand", "click", "file", "model"]
Edit = Literal["delete-object", "merge-objects", "split-object", "reclass-object"]


class Step(Record):
    """An action in the history of a browser tab."""

    id: Id
    """One that is sent twice is done once."""
    tab: str = ""
    """Without one, it is never undone."""
    undone: bool = False
    undone_after: int = 0
    """The number of the painting's latest step then. Once its tab has a later one, it cannot be redone."""
    toggled_by: tuple[Id, ...] = ()
    """The actions that undid and redid it."""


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


class ClassChange(Step):
    number: int
    """Changes and strokes are numbered together."""
    before: PaintedClass | None
    after: PaintedClass


class Painting(Record):
    """The content of painting.json."""

    FORMAT: ClassVar[int] = 2
    images: str
    """Their folder, from the painting's own."""
    classes: tuple[PaintedClass, ...] = ()
    changes: tuple[ClassChange, ...] = ()

    @property
    def active(self) -> list[PaintedClass]:
        return [one for one in self.classes if not one.deleted]

    @property
    def background(self) -> int:
        """The number of the class that is called so, or else was loaded with the value 0, or else NO_CLASS."""
        called = [one for one in self.active if is_background(one.name)]
        return next((one.number for one in called or self.active if called or one.value == 0), NO_CLASS)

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
    objects: str | None = None
    """The object of each, likewise, in four bytes with the lowest first."""
    erases: bool = False
    """Its pixels then lose their label."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if min(self.window) < 0 or not all(0 < side <= MAX_PATCH_SIDE for side in self.window[2:]):
            raise ValueError(f"a patch lies in its image, and has sides of 1 to {MAX_PATCH_SIDE}")
        return self

    @classmethod
    def of(cls, numbers: np.ndarray, window: Window, objects: np.ndarray | None = None) -> Self:
        ids = None if objects is None else np.where(numbers, objects.clip(min=0), 0).astype("<u4")
        return cls(
            window=window,
            packed=pack(numbers.astype(np.uint8).tobytes()),
            objects=pack(ids.tobytes()) if ids is not None and ids.any() else None,
        )

    def unpacked(self) -> np.ndarray:
        content = unpack(self.packed, self.window.area)
        return np.frombuffer(content, np.uint8).reshape(self.window[2:])

    def unpacked_objects(self) -> np.ndarray:
        if self.objects is None:
            return np.broadcast_to(np.uint32(0), self.window[2:])
        return np.frombuffer(unpack(self.objects, 4 * self.window.area), "<u4").reshape(self.window[2:])


class Mark(Record):
    """A stroke as the page sends it."""

    id: Id = Field(default_factory=lambda: uuid.uuid4().hex)
    tool: Literal["brush", "polygon", "fill"]
    number: Number = NO_CLASS
    points: Points = ()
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


class Stroke(Mark, Step):
    """A stroke as it is stored."""

    FORMAT: ClassVar[int] = 2
    image: str
    """Its path in the folder of images."""
    bands: dict[str, str] = {}
    """If the image is a file for each band: their paths, by name."""
    size: tuple[int, int]
    """The image's height and width."""
    patches: tuple[Patch, ...] = ()
    """Of a fill. So are a loaded mask, an accepted prediction, a clicked outline, and an edit of objects."""
    origin: Origin = "hand"
    object: ObjectId = 0
    """That a brush or a polygon adds to."""
    new_objects: tuple[ObjectId, ...] = ()
    """Those that began with it."""
    edit: Edit | None = None
    discarded: bool = Field(False, exclude=True)
    """Only format 1 has this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.points) < {"brush": 1, "polygon": 3, "fill": 0}[self.tool]:
            raise ValueError(f"a {self.tool} needs more points")
        return self
