"""Which files of a folder hold shapes, and the settings that they are read with."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from maskwright.datasets.layout.globs import common_glob
from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.layout.looks import look_of_files
from maskwright.datasets.shapes import coco, imagej, run_table, vectors, via, yolo
from maskwright.datasets.shapes.base import Candidate, ShapeFile, own_tables, warn_of_inexact_shapes
from maskwright.datasets.shapes.columns import FILE_NAME, USUAL, choose_class_field, could_be_classes
from maskwright.datasets.shapes.drawings import Drawings, Pairing
from maskwright.datasets.shapes.fields import Table, plain
from maskwright.datasets.shapes.formats import FORMATS, ShapeReader, faults_reported
from maskwright.datasets.shapes.imagej_pairing import images_of
from maskwright.datasets.shapes.ogr import SHAPEFILE_PARTS
from maskwright.datasets.shapes.overhang import warn_of_overhang
from maskwright.datasets.shapes.run_order import order_of_whole_shapes
from maskwright.datasets.shapes.tables import read_records
from maskwright.datasets.shapes.yolo_pose import are_poses
from maskwright.datasets.text import fold
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.spec import LabelFile, LabelFormat, LabelSpec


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
    drawings = Drawings(ShapeReader(notes))

    def read_claimed(offered: Iterable[Candidate], second: list[Candidate] | None) -> None:
        finders = [_FINDERS.get(name, Finder)(name, files, drawings, notes, class_field) for name in FORMATS]
        for file in offered:
            with faults_reported(file.path, notes):
                finder = next((one for one in finders if one.claims(file)), None)
                if finder and second is not None and FORMATS[finder.name].comes_second(file):
                    second.append(file)
                elif finder:
                    finder.read(file)
        for finder in finders:
            finder.finish()
            warn_of_inexact_shapes(finder.parsed, notes)

    second: list[Candidate] = []
    read_claimed(candidates, second)
    if second and gives_way(drawings):
        _report_giving_way([file.path for file in second], files, notes)
    elif second:
        read_claimed(second, None)
    return drawings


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


@dataclass
class Finder:
    """Collects the files of one format in a folder. A format with rules over all of its files has a subclass."""

    name: str
    files: list[Path]
    """All of the folder's."""
    drawings: Drawings
    notes: Notes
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
        return replace(self.settings, class_field=choose_class_field(tables, self.class_field, self.notes, usual))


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
                "This COCO file holds only boxes, which do not outline objects. Export polygons or masks to use it."
            )
            self.notes.warn("unsupported", message, file.path)
            self.notes.leave_out("COCO file(s) of boxes alone", file.path)
        else:
            self.notes.leave_out("COCO file(s) without shapes", file.path)

    def finish(self) -> None:
        """`person_keypoints.json` repeats some outlines of `instances.json`, so it counts only where it is alone."""
        for file in self.poses if len(self.poses) < len(self.parsed) else ():
            self.parsed.remove(file)
            self.notes.assume(f"{self.notes.name(file.path)} holds key points, and gives way to the other annotations.")
            self.notes.leave_out("COCO file(s) of key points", file.path)
        for file in self.parsed:
            self.drawings.add(file, self.settings)


@dataclass
class _Yolo(Finder):
    """Nothing in a YOLO file names the format, so it is known by all of the folder's text files together."""

    def __post_init__(self) -> None:
        self._with_shapes = dict.fromkeys(path for path in self.files if yolo.YOLO.claims(Candidate(path)))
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
            message = "These YOLO files hold only boxes. Export polygons to use them."
            self.notes.warn("unsupported", message, *self._with_shapes)
            self.notes.leave_out("YOLO file(s) of boxes alone", *self._with_shapes)
        if self._are_poses:
            message = "These YOLO pose files hold boxes and key points, and no outlines. Export polygons to use them."
            self.notes.error("unsupported", message, *self._with_shapes)
            self.notes.leave_out("YOLO pose file(s)", *self._with_shapes)


class _Vectors(Finder):
    def read(self, file: Candidate) -> None:
        if file.suffix == ".zip" and self._is_unpacked(file.path):
            self.notes.leave_out("archive(s) whose shapefiles are also here unpacked", file.path)
        elif file.suffix in (".shp", ".gpkg") and self._has_a_mask(file.path):
            suffix = file.path.suffix
            self.notes.assume(
                f"A {suffix} file gives way to the mask of its name. To use it, pass --masks '*{suffix}'."
            )
            parts = vectors.companion_files(file.path)
            self.notes.leave_out("vector file(s) with the same labels as a mask", file.path, *parts)
        else:
            super().read(file)

    def _is_unpacked(self, archive: Path) -> bool:
        here = {fold(path.name) for path in self.files if path.suffix.lower() == ".shp"}
        return all(fold(name.name) in here for name in vectors.zipped_shapefiles(archive))

    def _has_a_mask(self, path: Path) -> bool:
        """The mask `plots.tif` was made from `plots.shp`, and also says which pixels have no label."""
        masks = self._rasters_by_stem.get(path.with_suffix(""), [])
        return bool(masks) and self._has_other_rasters and look_of_files(masks) == "mask"

    @cached_property
    def _rasters_by_stem(self) -> dict[Path, list[Path]]:
        by_stem = defaultdict(list)
        for path in filter(is_raster, self.files):
            by_stem[path.with_suffix("")].append(path)
        return by_stem

    @cached_property
    def _has_other_rasters(self) -> bool:
        """If every raster has a vector file of its name, they are the images, however flat they look."""
        stems = {path.with_suffix("") for path in self.files if path.suffix.lower() in (".shp", ".gpkg")}
        return not stems.issuperset(self._rasters_by_stem)

    def finish(self) -> None:
        self.parsed = [file for file in self.parsed if file.tables]
        super().finish()
        if any(file.regions for file in self.parsed):
            self.notes.assume("Small features are drawn over large ones.")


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
        self.notes.assume("VIA regions are filled, small over large.")
        tables = own_tables(files, Path())
        if _fill_one_attribute_each(tables):
            tables = via.with_filled_attribute(files, Path())
        settings = self.with_class_field(tables, (*USUAL, *_only_attribute(tables)))
        for file in files:
            self.drawings.add(file, settings)
            untouched = len(self.contents[file.path]) - len(file.images or ())
            if untouched:
                images = count(untouched, "image")
                self.notes.assume(
                    f"{self.notes.name(file.path)} lists {images} with no region, taken as not yet labelled."
                )
        self.drawings.last_steps.append(self._check_sizes)

    def _without_copies(self) -> list[Path]:
        """People keep a project beside its JSON and its CSV. The one whose name other folders share is kept."""
        uses = Counter(path.name for path in self.contents)
        kept: list[Path] = []
        for path in sorted(self.contents, key=lambda path: (-uses[path.name], path.suffix.lower() != ".json")):
            if any(other.parent == path.parent and self.contents[other] == self.contents[path] for other in kept):
                self.notes.leave_out("VIA file(s) with the same regions as another", path)
            else:
                kept.append(path)
        return kept

    def _check_sizes(self, pairing: Pairing) -> None:
        pairs = {image: label for path in self.contents for image, label in pairing.labels_from(path).items()}
        warn_of_overhang(pairs, self.notes)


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
                self.notes.error("unsupported", f"These outlines {imagej.ON_SEVERAL_SLICES}", *paths)
        tables = [table for image, files in sets for table in imagej.outline_table(files, image)]
        settings = self.with_class_field(tables, ["kind"] if kinds_are_classes(tables) else [])
        pairs = {}
        for image, files in sets:
            spec = LabelSpec(settings, tuple(LabelFile(file.path) for file in files))
            pairs[image] = self.drawings.reader.label(spec, image)
            pairing.candidates.setdefault(image, []).append(pairs[image])
        if pairs:
            self.notes.assume("ImageJ outlines are filled, small over large.")
        warn_of_overhang(pairs, self.notes)

    def _sets(self, pairing: Pairing) -> list[tuple[Path, list[ShapeFile]]]:
        """Each image with the files of one label: a zip, or all of its loose outlines."""
        files = {file.path: file for file in self.parsed if file.regions}
        sets = []
        loose = defaultdict(list)
        orphans = []
        for path, images in images_of(list(files), pairing.images, self.notes.root).items():
            if len(images) > 1:
                self.notes.error("duplicate", "These outlines fit several images. Name them after one.", path, *images)
            elif not images:
                orphans.append(path)
            elif path.suffix.lower() == ".zip":
                sets.append((images[0], [files[path]]))
            else:
                loose[images[0]].append(files[path])
        if pairing.chosen:
            self.notes.leave_out("outline(s) of no chosen image", *orphans)
        elif orphans:
            message = (
                "These outlines fit no image. Name them after it, or put each image in a folder with its outlines."
            )
            self.notes.error("unpaired", message, *orphans)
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
            self.notes.leave_out("submission(s), with predictions and not labels", file.path)
            return
        records = read_records(file, run_table.RUN_COLUMNS)
        column = run_table.run_column(records)
        if column is None:
            self.notes.leave_out("table(s) with no run in the column of run lengths", file.path)
            return
        rows = [run_table.numbers_in(row, column) for row in records.rows]
        order = run_table.STATED_ORDERS.get(plain(column), "columns")
        settings = replace(self.settings, run_column=column, run_starts=_run_starts(rows), run_order=order)
        self.parsed.append(self.drawings.reader.file(file, settings))
        self.found[file.path] = settings
        name = self.notes.name(file.path)
        if settings.run_starts == "gaps":
            self.notes.assume(f"In {name}, each run's start is counted from the end of the run before it.")
        else:
            self.notes.assume(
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
        is_stated = plain(settings.run_column) in run_table.STATED_ORDERS
        order = settings.run_order if is_stated else order_of_whole_shapes(pairs)
        if order == "unknown":
            self.notes.error(
                "order",
                f"The runs in {self.notes.name(path)} may go down the columns, as is usual, or along the rows, which "
                "mirrors the labels along the diagonal. Call their column `rle_by_columns` or `rle_by_rows`, or set "
                "`run_order` in the file that `check --write-spec` writes. `check --report` shows them down the columns.",
            )
        else:
            direction = "down the columns" if order == "columns" else "along the rows"
            reason = "its header says" if is_stated else "only that gives whole shapes at the images' size"
            self.notes.assume(f"The runs in {self.notes.name(path)} go {direction}, as {reason}.")
        for image, label in pairs.items():
            assert label.spec is not None
            settled = self.drawings.reader.label(replace(label.spec, format=replace(settings, run_order=order)))
            pairing.candidates[image] = [*(rival for rival in pairing.candidates[image] if rival is not label), settled]


def _run_starts(rows: list[np.ndarray]) -> Literal["0", "1", "gaps"]:
    if run_table.are_gaps(rows):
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
