"""Recognising files of shapes by their content."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.shapes import coco, cvat, geojson, labelme, yolo
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.text import MOST_JSON_BYTES, fold, parse_json, read_text
from maskwright.errors import FileError
from maskwright.schema.catalog import Notes

_SIGNS = ('"shapes"', '"annotations"', '"images"', '"Feature')


@contextmanager
def _reported(path: Path, notes: Notes) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        notes.error("unreadable", f"This file {error.cause}", path)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        notes.error("unreadable", f"These shapes are not valid: {cause}. Mend the file or export it again.", path)


def read_drawings(files: list[Path], notes: Notes) -> Drawings:
    drawings = Drawings()
    stems = {fold(path.stem) for path in files if is_raster(path)}
    poses: list[Path] = []
    for path in files:
        suffix = path.suffix.lower()
        with _reported(path, notes):
            if suffix in (".json", ".geojson"):
                _read_json(path, drawings, poses, notes, expected=suffix == ".geojson" or fold(path.stem) in stems)
            elif suffix == ".xml":
                cvat.read(path, drawings, notes)
            elif suffix == ".shp":
                notes.warn("unsupported", "Shapefiles are not read. To use this one, export it as GeoJSON.", path)
    geojson.name_the_rest(drawings.by_file, notes)
    if len(poses) < len(drawings.listed):
        for path in poses:
            del drawings.listed[path]
            notes.assume(f"{notes.name(path)} holds key points, and gives way to the other annotations.")
    for path in yolo.label_files(files, stems, notes):
        with _reported(path, notes):
            drawings.by_file[path] = yolo.read(path, notes)
    return drawings


def _read_json(path: Path, drawings: Drawings, poses: list[Path], notes: Notes, *, expected: bool) -> None:
    text = read_text(path, MOST_JSON_BYTES)
    if not expected and not any(sign in text for sign in _SIGNS):
        return
    content = parse_json(path, text)
    if geojson.recognises(content):
        drawings.by_file[path] = geojson.read(path, content, notes)
    elif labelme.recognises(content):
        drawings.by_file[path] = labelme.read(path, content, notes)
    elif coco.recognises(content):
        drawings.listed[path], drawings.categories[path] = coco.read(path, content, notes)
        poses += [path] * coco.is_pose(content)
