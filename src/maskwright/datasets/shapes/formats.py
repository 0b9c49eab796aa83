"""The formats of shapes. To add one, write a `ShapeFormat` in a file beside this one, and list it in `FORMATS`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright.datasets.layout.globs import common_glob
from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.shapes import coco, cvat, imagej, label_studio, labelme, run_lengths, vectors, via, yolo
from maskwright.datasets.shapes.base import Candidate, ShapeFormat
from maskwright.datasets.shapes.columns import FILE_NAME
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.shapes.ogr import SHAPEFILE_PARTS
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


def read_drawings(
    files: list[Path],
    notes: Notes,
    class_field: str | None = None,
    *,
    gives_way: Callable[[Drawings], bool] = lambda others: others.found,
) -> Drawings:
    """The shapes in `files`. A file that cannot be read becomes an error in `notes`.

    Files that come second are read only if, with the drawings of the others, `gives_way` says no.
    """
    image_stems = {fold(path.stem) for path in files if is_raster(path)}
    candidates = (Candidate(path, is_named_like_an_image=fold(path.stem) in image_stems) for path in files)
    drawings = Drawings()
    second: list[Candidate] = []
    _read_claimed(candidates, [kind(files, drawings, notes, class_field) for kind in FORMATS], notes, second)
    if second and gives_way(drawings):
        _report_giving_way([file.path for file in second], files, notes)
    elif second:
        _read_claimed(second, [kind(files, drawings, notes, class_field) for kind in FORMATS], notes, None)
    return drawings


def _read_claimed(
    files: Iterable[Candidate], formats: list[ShapeFormat], notes: Notes, second: list[Candidate] | None
) -> None:
    """Those that come second are put into `second`, if there is one."""
    for file in files:
        with _faults_reported(file.path, notes):
            shape_format = next((one for one in formats if one.claims(file)), None)
            if shape_format and second is not None and shape_format.comes_second(file):
                second.append(file)
            elif shape_format:
                shape_format.read(file)
    for shape_format in formats:
        shape_format.finish()
        shape_format.report_passed_over()


def _report_giving_way(paths: list[Path], files: list[Path], notes: Notes) -> None:
    stems = {path.with_suffix("") for path in paths if path.suffix.lower() == ".shp"}
    parts = [path for path in files if path.suffix.lower() in SHAPEFILE_PARTS and path.with_suffix("") in stems]
    notes.leave_out("label file(s) giving way to the others", *paths, *parts)
    pattern = common_glob([notes.name(path) for path in paths if path.suffix == paths[0].suffix])
    message = f"These labels give way to the others in the folder. To use them instead, pass --masks '{pattern}'."
    notes.warn("unused-labels", message, *paths)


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
