"""Which files of a folder hold shapes, and the settings that they are read with."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from maskwright.data import notes
from maskwright.data.formats import coco, imagej, run_lengths, vectors, via, yolo
from maskwright.data.formats.base import (
    Candidate,
    ShapeFile,
    Table,
    own_tables,
    plain,
    read_records,
    warn_of_inexact_shapes,
)
from maskwright.data.formats.imagej import ROI_WORD
from maskwright.data.formats.ogr import SHAPEFILE_PARTS
from maskwright.data.formats.shapes import FORMATS, ShapeReader, faults_reported
from maskwright.data.infer.candidates import Drawings, Pairing
from maskwright.data.infer.class_field import USUAL, choose_class_field, could_be_classes
from maskwright.data.infer.globs import common_glob
from maskwright.data.infer.pairing import match_names
from maskwright.data.infer.roles import appearance_of_files
from maskwright.data.listing import is_image_file, is_raster, spread_over
from maskwright.data.text import fold, read_start, read_text
from maskwright.errors import FileError, count
from maskwright.io.opening import open_raster
from maskwright.io.rasterise import Runs
from maskwright.schema.sample import Label
from maskwright.schema.spec import FILE_NAME, LabelFile, LabelFormat, LabelSpec

_SETTINGS_BYTES = 64 << 10
_BOX = 4
_VISIBILITIES = (0, 1, 2)
_MARGIN = 0.6
"""How far from its box's centre a key point may lie, as a fraction of the box's size."""
_MAX_LINES = 0.8
_IMAGES_MEASURED = 24
_CLEARLY_SHORTER = 0.85
"""The wrong order tears a shape into stripes, or at the least shears it, and either lengthens its outline."""
_IMAGES_OPENED = 16
_MAX_OVERHANG = 0.05
"""As a fraction of the image's side. People do click a little past the edge."""
_SEPARATORS = " _-."


def are_poses(labels: Iterable[Path], files: list[Path]) -> bool:
    """All lines are equally long, and either the settings have a `kpt_shape` or most lines look like poses."""
    lines = _equally_long_lines(labels)
    if not lines:
        return False
    settings = (path for path in files if path.suffix.lower() in (".yaml", ".yml"))
    if any("\nkpt_shape:" in "\n" + read_start(path, _SETTINGS_BYTES) for path in settings):
        return True
    return sum(map(looks_like_a_pose, lines)) >= _MAX_LINES * len(lines)


def looks_like_a_pose(numbers: np.ndarray) -> bool:
    """A box's centre and size, and then points in that box, each perhaps with a visibility of 0, 1 or 2.

    A small polygon can look like that too, but then its second corner, which stands where the size would, is in the box.
    """
    centre, size, rest = numbers[:2], numbers[2:_BOX], numbers[_BOX:]

    def are_in_the_box(points: np.ndarray) -> bool:
        placed = points[points.any(axis=1)]  # A point that is not seen lies at 0 0.
        return len(placed) > 0 and bool((np.abs(placed - centre) <= _MARGIN * size).all())

    if len(rest) % 3 == 0 and np.isin(rest[2::3], _VISIBILITIES).all():
        return are_in_the_box(rest.reshape(-1, 3)[:, :2])
    if len(rest) % 2 or len(rest) < 4:
        return False
    return are_in_the_box(rest.reshape(-1, 2)) and not are_in_the_box(size[None])


def _equally_long_lines(labels: Iterable[Path]) -> list[np.ndarray]:
    """Without their class. Empty as soon as two differ in length, as polygons soon do."""
    lines: list[np.ndarray] = []
    for path in labels:
        try:
            found = [line.split()[1:] for line in read_text(path).replace(",", ".").split("\n") if line.strip()]
            lines += [np.array(numbers, np.float64) for numbers in found]
        except (FileError, ValueError):  # Reading the file names its fault.
            return []
        if any(len(numbers) != len(lines[0]) for numbers in found):
            return []
    return lines


def order_of_whole_shapes(pairs: dict[Path, Label]) -> Literal["columns", "rows", "unknown"]:
    """The one order that gives whole shapes at the images' size. On square images both do."""
    outline = np.zeros(2)  # For columns, and for rows.
    for path in spread_over([path for path, label in pairs.items() if label.shapes], _IMAGES_MEASURED):
        masks = [shape.data for shape in pairs[path].shapes or ()]
        with suppress(FileError), open_raster(path) as image:  # The scan names the file and the cause.
            if image.height != image.width and all(runs.end <= image.height * image.width for runs in masks):
                outline += [sum(open_pixels(runs, side) for runs in masks) for side in (image.height, image.width)]
    if outline.min() >= _CLEARLY_SHORTER * outline.max():
        return "unknown"
    return "rows" if outline.argmin() else "columns"


def open_pixels(runs: Runs, line_length: int) -> float:
    """How many of a mask's pixels have none of the mask beside them in the next line."""
    order = np.argsort(runs.starts)
    starts, lengths = runs.starts[order], runs.lengths[order]
    totals = np.cumsum(lengths)
    edges = np.stack([starts, starts + lengths], axis=1).ravel()
    covered_at_edges = np.stack([totals - lengths, totals], axis=1).ravel()
    covered = np.interp(edges + line_length, edges, covered_at_edges)
    return runs.area - float((covered[1::2] - covered[::2]).sum())


def warn_of_overhang(pairs: dict[Path, Label]) -> None:
    """Outlines that reach well past the right or lower edge were drawn before the image was shrunk, cut or turned."""
    opened, found = spread_over(list(pairs), _IMAGES_OPENED), {}
    for path in opened:
        outlines = (shape.data["coordinates"] for shape in pairs[path].shapes or () if shape.kind == "pixels")
        right, bottom = np.concatenate([[[0, 0]], *(ring for rings in outlines for ring in rings)]).max(axis=0)
        try:
            with open_raster(path) as image:
                height, width = image.height, image.width
        except FileError:  # The scan names the file and the cause.
            continue
        if max(right / width, bottom / height) > 1 + _MAX_OVERHANG:
            found[path] = (
                f"These outlines reach to {bottom:.0f}x{right:.0f} (height x width), but their image is "
                f"{height}x{width}. If it was resized, cropped or rotated, the labels are wrong. Use the original."
            )
    # One outline may have been dragged over the edge. Those of most images have not.
    report = notes.stop_new_runs if len(found) > max(1, len(opened) / 2) else notes.warn
    for path, message in found.items():
        report("size", message, pairs[path].path, path)


def images_of(files: list[Path], images: list[Path], root: Path) -> dict[Path, list[Path]]:
    """The images that each file fits: by its name or its folder's, or else as the only one that is near."""
    by_stem, by_folder = defaultdict(list), defaultdict(list)
    for image in images:
        by_stem[fold(image.stem)].append(image)
        by_folder[image.parent].append(image)
    fits = {path: _nearest(path, _named_after(path, by_stem)) for path in files}
    zips = [path for path in files if not fits[path] and path.suffix.lower() == ".zip"]
    taken = {image for found in fits.values() for image in found}
    free = [image for image in images if image not in taken]
    for path in files:
        near = by_folder.get(path.parent) or by_folder.get(path.parent.parent) or images
        if not fits[path] and len(near) == 1 and near[0] not in taken:
            fits[path] = near
    return fits | match_names([path for path in zips if not fits[path]], free, root)


def _named_after(path: Path, by_stem: dict[str, list[Path]]) -> list[Path]:
    """`a.zip`, `a.tif.zip`, `RoiSet_a.zip`, `a_cell_3.roi` and `a_rois/3.roi` are all named after `a.tif`."""
    stem, folder = fold(path.stem), fold(path.parent.name)
    is_only_a_position = re.fullmatch(r"\d{4,5}(-\d{4,5}){1,2}(-\d+)?", stem)
    is_loose = path.suffix.lower() == ".roi"
    names = [] if is_only_a_position else [stem, _without_roi_words(stem)]
    starts = [stem[: mark.start()] for mark in re.finditer(f"[{re.escape(_SEPARATORS)}]", stem) if names]
    if not is_loose:  # `a_2.zip` is more likely the set of a lost `a_2.tif` than a second set of `a.tif`.
        starts = [start for start in starts if not stem[len(start) + 1 :][:1].isdigit()]
    folders = [folder, _without_roi_words(folder)]
    in_order = [*folders, *names, *reversed(starts)] if is_loose else [*names, *reversed(starts), *folders]
    return next((by_stem[name] for name in in_order if name in by_stem), [])


def _without_roi_words(name: str) -> str:
    return ROI_WORD.sub("", name).strip(_SEPARATORS)


def _nearest(path: Path, images: list[Path]) -> list[Path]:
    """Those that share the most folders with the file."""
    shared = {image: len(os.path.commonprefix([image.parts[:-1], path.parts[:-1]])) for image in images}
    most = max(shared.values(), default=0)
    return [image for image in images if shared[image] == most]


def read_drawings(
    files: list[Path],
    class_field: str | None = None,
    *,
    gives_way: Callable[[Drawings], bool] = lambda others: others.found,
) -> Drawings:
    """The shapes in `files`. A file that cannot be read becomes an error in the notes.

    Files that come second are read only if, with the drawings of the others, `gives_way` says no.
    """
    image_stems = {fold(path.stem) for path in files if is_raster(path)}
    candidates = (
        Candidate(path, is_named_like_an_image=fold(path.stem) in image_stems)
        for path in files
        if not is_image_file(path)
    )
    drawings = Drawings(ShapeReader())

    def read_claimed(offered: Iterable[Candidate], second: list[Candidate] | None) -> None:
        finders = [_FINDERS.get(name, Finder)(name, files, drawings, class_field) for name in FORMATS]
        for file in offered:
            with faults_reported(file.path):
                finder = next((one for one in finders if one.claims(file)), None)
                if finder and second is not None and FORMATS[finder.name].comes_second(file):
                    second.append(file)
                elif finder:
                    finder.read(file)
        for finder in finders:
            finder.finish()
            warn_of_inexact_shapes(finder.parsed)

    second: list[Candidate] = []
    read_claimed(candidates, second)
    if second and gives_way(drawings):
        _report_giving_way([file.path for file in second], files)
    elif second:
        read_claimed(second, None)
    return drawings


def _report_giving_way(paths: list[Path], files: list[Path]) -> None:
    stems = {path.with_suffix("") for path in paths if path.suffix.lower() == ".shp"}
    parts = [path for path in files if path.suffix.lower() in SHAPEFILE_PARTS and path.with_suffix("") in stems]
    notes.leave_out("label file(s) superseded by the others", *paths, *parts)
    pattern = common_glob([notes.name(path) for path in paths if path.suffix == paths[0].suffix])
    message = f"These labels are not used, since the folder has others. To use them instead, pass --masks '{pattern}'."
    notes.warn("unused-labels", message, *paths)


def holds_drawings(files: list[Path]) -> bool:
    """Whether any file holds shapes. This asks nothing about their classes."""
    with notes.collecting():
        return read_drawings(files, FILE_NAME).found


@dataclass
class Finder:
    """Collects the files of one format in a folder. A format with rules over all of its files has a subclass."""

    name: str
    files: list[Path]
    """All of the folder's."""
    drawings: Drawings
    class_field: str | None
    """What `--class-field` names."""
    parsed: list[ShapeFile] = field(default_factory=list)

    @property
    def settings(self) -> LabelFormat:
        return LabelFormat(self.name)

    def claims(self, file: Candidate) -> bool:
        return FORMATS[self.name].claims(file)

    def read(self, file: Candidate) -> None:
        self.parsed.append(self.drawings.reader.file(file, self.settings))

    def finish(self) -> None:
        """Add the labels to `drawings`. The class field is chosen over all files, as each may hold only one class."""
        labelled = [file for file in self.parsed if file.regions or file.images is None]
        settings = self.with_class_field(own_tables(labelled, Path())) if FORMATS[self.name].tables else self.settings
        for file in labelled:
            self.drawings.add(file, settings)

    def with_class_field(self, tables: Sequence[Table], usual: Sequence[str] = USUAL) -> LabelFormat:
        return replace(self.settings, class_field=choose_class_field(tables, self.class_field, usual))


@dataclass
class _Coco(Finder):
    poses: list[ShapeFile] = field(default_factory=list)

    def read(self, file: Candidate) -> None:
        annotations = file.json["annotations"]
        if coco.has_outlines(file.json):
            super().read(file)
            self.poses += self.parsed[-1:] if coco.is_pose(file.json["categories"]) else []
        elif any("segments_info" in annotation for annotation in annotations):
            return  # The panoptic form is described with the other formats that are not read.
        elif any("bbox" in annotation for annotation in annotations):
            message = (
                "This COCO file contains only boxes, which do not outline objects. Export polygons or masks to use it."
            )
            notes.warn("unsupported", message, file.path)
            notes.leave_out("COCO file(s) of boxes alone", file.path)
        else:
            notes.leave_out("COCO file(s) without shapes", file.path)

    def finish(self) -> None:
        """`person_keypoints.json` repeats some outlines of `instances.json`, so it counts only where it is alone."""
        for file in self.poses if len(self.poses) < len(self.parsed) else ():
            self.parsed.remove(file)
            notes.assume(f"{notes.name(file.path)} contains key points, so the other annotations are used.")
            notes.leave_out("COCO file(s) of key points", file.path)
        for file in self.parsed:
            self.drawings.add(file, self.settings)


@dataclass
class _Yolo(Finder):
    """Nothing in a YOLO file names the format, so it is known by all of the folder's text files together."""

    def __post_init__(self) -> None:
        self._with_shapes = dict.fromkeys(
            path for path in self.files if not is_image_file(path) and yolo.YOLO.claims(Candidate(path))
        )
        self._folder_names = {path.parent.name for path in self._with_shapes}
        self._has_polygons = any(map(yolo.may_hold_a_polygon, self._with_shapes))
        self._are_poses = self._has_polygons and are_poses(self._with_shapes, self.files)
        self._has_images = any(map(is_raster, self.files))

    def claims(self, file: Candidate) -> bool:
        if file.suffix != ".txt" or not self._has_polygons or self._are_poses:
            return False
        return file.path in self._with_shapes or self._stands_among_labels(file)

    def _stands_among_labels(self, file: Candidate) -> bool:
        """An empty `labels/b.txt` is the label of `b.png` if `labels/a.txt` holds shapes. `labels/notes.txt` is not."""
        if file.path.parent.name not in self._folder_names:
            return False
        if self._has_images:
            return file.is_named_like_an_image
        return file.path.stat().st_size == 0  # --masks chose these files, so there are no images to compare with.

    def finish(self) -> None:
        super().finish()
        if self._with_shapes and not self._has_polygons:
            message = "These YOLO files contain only boxes. Export polygons to use them."
            notes.warn("unsupported", message, *self._with_shapes)
            notes.leave_out("YOLO file(s) of boxes alone", *self._with_shapes)
        if self._are_poses:
            message = (
                "These YOLO pose files contain boxes and key points, and no outlines. Export polygons to use them."
            )
            notes.error("unsupported", message, *self._with_shapes)
            notes.leave_out("YOLO pose file(s)", *self._with_shapes)


class _Vectors(Finder):
    def read(self, file: Candidate) -> None:
        if file.suffix == ".zip" and self._is_unpacked(file.path):
            notes.leave_out("archive(s) whose shapefiles are also here unpacked", file.path)
        elif file.suffix in (".shp", ".gpkg") and self._has_a_mask(file.path.with_suffix("")):
            suffix = file.path.suffix
            notes.assume(
                f"A {suffix} file is not used, since a mask has its name. To use it, pass --masks '*{suffix}'."
            )
            parts = vectors.companion_files(file.path)
            notes.leave_out("vector file(s) with the same labels as a mask", file.path, *parts)
        else:
            super().read(file)

    def _is_unpacked(self, archive: Path) -> bool:
        here = {fold(path.name) for path in self.files if path.suffix.lower() == ".shp"}
        return all(fold(name.name) in here for name in vectors.zipped_shapefiles(archive))

    def _has_a_mask(self, stem: Path) -> bool:
        """The mask `plots.tif` was made from `plots.shp`, and also says which pixels have no label."""
        return stem in self._namesakes and appearance_of_files(self._namesakes[stem]) == "mask"

    @cached_property
    def _namesakes(self) -> dict[Path, list[Path]]:
        """Rasters by stem. If every one has a vector file of its name, they are the images, however flat they look."""
        by_stem = defaultdict(list)
        for path in filter(is_raster, self.files):
            by_stem[path.with_suffix("")].append(path)
        stems = {path.with_suffix("") for path in self.files if path.suffix.lower() in (".shp", ".gpkg")}
        return {} if stems.issuperset(by_stem) else by_stem

    def finish(self) -> None:
        self.parsed = [file for file in self.parsed if file.tables]
        super().finish()
        if any(file.regions for file in self.parsed):
            notes.assume("Small features are drawn over large ones.")


@dataclass
class _Via(Finder):
    contents: dict[Path, via.Regions] = field(default_factory=dict)

    def read(self, file: Candidate) -> None:
        super().read(file)
        if self.parsed[-1].regions:
            self.contents[file.path] = via.regions_by_image(file)

    def finish(self) -> None:
        kept = self._without_copies()
        files = sorted((file for file in self.parsed if file.path in kept), key=lambda file: str(file.path))
        if not files:
            return
        notes.assume("VIA regions are filled, small over large.")
        tables = own_tables(files, Path())
        if _fill_one_attribute_each(tables):
            tables = via.with_filled_attribute(files, Path())
        settings = self.with_class_field(tables, (*USUAL, *_only_attribute(tables)))
        for file in files:
            self.drawings.add(file, settings)
            untouched = len(self.contents[file.path]) - len(file.images or ())
            if untouched:
                images = count(untouched, "image")
                notes.assume(f"{notes.name(file.path)} lists {images} with no region, taken as not yet labelled.")
        self.drawings.last_steps.append(self._check_sizes)

    def _without_copies(self) -> list[Path]:
        """People keep a project beside its JSON and its CSV. The one whose name other folders share is kept."""
        uses = Counter(path.name for path in self.contents)
        kept: list[Path] = []
        for path in sorted(self.contents, key=lambda path: (-uses[path.name], path.suffix.lower() != ".json")):
            if any(other.parent == path.parent and self.contents[other] == self.contents[path] for other in kept):
                notes.leave_out("VIA file(s) with the same regions as another", path)
            else:
                kept.append(path)
        return kept

    def _check_sizes(self, pairing: Pairing) -> None:
        pairs = {image: label for path in self.contents for image, label in pairing.labels_from(path).items()}
        warn_of_overhang(pairs)


def _fill_one_attribute_each(tables: list[Table]) -> bool:
    """With `cat: yes` on some regions and `dog: yes` on the others, the attribute's name may be the class."""
    columns = {column for table in tables for column in table.columns}
    return len(columns) > 1 and all(len(row) <= 1 for table in tables for row in table.rows)


def _only_attribute(tables: list[Table]) -> list[str]:
    """People make VIA's attributes for the purpose, so a lone one is the class, unless it only numbers the regions."""
    columns = {column for table in tables for column in table.columns}
    if len(columns) != 1:
        return []
    (column,) = columns
    values = [table.values(column) for table in tables]
    is_one_name = len({value for found in values for value in found}) == 1
    is_on_all = all(row for table in tables for row in table.rows)
    return [column] if (is_one_name and is_on_all) or could_be_classes(column, values) else []


class _ImageJ(Finder):
    def finish(self) -> None:
        if any(file.regions for file in self.parsed):
            self.drawings.last_steps.append(self._pair)

    def _pair(self, pairing: Pairing) -> None:
        sets = []
        for image, files in self._sets(pairing):
            if imagej.are_on_one_plane(files):
                sets.append((image, files))
            else:
                paths = (file.path for file in files)
                notes.error("unsupported", f"These outlines {imagej.ON_SEVERAL_SLICES}", *paths)
        tables = [table for image, files in sets for table in imagej.outline_table(files, image)]
        settings = self.with_class_field(tables, ["kind"] if kinds_are_classes(tables) else [])
        pairs = {}
        for image, files in sets:
            spec = LabelSpec(settings, tuple(LabelFile(file.path) for file in files))
            pairs[image] = self.drawings.reader.label(spec, image)
            pairing.candidates.setdefault(image, []).append(pairs[image])
        if pairs:
            notes.assume("ImageJ outlines are filled, small over large.")
        warn_of_overhang(pairs)

    def _sets(self, pairing: Pairing) -> list[tuple[Path, list[ShapeFile]]]:
        """Each image with the files of one label: a zip, or all of its loose outlines."""
        files = {file.path: file for file in self.parsed if file.regions}
        sets = []
        loose = defaultdict(list)
        orphans = []
        for path, images in images_of(list(files), pairing.images, notes.root()).items():
            if len(images) > 1:
                notes.error("duplicate", "These outlines match several images. Name them after one.", path, *images)
            elif not images:
                orphans.append(path)
            elif path.suffix.lower() == ".zip":
                sets.append((images[0], [files[path]]))
            else:
                loose[images[0]].append(files[path])
        if pairing.chosen:
            notes.leave_out("outline(s) of no chosen image", *orphans)
        elif orphans:
            message = (
                "These outlines match no image. Name them after it, or put each image in a folder with its outlines."
            )
            notes.error("unpaired", message, *orphans)
        return [*sets, *loose.items()]


def kinds_are_classes(tables: list[Table]) -> bool:
    """Every outline is named with a word, one image has several words, and each image shares a word with another."""
    if not all(row["kind"] for table in tables for row in table.rows):
        return False
    kinds = [set(table.values("kind")) for table in tables]
    uses = Counter(kind for found in kinds for kind in found)
    recur = len(tables) == 1 or all(any(uses[kind] > 1 for kind in found) for found in kinds)
    return recur and any(len(found) > 1 for found in kinds)


@dataclass
class _RunLengths(Finder):
    found: dict[Path, LabelFormat] = field(default_factory=dict)

    def read(self, file: Candidate) -> None:
        if "submission" in file.path.stem.lower():
            notes.leave_out("submission(s), with predictions and not labels", file.path)
            return
        records = read_records(file, run_lengths.RUN_COLUMNS)
        column = run_lengths.run_column(records)
        if column is None:
            notes.leave_out("table(s) with no run in the column of run lengths", file.path)
            return
        rows = [run_lengths.numbers_in(row, column) for row in records.rows]
        order = run_lengths.STATED_ORDERS.get(plain(column), "columns")
        settings = replace(self.settings, run_column=column, run_starts=_run_starts(rows), run_order=order)
        self.parsed.append(self.drawings.reader.file(file, settings))
        self.found[file.path] = settings
        name = notes.name(file.path)
        if settings.run_starts == "gaps":
            notes.assume(f"In {name}, each run's start is counted from the end of the run before it.")
        else:
            notes.assume(
                f"The runs in {name} count pixels from {settings.run_starts}. Small masks are drawn over large ones."
            )

    def finish(self) -> None:
        class_field = self.with_class_field(own_tables(self.parsed, Path())).class_field
        for file in self.parsed:
            settings = replace(self.found[file.path], class_field=class_field)
            self.drawings.add(file, settings)
            self.drawings.last_steps.append(partial(self._settle_order, file.path, settings))

    def _settle_order(self, path: Path, settings: LabelFormat, pairing: Pairing) -> None:
        pairs = pairing.labels_from(path)
        if not pairs:
            return
        is_stated = plain(settings.run_column) in run_lengths.STATED_ORDERS
        order = settings.run_order if is_stated else order_of_whole_shapes(pairs)
        if order == "unknown":
            notes.error(
                "order",
                f"The runs in {notes.name(path)} may go down the columns, as is usual, or along the rows, which "
                "mirrors the labels along the diagonal. Call their column `rle_by_columns` or `rle_by_rows`, or set "
                "`run_order` in the file that `check --write-spec` writes. `check --report` shows them down the columns.",
            )
        else:
            direction = "down the columns" if order == "columns" else "along the rows"
            reason = "its header says" if is_stated else "only that gives whole shapes at the images' size"
            notes.assume(f"The runs in {notes.name(path)} go {direction}, as {reason}.")
        for image, label in pairs.items():
            assert label.spec is not None
            settled = self.drawings.reader.label(replace(label.spec, format=replace(settings, run_order=order)))
            pairing.candidates[image] = [*(rival for rival in pairing.candidates[image] if rival is not label), settled]


def _run_starts(rows: list[np.ndarray]) -> Literal["0", "1", "gaps"]:
    if run_lengths.are_gaps(rows):
        return "gaps"
    return "0" if any((numbers[::2] == 0).any() for numbers in rows) else "1"


_FINDERS: dict[str, type[Finder]] = {
    "coco": _Coco,
    "yolo": _Yolo,
    "vectors": _Vectors,
    "via": _Via,
    "imagej": _ImageJ,
    "run-lengths": _RunLengths,
}
