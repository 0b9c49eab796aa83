"""ImageJ's outlines: `.roi` files, and zips of them. They name neither their image nor, as a rule, a class."""

import re
import struct
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from maskwright.datasets.shapes import archives
from maskwright.datasets.shapes.base import Candidate, ShapeFormat, small_over_large
from maskwright.datasets.shapes.columns import Row, Table, name_classes
from maskwright.datasets.shapes.drawings import Drawings, Pairing
from maskwright.datasets.shapes.imagej_pairing import ROI_WORD, images_of
from maskwright.datasets.shapes.imagej_rois import shape_of
from maskwright.datasets.shapes.overhang import warn_of_overhang
from maskwright.datasets.text import fold, read_within, tidy
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape

_MOST_BYTES = 256 << 20
_COUNTER = re.compile(r"[\d\s_.#()-]+$")


class _Outline(NamedTuple):
    shape: Shape
    area: float
    name: str
    group: int
    plane: tuple[int, int, int]
    """Its place in a stack, in depth and in time. 0 stands for any."""


class ImageJ(ShapeFormat):
    def __init__(self, files: list[Path], drawings: Drawings, notes: Notes, class_field: str | None) -> None:
        super().__init__(files, drawings, notes, class_field)
        self._outlines: dict[Path, list[_Outline]] = {}

    def claims(self, file: Candidate) -> bool:
        if file.suffix != ".zip":
            return file.suffix == ".roi"
        members = archives.member_names(file.path)
        if not members:  # So that a damaged one is reported.
            return ROI_WORD.search(fold(file.path.stem)) is not None
        return all(name.suffix.lower() == ".roi" for name in members)

    def comes_second(self, file: Candidate) -> bool:
        return True

    def read(self, file: Candidate) -> None:
        from roifile import ImagejRoi

        found = []
        for stem, content in _contents(file):
            try:
                roi = ImagejRoi.frombytes(content)
            except struct.error:
                raise ValueError("an outline is cut short") from None
            shape_and_area = shape_of(roi)
            if shape_and_area is None:
                self.pass_over("point or other mark", file.path)
                continue
            plane = (0 if roi.c_position else roi.position, roi.z_position, roi.t_position)
            found.append(_Outline(*shape_and_area, tidy(roi.name or stem), roi.group, plane))
        if any(outline.shape.kind == "line" for outline in found):
            message = (
                "Lines among these outlines are drawn at their width. If they only measure something, delete them."
            )
            self.notes.warn("shapes", message, file.path)
        if found:
            self._outlines[file.path] = found
        else:
            self.notes.leave_out("ImageJ file(s) without an outline", file.path)

    def finish(self) -> None:
        if self._outlines:
            self.drawings.last_steps.append(self._pair)

    def _pair(self, pairing: Pairing) -> None:
        sets = [(image, paths) for image, paths in self._sets(pairing) if self._is_on_one_plane(paths)]
        tables = [Table(paths[0], _attributes(image.stem, self._of(paths))) for image, paths in sets]
        usual = ["kind"] if kinds_are_classes(tables) else []
        pairs = {}
        for (image, paths), names in zip(sets, name_classes(tables, self.class_field, self.notes, usual), strict=True):
            named = zip(self._of(paths), names, strict=True)
            shapes = small_over_large((replace(outline.shape, name=name), outline.area) for outline, name in named)
            pairs[image] = Label(paths[0], shapes, others=tuple(paths[1:]))
            pairing.candidates.setdefault(image, []).append(pairs[image])
        if pairs:
            self.notes.assume("ImageJ outlines are filled, small over large.")
        warn_of_overhang(pairs, self.notes)

    def _of(self, paths: list[Path]) -> list[_Outline]:
        return [outline for path in paths for outline in self._outlines[path]]

    def _sets(self, pairing: Pairing) -> list[tuple[Path, list[Path]]]:
        """Each image with the files of one label: a zip, or all of its loose outlines."""
        sets = []
        loose = defaultdict(list)
        orphans = []
        for path, images in images_of(list(self._outlines), pairing.images, self.notes.root).items():
            if len(images) > 1:
                self.notes.error("duplicate", "These outlines fit several images. Name them after one.", path, *images)
            elif not images:
                orphans.append(path)
            elif path.suffix.lower() == ".zip":
                sets.append((images[0], [path]))
            else:
                loose[images[0]].append(path)
        if pairing.chosen:
            self.notes.leave_out("outline(s) of no chosen image", *orphans)
        elif orphans:
            message = (
                "These outlines fit no image. Name them after it, or put each image in a folder with its outlines."
            )
            self.notes.error("unpaired", message, *orphans)
        return [*sets, *loose.items()]

    def _is_on_one_plane(self, paths: list[Path]) -> bool:
        by_axis = zip(*(outline.plane for outline in self._of(paths)), strict=True)
        if all(len(set(places) - {0}) <= 1 for places in by_axis):
            return True
        message = "These outlines lie on several slices of a stack. Save each slice with a set of its own."
        self.notes.error("unsupported", message, *paths)
        return False


def _contents(file: Candidate) -> list[tuple[str, bytes]]:
    if file.suffix == ".zip":
        return [(name.stem, data) for name, data in archives.read_members(file.path, {".roi"}, _MOST_BYTES).items()]
    return [(file.path.stem, read_within(file.path, _MOST_BYTES))]


def _attributes(image_stem: str, outlines: list[_Outline]) -> list[Row]:
    """`name` as it is, and `kind` without the counter: `cell` for `cell-3`. ImageJ's own `0012-0034` has neither.

    A name that repeats, such as `grade 2`, has no counter.
    """
    uses = Counter(outline.name for outline in outlines)
    has_counters = all(number == 1 for name, number in uses.items() if _COUNTER.search(name))
    rows = []
    for outline in outlines:
        name = re.sub(rf"(?i)^{re.escape(image_stem)}($|[\s_.-]+)", "", outline.name)
        kind = _COUNTER.sub("", name)
        if not kind:
            name = ""
        rows.append({"kind": kind if has_counters else name, "name": name, "group": outline.group})
    return rows


def kinds_are_classes(tables: list[Table]) -> bool:
    """Every outline is named with a word, one image has several words, and each image shares a word with another."""
    if not all(row["kind"] for table in tables for row in table.rows):
        return False
    kinds = [set(table.values("kind")) for table in tables]
    uses = Counter(kind for found in kinds for kind in found)
    recur = len(tables) == 1 or all(any(uses[kind] > 1 for kind in found) for found in kinds)
    return recur and any(len(found) > 1 for found in kinds)
