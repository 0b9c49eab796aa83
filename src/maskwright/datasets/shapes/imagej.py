"""ImageJ's outlines: `.roi` files, and zips of them. They name neither their image nor, as a rule, a class."""

import re
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from maskwright.datasets.shapes import archives
from maskwright.datasets.shapes.base import Candidate, Region, ShapeFile, ShapeFormat
from maskwright.datasets.shapes.fields import Row, Table
from maskwright.datasets.shapes.imagej_rois import shape_of
from maskwright.datasets.text import fold, read_within, tidy
from maskwright.errors import FileError
from maskwright.schema.catalog import Notes
from maskwright.schema.spec import LabelFormat

_MOST_BYTES = 256 << 20
ROI_WORD = re.compile(r"(?<![a-z])(roi[ _-]?sets?|rois?|outlines?)(?![a-z])|roiset")
ON_SEVERAL_SLICES = "lie on several slices of a stack. Save each slice with a set of its own."
_COUNTER = re.compile(r"[\d\s_.#()-]+$")


def _is_imagej(file: Candidate) -> bool:
    if file.suffix != ".zip":
        return file.suffix == ".roi"
    members = archives.member_names(file.path)
    if not members:  # So that a damaged one is reported.
        return ROI_WORD.search(fold(file.path.stem)) is not None
    return all(name.suffix.lower() == ".roi" for name in members)


def _read_imagej(file: Candidate, _: LabelFormat, notes: Notes) -> ShapeFile:
    from roifile import ImagejRoi

    rows: list[Row] = []
    found = ShapeFile(file.path, tables=[Table(file.path, rows)])
    for stem, content in _contents(file):
        try:
            roi = ImagejRoi.frombytes(content)
        except struct.error:
            raise ValueError("an outline is cut short") from None
        shape_and_area = shape_of(roi)
        if shape_and_area is None:
            found.passed_over["point or other mark"] += 1
            continue
        found.regions.append(Region(*shape_and_area))
        plane = (0 if roi.c_position else roi.position, roi.z_position, roi.t_position)
        rows.append({"name": tidy(roi.name or stem), "group": roi.group, "plane": plane})
    if any(region.shape.kind == "line" for region in found.regions):
        message = "Lines among these outlines are drawn at their width. If they only measure something, delete them."
        notes.warn("shapes", message, file.path)
    if not found.regions:
        notes.leave_out("ImageJ file(s) without an outline", file.path)
    return found


def are_on_one_plane(files: Sequence[ShapeFile]) -> bool:
    """An outline has a place in a stack, in depth and in time. 0 stands for any."""
    by_axis = zip(*(row["plane"] for file in files for row in file.tables[0].rows), strict=True)
    return all(len(set(places) - {0}) <= 1 for places in by_axis)


def outline_table(files: Sequence[ShapeFile], image: Path) -> list[Table]:
    """One table for all of an image's outlines."""
    if not are_on_one_plane(files):
        raise FileError(files[0].path, f"has outlines that {ON_SEVERAL_SLICES}")
    return [Table(files[0].path, _attributes(image.stem, [row for file in files for row in file.tables[0].rows]))]


def _contents(file: Candidate) -> list[tuple[str, bytes]]:
    if file.suffix == ".zip":
        return [(name.stem, data) for name, data in archives.read_members(file.path, {".roi"}, _MOST_BYTES).items()]
    return [(file.path.stem, read_within(file.path, _MOST_BYTES))]


def _attributes(image_stem: str, outlines: list[Row]) -> list[Row]:
    """`name` as it is, and `kind` without the counter: `cell` for `cell-3`. ImageJ's own `0012-0034` has neither.

    A name that repeats, such as `grade 2`, has no counter.
    """
    uses = Counter(outline["name"] for outline in outlines)
    has_counters = all(number == 1 for name, number in uses.items() if _COUNTER.search(name))
    rows = []
    for outline in outlines:
        name = re.sub(rf"(?i)^{re.escape(image_stem)}($|[\s_.-]+)", "", outline["name"])
        kind = _COUNTER.sub("", name)
        if not kind:
            name = ""
        rows.append({"kind": kind if has_counters else name, "name": name, "group": outline["group"]})
    return rows


IMAGEJ = ShapeFormat(_is_imagej, _read_imagej, outline_table, comes_second=lambda _: True)
