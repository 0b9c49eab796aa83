"""What a format of shapes is given and returns, and the tables and archives that several formats read."""

import csv
import math
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from maskwright.data import notes
from maskwright.data.listing import is_litter
from maskwright.data.text import fold, parse_json, parse_table, read_text, tidy, whole_number
from maskwright.errors import FileError, count
from maskwright.schema.classes import IGNORE_NAME, UNNAMED_OBJECT
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

Row = dict[str, Any]
Size = tuple[int, int]
_MAX_BYTES = 2 << 30
_ADDRESS = re.compile(r"[a-z][a-z0-9+]+://|/data/(upload|local-files)/")
_UPLOAD_FOLDER = re.compile(r".*/upload/\d+/")
"""The number is a project's, and no folder of the user's."""
_MAX_BITMAP_PIXELS = 16384**2
_LONGEST_CELL = 1 << 30
_CELL_CUT_BY_EXCEL = 32_767
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)


class Table(NamedTuple):
    """The attributes of the shapes of one file, or of one of its layers."""

    path: Path
    rows: Sequence[Row]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def values(self, column: str) -> list[str]:
        """Those that are filled in."""
        return [name for name in (class_name(row.get(column)) for row in self.rows) if name]


def class_name(value: Any) -> str:
    """`3` for 3.0, `tumour` for QuPath's `{"name": "tumour"}`, `a+b` for a list, and "" for no value."""
    if isinstance(value, dict):
        value = value.get("name") or value.get("names")
    if isinstance(value, list):
        return "+".join(filter(None, map(class_name, value)))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    number = whole_number(value)
    return tidy(str(value)) if number is None else str(number)


def plain(column: str) -> str:
    """A column's name as it compares: `Class_ID` is `classid`."""
    return re.sub(r"[\W_]", "", fold(column))


def class_names(tables: Sequence[Table], fields: Sequence[str]) -> list[list[str]]:
    """The class of each row of each table. Without `fields` all are one class; with them, a row without is no label."""
    if not fields:
        return [[UNNAMED_OBJECT] * len(table.rows) for table in tables]
    names = []
    for table in tables:
        column = next((column for column in fields if table.values(column)), "")
        names.append([class_name(row.get(column)) or IGNORE_NAME for row in table.rows])
    return names


def warn_of_unnamed_shapes(tables: Sequence[Table], fields: Sequence[str]) -> None:
    def has_gaps(table: Table) -> bool:
        return len(next(filter(None, map(table.values, fields)), ())) < len(table.rows)

    with_gaps = dict.fromkeys(table.path for table in tables if has_gaps(table))
    if with_gaps:
        notes.warn("classes", "Some shapes have no class, although others do. Their pixels get no label.", *with_gaps)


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
        return read_text(self.path, _MAX_BYTES)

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


class DrawnShape(NamedTuple):
    """A shape in a file. Those of one image are drawn from the largest `area` on, and equal ones in their order."""

    shape: Shape
    area: float = 0
    image: str | None = None
    """In a file that labels many images."""


@dataclass(eq=False)
class ShapeFile:
    """All that one file of shapes holds."""

    path: Path
    regions: list[DrawnShape] = field(default_factory=list)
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
    unlabelled: list[DrawnShape] = field(default_factory=list)
    """Where there is no label, whatever names the classes."""
    is_bounded: bool = False
    """Whether it draws the regions inside which everything is labelled."""
    colors: dict[str, int] = field(default_factory=dict)
    """0xRRGGBB, by the name of a class."""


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
    read: Callable[[Candidate, LabelFormat], ShapeFile]
    tables: Callable[[Sequence[ShapeFile], Path], list[Table]] | None = None
    """If a field names the classes: the attributes of the regions of one label's files, given its image."""
    lists_images: bool = False
    """Whether one file labels many images, and names each."""
    comes_second: Callable[[Candidate], bool] = lambda _: False
    """Whether a file gives way to other labels of its folder. People convert such exports, and keep both."""


def warn_of_inexact_shapes(files: Sequence[ShapeFile]) -> None:
    for file in files:
        if file.boxes:
            message = f"{count(file.boxes, 'annotation')} with a box and no outline: drawn as filled rectangles."
            notes.warn("shapes", f"{message} Outline them for exact labels.", file.path)
    for noun, number in sum((file.passed_over for file in files), Counter[str]()).items():
        message = f"Left out {count(number, noun)}, with no area to draw. To use such a mark, outline it."
        notes.warn("shapes", message, *(file.path for file in files if file.passed_over[noun]))


def check_bitmap_size(name: str, height: int, width: int) -> None:
    """A few bytes can claim any size, and a drawn mask is held whole."""
    if height * width > _MAX_BITMAP_PIXELS:
        raise ValueError(f"a mask of {name} has {height}x{width} pixels, and the limit is {_MAX_BITMAP_PIXELS:,}")


def stated_size(fields: Row, height: str, width: str) -> Size | None:
    return (int(fields[height]), int(fields[width])) if fields.get(height) and fields.get(width) else None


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


class Records(NamedTuple):
    header: list[str]
    rows: list[dict[str, str]]

    def rows_by_plain_names(self) -> list[dict[str, str]]:
        return [{plain(column): cell for column, cell in row.items()} for row in self.rows]


def read_records(file: Candidate, known_columns: Collection[str]) -> Records:
    """The rows under the header, which is the first row with one of the `known_columns` among others."""
    usual_limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        rows = parse_table(file.path, file.text)
    finally:
        csv.field_size_limit(usual_limit)
    for place, header in enumerate(rows):
        if sum(map(bool, header)) > 1 and any(plain(cell) in known_columns for cell in header):
            return Records(header, [_record(header, row) for row in rows[place + 1 :] if row != header])
    raise ValueError("the table has no header, or its columns cannot be told apart")


def _record(header: list[str], row: list[str]) -> dict[str, str]:
    if any(row[len(header) :]):
        raise ValueError(f"the row of {row[0][:40]!r} has more cells than the header")
    if any(len(cell) == _CELL_CUT_BY_EXCEL for cell in row):
        raise ValueError(f"a cell in the row of {row[0][:40]!r} was cut at a spreadsheet's limit")
    return dict.fromkeys(header, "") | dict(zip(header, row, strict=False))


def member_names(path: Path) -> list[PurePosixPath]:
    """Empty for a file that is no zip."""
    try:
        with zipfile.ZipFile(path) as archive:
            return list(_members(archive))
    except _DAMAGE:
        return []


def read_members(path: Path, suffixes: Collection[str], max_bytes: int) -> dict[PurePosixPath, bytes]:
    """The members with these suffixes. zipfile reads no more than the size that a member declares."""
    try:
        with zipfile.ZipFile(path) as archive:
            wanted = {name: member for name, member in _members(archive).items() if name.suffix.lower() in suffixes}
            if sum(member.file_size for member in wanted.values()) > max_bytes:
                raise FileError(path, f"unpacks to more than the limit of {max_bytes >> 20} MiB. Split it.")
            return {name: _read(archive, member) for name, member in wanted.items()}
    except _DAMAGE as error:
        raise FileError(path, f"cannot be unpacked ({error}). Copy or export it again.") from None


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as stream:
        return stream.read(member.file_size)


def _members(archive: zipfile.ZipFile) -> dict[PurePosixPath, zipfile.ZipInfo]:
    members = {PurePosixPath(member.filename): member for member in archive.infolist() if not member.is_dir()}
    return {name: member for name, member in members.items() if not any(map(is_litter, name.parts))}
