"""Run-length encoding in a CSV file, as Kaggle's competitions have it: a row for each image, instance or class."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from maskwright.data.formats.base import (
    Candidate,
    DrawnShape,
    Records,
    Row,
    ShapeFile,
    ShapeFormat,
    Table,
    own_tables,
    plain,
    read_records,
)
from maskwright.data.listing import is_raster
from maskwright.data.text import read_start, whole_number
from maskwright.io.opening import SUFFIXES
from maskwright.io.rasterise import Runs
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

_START_BYTES = 4096
_HEADER_LINES = 10
_STRAY_FRACTION = 0.02
STATED_ORDERS: dict[str, Literal["columns", "rows"]] = {"rlebycolumns": "columns", "rlebyrows": "rows"}
"""For a header that says which way the runs go."""
_PLAINLY_RUNS = ("encodedpixels", "rle", "rlemask", "maskrle", "rles", "runlength", "runlengths", "rleencoding")
_MAYBE_RUNS = ("segmentation", "annotation", "encoding", "mask", "masks", "pixels")
RUN_COLUMNS = (*STATED_ORDERS, *_PLAINLY_RUNS, *_MAYBE_RUNS)
_IMAGE_COLUMNS = (
    "filename",
    "imagename",
    "imageid",
    "image",
    "img",
    "imgid",
    "file",
    "imagepath",
    "path",
    "id",
    "name",
)
_SIZE_COLUMNS = (("height", "width"), ("imgheight", "imgwidth"), ("imageheight", "imagewidth"))
_JOINED_COLUMN = re.compile("(image|img|file|id).*(class|label|category).*")
_JOINED_NAME = re.compile(rf"(.+(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))}))_(.+)", re.IGNORECASE)
_NOTHING = ("", "-1", "-1.0", "nan", "na", "n/a", "none", "null", "[]", "-")
_NUMBERS = re.compile(r"\[?\d+,? [\d, ]*\d\]?")
_SIGN_OF_RUNS = re.compile(r"\d+,?\s+\d+,?\s+\d+,?\s+\d+")


class Entry(NamedTuple):
    image: str
    size: tuple[int, int] | None
    runs: Runs | None
    attributes: Row


def is_run_table(file: Candidate) -> bool:
    """A column called `EncodedPixels` says so. One called `mask` must also hold lists of numbers."""
    if file.suffix not in (".csv", ".tsv"):
        return False
    lines = read_start(file.path, _START_BYTES).split("\n")[:_HEADER_LINES]
    cells = {plain(cell) for line in lines for cell in re.split(r"[,;|\t]", line)}
    if cells.intersection((*STATED_ORDERS, *_PLAINLY_RUNS)):
        return True
    if not cells.intersection(_MAYBE_RUNS) or not cells.intersection(_IMAGE_COLUMNS):
        return False
    return _SIGN_OF_RUNS.search(file.text) is not None and run_column(read_records(file, RUN_COLUMNS)) is not None


def run_column(records: Records) -> str | None:
    """The column with a usual name that holds runs."""
    columns = [column for column in records.header if _holds_runs(column, records)]
    if len(columns) > 1:
        raise ValueError(f"both {columns[0]} and {columns[1]} contain runs, and only one column of them is read")
    return next(iter(columns), None)


def _holds_runs(column: str, records: Records) -> bool:
    """A column called `segmentation` may hold polygons or boxes, so there the numbers must be runs that rise."""
    if plain(column) not in RUN_COLUMNS:
        return False
    if plain(column) not in _MAYBE_RUNS:
        return any(_is_filled(row[column]) for row in records.rows)
    rows = [numbers_in(row, column) for row in records.rows if _NUMBERS.fullmatch(row[column])]
    return any(len(numbers) > 2 for numbers in rows) and _overlapping_fraction(rows) < _STRAY_FRACTION


def _is_filled(cell: str) -> bool:
    return cell.lower() not in _NOTHING


def numbers_in(row: dict[str, str], column: str) -> np.ndarray:
    cell = row[column]
    if not _is_filled(cell):
        return np.zeros(0, np.int64)
    if not _NUMBERS.fullmatch(cell):
        raise ValueError(f"{cell[:30]!r} in the row of {next(iter(row.values()))[:40]!r} is no list of whole numbers")
    return np.array(cell.strip("[]").replace(",", " ").split(), np.int64)


def are_gaps(rows: list[np.ndarray]) -> bool:
    """A run starts past the one before: `5 2 15 2 25 2`. If most would not, as in `4 2 8 2 8 2`, those are gaps."""
    return _overlapping_fraction(rows) > 0.5


def _overlapping_fraction(rows: list[np.ndarray]) -> float:
    """Of the runs that follow another, those that start before its end."""
    overlaps = followers = 0
    for numbers in rows:
        steps = np.diff(numbers[::2])
        overlaps += int((steps < numbers[1::2][: len(steps)]).sum())
        followers += len(steps)
    return overlaps / max(followers, 1)


def entries_of(records: Records, of_runs: str, runs: list[Runs | None]) -> list[Entry]:
    columns = {plain(column): column for column in records.header if column != of_runs}
    joined = next((columns[name] for name in columns if _JOINED_COLUMN.fullmatch(name)), None)
    image_column = next((columns[name] for name in _IMAGE_COLUMNS if name in columns), joined)
    if image_column is None:
        image_column = next(column for name, column in columns.items() if name)
    size_columns = next(([columns[name] for name in pair] for pair in _SIZE_COLUMNS if columns.keys() >= {*pair}), [])
    entries = []
    for row, found in zip(records.rows, runs, strict=True):
        image = row[image_column]
        if not image:
            raise ValueError(f"a row has no {image_column}")
        attributes = {key: cell for key, cell in row.items() if key not in (image_column, of_runs, *size_columns)}
        with_class = _JOINED_NAME.fullmatch(image)
        if with_class and not is_raster(Path(image)):
            image, attributes["class"] = with_class.groups()
        elif image_column == joined and "_" in image:
            image, attributes["class"] = image.rsplit("_", 1)
        height, width = [whole_number(row[column]) for column in size_columns] or (None, None)
        entries.append(Entry(image, (height, width) if height and width else None, found, attributes))
    return entries


def _read_run_lengths(file: Candidate, settings: LabelFormat) -> ShapeFile:
    column = settings.run_column
    records = read_records(file, {plain(column)})
    runs = [_runs(numbers_in(row, column), settings) for row in records.rows]
    entries = entries_of(records, column, runs)
    return ShapeFile(
        file.path,
        [DrawnShape(Shape("", "runs", entry.runs), entry.runs.area, entry.image) for entry in entries if entry.runs],
        images={entry.image: entry.size for entry in entries},
        tables=[Table(file.path, [entry.attributes for entry in entries if entry.runs])],
    )


def _runs(numbers: np.ndarray, settings: LabelFormat) -> Runs | None:
    """With gaps, a last one up to the end of the image may follow the last run."""
    lengths = numbers[1::2]
    if settings.run_starts == "gaps":
        starts = np.cumsum(numbers)[1::2] - lengths
    elif len(numbers) % 2:
        raise ValueError("a row has a start without a length")
    else:
        starts = numbers[::2] - int(settings.run_starts)
    if (starts < 0).any():
        raise ValueError("a run starts at 0, although pixels are said to count from 1")
    return Runs(starts, lengths, down_columns=settings.run_order != "rows") if len(lengths) else None


RUN_LENGTHS = ShapeFormat(is_run_table, _read_run_lengths, own_tables, lists_images=True, comes_second=lambda _: True)
