"""What a format of shapes is given, and what it returns."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from maskwright.datasets.shapes.fields import Table
from maskwright.datasets.text import parse_json, read_text, tidy
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

Size = tuple[int, int]
_MOST_BYTES = 2 << 30
_ADDRESS = re.compile(r"[a-z][a-z0-9+]+://|/data/(upload|local-files)/")
_UPLOAD_FOLDER = re.compile(r".*/upload/\d+/")
"""The number is a project's, and no folder of the user's."""
_MOST_BITMAP_PIXELS = 16384**2


@dataclass
class Candidate:
    """A file that may hold shapes. It is read and parsed at most once, however many formats look at it."""

    path: Path
    is_named_like_an_image: bool = False

    @cached_property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @cached_property
    def text(self) -> str:
        return read_text(self.path, _MOST_BYTES)

    @cached_property
    def json(self) -> Any:
        return parse_json(self.path, self.text)

    def may_be_json_with(self, *keys: str) -> bool:
        """Whether to parse the file: a broken `a.json` beside `a.png` is an error, a broken `settings.json` is not."""
        if self.suffix == ".geojson":
            return True
        if self.suffix != ".json":
            return False
        return self.is_named_like_an_image or any(f'"{key}"' in self.text for key in keys)


class Region(NamedTuple):
    """A shape in a file. Those of one image are drawn from the largest `area` on, and equal ones in their order."""

    shape: Shape
    area: float = 0
    image: str | None = None
    """In a file that labels many images."""


@dataclass(eq=False)
class ShapeFile:
    """All that one file of shapes holds."""

    path: Path
    regions: list[Region] = field(default_factory=list)
    size: Size | None = None
    """The height and width that a file for one image states."""
    images: dict[str, Size | None] | None = None
    """In a file that labels many images: each one's name, and its size if that is stated."""
    tables: list[Table] = field(default_factory=list)
    """If a field names the classes: a row of attributes for each region, in a table for each layer."""
    categories: list[str] = field(default_factory=list)
    """The class names that it declares, in its order."""
    is_model_made: bool = False
    boxes: int = 0
    """How many regions are boxes in place of outlines."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """The marks that cover no area, by a noun such as `point`."""


def own_tables(files: Sequence[ShapeFile], _: Path) -> list[Table]:
    return [table for file in files for table in file.tables]


@dataclass(frozen=True)
class ShapeFormat:
    """A format of shapes.

    Its functions may raise FileError, or the KeyError, ValueError and the like that a malformed file causes. Either
    becomes an error that names the file.
    """

    claims: Callable[[Candidate], bool]
    """Whether a file is in this format. Every file of a folder is offered, so look at the suffix first."""
    read: Callable[[Candidate, LabelFormat, Notes], ShapeFile]
    tables: Callable[[Sequence[ShapeFile], Path], list[Table]] | None = None
    """If a field names the classes: the attributes of the regions of one label's files, given its image."""
    lists_images: bool = False
    """Whether one file labels many images, and names each."""
    comes_second: Callable[[Candidate], bool] = lambda _: False
    """Whether a file gives way to other labels of its folder. People convert such exports, and keep both."""


def warn_of_inexact_shapes(files: Sequence[ShapeFile], notes: Notes) -> None:
    for file in files:
        if file.boxes:
            message = f"{count(file.boxes, 'annotation')} with a box and no outline: drawn as filled rectangles."
            notes.warn("shapes", f"{message} Outline them for exact labels.", file.path)
    for noun, number in sum((file.passed_over for file in files), Counter[str]()).items():
        message = f"Left out {count(number, noun)}, with no area to draw. To use such a mark, outline it."
        notes.warn("shapes", message, *(file.path for file in files if file.passed_over[noun]))


def check_bitmap_size(name: str, height: int, width: int) -> None:
    """A few bytes can claim any size, and a drawn mask is held whole."""
    if height * width > _MOST_BITMAP_PIXELS:
        raise ValueError(f"a mask of {name} has {height}x{width} pixels, and the limit is {_MOST_BITMAP_PIXELS:,}")


def required_name(value: Any) -> str:
    """A class name, in a format where every shape must have one."""
    name = "" if value is None else tidy(str(value))
    if not name:
        raise ValueError("a class has no name")
    return name


def small_over_large(shapes_with_areas: Iterable[tuple[Shape, float]]) -> tuple[Shape, ...]:
    """The drawing order for a format that has none: a car stays visible on the road that was outlined after it."""
    largest_first = sorted(shapes_with_areas, key=lambda shape_and_area: shape_and_area[1], reverse=True)
    return tuple(shape for shape, _ in largest_first)


def listed_path(name: str) -> PurePosixPath:
    """`cats/a 1.jpg` for `cats\\a 1.jpg`, `/data/local-files/?d=cats/a%201.jpg` and `s3://cats/a%201.jpg?key=1`."""
    if _ADDRESS.match(name):
        path, _, query = name.partition("?")
        name = unquote(query.removeprefix("d=") if query.startswith("d=") else path)
    return PurePosixPath(_UPLOAD_FOLDER.sub("", name.replace("\\", "/")))


def file_name(name: str) -> str:
    return listed_path(name).name
