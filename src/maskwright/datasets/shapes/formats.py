"""The formats of shapes. To add one, write a `ShapeFormat` in a file beside this one, and list it in `FORMATS`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.shapes import coco, cvat, imagej, label_studio, labelme, run_lengths, vectors, via, yolo
from maskwright.datasets.shapes.base import Candidate, ShapeFormat
from maskwright.datasets.shapes.columns import FILE_NAME
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.text import fold
from maskwright.errors import FileError
from maskwright.schema.catalog import Notes

FORMATS: tuple[type[ShapeFormat], ...] = (
    vectors.Vectors,
    labelme.LabelMe,
    coco.Coco,
    label_studio.LabelStudio,
    via.Via,
    cvat.Cvat,
    imagej.ImageJ,
    run_lengths.RunLengths,
    yolo.Yolo,
)
"""The first that claims a file reads it."""

_SIGNS_OF_A_MALFORMED_FILE = (
    KeyError,
    IndexError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
)


def read_drawings(files: list[Path], notes: Notes, class_field: str | None = None) -> Drawings:
    """The shapes in `files`. A file that cannot be read becomes an error in `notes`."""
    drawings = Drawings()
    formats = [shape_format(files, drawings, notes, class_field) for shape_format in FORMATS]
    image_stems = {fold(path.stem) for path in files if is_raster(path)}
    for path in files:
        file = Candidate(path, is_named_like_an_image=fold(path.stem) in image_stems)
        with _faults_reported(path, notes):
            for shape_format in formats:
                if shape_format.claims(file):
                    shape_format.read(file)
                    break
    for shape_format in formats:
        shape_format.finish()
        shape_format.report_passed_over()
    return drawings


def holds_drawings(files: list[Path], root: Path) -> bool:
    """Whether any file holds shapes. This asks nothing about their classes."""
    return read_drawings(files, Notes(root), FILE_NAME).found


@contextmanager
def _faults_reported(path: Path, notes: Notes) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        notes.error("unreadable", f"This file {error.cause}", path)
    except _SIGNS_OF_A_MALFORMED_FILE as error:
        notes.error(
            "unreadable", f"These shapes are not valid: {_cause(error)}. Mend the file or export it again.", path
        )


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    if isinstance(error, RecursionError):
        return "the file nests deeper than can be read"
    return str(error)
