"""The folder of `predict --out`: which outputs there are, where each image's go, which are stale, and the tables.

A table such as `counts.csv` covers every mask in its folder. So each image's measurements are kept in a hidden file,
and the image itself is not needed again.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from maskwright.errors import FileError, MaskwrightError, NewerFormat, count, some
from maskwright.inference.annotation_formats import (
    CocoOutput,
    CvatOutput,
    ImageJOutput,
    LabelMeOutput,
    LabelStudioOutput,
    SlicerOutput,
)
from maskwright.inference.measurements import GIVEN
from maskwright.inference.outputs import (
    AreaOutput,
    ConfidenceOutput,
    CountTable,
    FileOutput,
    Files,
    JointOutput,
    MaskOutput,
    NumberedOutput,
    ObjectOverlayOutput,
    ObjectPolygonOutput,
    ObjectTable,
    Output,
    OverlayOutput,
    PolygonOutput,
)
from maskwright.inference.summary_tables import ImageTable
from maskwright.io.ledger import Ledger, Origin, WrittenMask
from maskwright.io.opening import SLIDE_SUFFIXES, is_series
from maskwright.io.output_names import class_folders
from maskwright.io.raster import PixelSize
from maskwright.io.writing import atomic_raster
from maskwright.schema.classes import Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.record import Record
from maskwright.schema.sample import Sources
from maskwright.schema.volume import Spacing, voxel_spacing
from maskwright.support.console import say
from maskwright.support.files import (
    DERIVED,
    atomic,
    below_common_folder,
    mark_derived,
    remove_leftovers,
    suffix_of,
    with_suffix,
)

_FOR_TOOLS: tuple[type[Output], ...] = (
    CocoOutput,
    LabelMeOutput,
    CvatOutput,
    LabelStudioOutput,
    ImageJOutput,
    SlicerOutput,
)
FORMATS = tuple(output.name for output in _FOR_TOOLS)
"""Of --format."""
OUTPUTS: dict[type[Output], str] = {
    MaskOutput: "mask",
    ConfidenceOutput: "confidence",
    OverlayOutput: "overlays",
    PolygonOutput: "polygons",
    AreaOutput: "areas",
    NumberedOutput: "objects",
    ObjectTable: "objects",
    CountTable: "objects",
    ImageTable: "summary",
    **{output: output.name for output in _FOR_TOOLS},
}
"""Each with its flag."""
OF_OBJECTS: dict[type[Output], type[FileOutput]] = {
    OverlayOutput: ObjectOverlayOutput,
    PolygonOutput: ObjectPolygonOutput,
}
"""What stands in for these when objects are asked for."""


@dataclass
class Job:
    """One input image, and what became of it."""

    sources: Sources
    relative: Path
    """Its outputs get this path, with their own suffixes."""
    pixel_size: PixelSize | None = None
    """From `--spacing`, for a 2-D image."""
    mask: Path = Path()
    """The tables know it by this path, even if classes overlap and no file has it."""
    masks: Files = field(default_factory=lambda: Files(None))
    origin: Origin = field(default_factory=Origin)
    stale: dict[type[FileOutput], Files] = field(default_factory=dict)
    """The files that have to be written."""
    needed: list[type[Output]] = field(default_factory=list)
    """Those files, and the tables that have to measure it."""
    measurements: dict[type[JointOutput], Any] = field(default_factory=dict)
    error: str = ""
    is_unfamiliar: bool = False
    is_slide: bool = False
    area: float = 1
    """About how many pixels are predicted, once the first are."""
    is_earlier: bool = False
    """An earlier call wrote its mask, and this one only measures it for the tables."""

    @property
    def path(self) -> Path:
        return self.sources.path

    @property
    def name(self) -> Path:
        """`relative` without its suffix."""
        return self.relative if is_series(self.sources.images[0]) else with_suffix(self.relative, "")

    def file_name(self, suffix: str) -> str:
        return str(self.name).removesuffix(".ome" if suffix.startswith(".ome.") else "") + suffix


def spacing_for(config: ModelConfig, sides: tuple[float, ...]) -> tuple[Spacing | None, PixelSize | None]:
    """`--spacing` as the size of a voxel, or else of a pixel."""
    if config.model.volume:
        return voxel_spacing(sides or None), None
    if len(sides) == 3:
        raise MaskwrightError(
            "--spacing has a voxel's three sides, and this model trained on 2-D images. Give one or two."
        )
    return None, PixelSize(sides[0], sides[-1], GIVEN) if sides else None


def plan_jobs(found: Sequence[Job], sources: Sequence[Path], out: Path) -> list[Job]:
    """Of the images found in `sources`: each once, without earlier outputs, and each with a name of its own."""
    unique: dict[Path, Job] = {}
    for job in _without_earlier_outputs(found, out):
        unique.setdefault(job.path.absolute(), job)
    jobs = list(unique.values())
    if not jobs:
        raise MaskwrightError(
            f"There is no image in {some(sources) or 'the inputs'}. Name image files or folders of them."
        )
    if len(sources) > 1 and _name_clashes(jobs):
        jobs = _named_from_common_folder(jobs)
    clashes = _name_clashes(jobs)
    if clashes:
        raise MaskwrightError(
            f"These images would get the same mask: {some(clashes)}. Rename them, or predict them separately."
        )
    return jobs


def _without_earlier_outputs(jobs: Sequence[Job], out: Path) -> list[Job]:
    """An input folder may hold this call's `out`, or an earlier call's."""
    ledger_of = cache(Ledger)

    def is_output(job: Job) -> bool:
        folders_in_source = job.path.parents[: len(job.relative.parts)]
        return any(ledger_of(folder).lists(job.path) for folder in (out, *folders_in_source))

    kept = [job for job in jobs if not is_output(job)]
    if len(kept) < len(jobs):
        say(f"Left out {count(len(jobs) - len(kept), 'file')} that `predict` itself wrote.")
    return kept


def _name_clashes(jobs: Sequence[Job]) -> list[Path]:
    """Images whose names differ only in suffix or case, such as `1.jpg` and `1.png`."""
    by_name = defaultdict(list)
    for job in jobs:
        by_name[str(job.name).casefold()].append(job.path)
        if job.path.suffix.lower() in SLIDE_SUFFIXES:  # As the mask of `NAME.ome.tif` is called.
            by_name[f"{job.name}.ome".casefold()].append(job.path)
    return [path for paths in by_name.values() if len(paths) > 1 for path in paths]


def _named_from_common_folder(jobs: Sequence[Job]) -> list[Job]:
    """`a/1.png` and `b/1.png`, given apart, keep their folders."""
    names = below_common_folder([Path(os.path.abspath(job.path)) for job in jobs])
    return [replace(job, relative=name) for job, name in zip(jobs, names, strict=True)]


class _Measured(Record):
    image: str
    """As the table names it."""
    origin: Origin
    pixel_size: PixelSize | None
    measurement: Any


class _Kept(Record):
    masks: dict[str, _Measured] = {}
    """By each mask's path in the folder. One that is moved away stays here, in case it comes back."""


class Table:
    def __init__(self, kind: type[JointOutput], folder: Path, ledger: Ledger, *, is_asked: bool) -> None:
        """One that is not asked for is there already, and is kept up to date."""
        self.kind, self.is_asked = kind, is_asked
        self.path = folder / kind.relative_path()
        self._ledger, self._file = ledger, folder / f".maskwright-table-{kind.name}.json"
        kept = _load(self._file)
        self._masks, self._had_measurements = dict(kept.masks) if kept else {}, kept is not None

    def pixel_size_for(self, job: Job) -> PixelSize | None:
        """The `--spacing` that an earlier call measured this image with, unless this call asks for the table anew."""
        kept = self._masks.get(self._ledger.name_of(job.mask))
        return kept.pixel_size if kept and not self.is_asked else None

    def kept_for(self, job: Job) -> Any:
        """An earlier call's measurement of this job's image, if it still holds."""
        kept = self._masks.get(self._ledger.name_of(job.mask))
        if kept is None or not kept.origin.gives_same_output(job.origin):
            return None
        return kept.measurement if kept.pixel_size == job.pixel_size or not self.is_asked else None

    def covers(self, name: str, mask: WrittenMask) -> bool:
        return name in self._masks and any(map(self._masks[name].origin.gives_same_output, mask.origins))

    def write(
        self,
        jobs: Sequence[Job],
        config: ModelConfig,
        masks: Mapping[str, WrittenMask],
        joined: "Table | None",
        *,
        overwrite: bool,
    ) -> None:
        for job in jobs:
            if self.kind in job.needed and self.kind in job.measurements:
                self._masks[self._ledger.name_of(job.mask)] = _Measured(
                    image=job.relative.as_posix(),
                    origin=job.origin,
                    pixel_size=job.pixel_size,
                    measurement=job.measurements[self.kind],
                )
        lacking = [name for name, mask in masks.items() if not self.covers(name, mask)]
        if lacking and self.path.exists() and not self._had_measurements and not overwrite:
            raise FileError(  # The table itself is then the only record of those masks.
                self.path,
                f"would lose the rows of {some(lacking)}, so it is left as it was. "
                "Predict their images too, choose another --out, or pass --overwrite.",
            )
        rows = {name: one for name, one in self._masks.items() if name in masks and self.covers(name, masks[name])}
        _Kept(masks=self._masks).save(self._file)
        for name, one in rows.items():
            if joined and joined.covers(name, masks[name]):
                rows[name] = one.replace(
                    measurement=one.measurement | {joined.kind.name: joined._masks[name].measurement}
                )
        failed = [job.relative.as_posix() for job in jobs if job.error and not job.is_earlier and self.kind.of_failure]
        self._write_files(rows, failed, config, overwrite=overwrite and self.is_asked)

        if lacking:
            self._warn(f"lacks {count(len(lacking), 'mask')}. Predict their images again: {some(lacking)}")
        if gone := [name for name in self._masks if name not in masks]:
            self._warn(f"leaves out {count(len(gone), 'mask')} that the folder no longer has: {some(gone)}")
        if self.kind is ObjectTable and len({one.pixel_size is None for one in rows.values()}) > 1:
            self._warn("has images with and without --spacing. Check its column `unit`.")

    def _write_files(
        self, rows: Mapping[str, _Measured], failed: Sequence[str], config: ModelConfig, *, overwrite: bool
    ) -> None:
        if self.kind.in_subfolder:
            mark_derived(self.path.parent)
        measured: dict[str, Any] = {}
        for name, one in rows.items():  # Two calls can bring images of one name, if their masks' formats differ.
            measured[f"{one.image} ({name})" if one.image in measured else one.image] = one.measurement
        measured |= dict.fromkeys(failed, self.kind.of_failure)
        writers = {self.path.name: lambda path: self.kind.write(path, measured, config)}
        for name, write in (self.kind.companions(measured, config) | writers).items():
            target = self.path.with_name(name)
            if name in writers or overwrite or not target.exists() or self._ledger.origins(target):
                with atomic(target, durable=False) as temporary:
                    write(temporary)
                    self._ledger.add(target, Origin(), temporary)

    def _warn(self, text: str) -> None:
        say(f"  warning: {self.path} {text}")


def _load(path: Path) -> _Kept | None:
    """None if the file is missing or damaged, and the images must be measured again."""
    try:
        return _Kept.load(path)
    except NewerFormat:
        raise
    except FileError:
        return None


def earlier_jobs(
    tables: Sequence[Table], ledger: Ledger, jobs: Sequence[Job], identity: str, spacing: Spacing | None
) -> list[Job]:
    """For the folder's other masks that a table lacks: their images, where those are still there and this model made them."""
    named = {job.name for job in jobs}
    found, edited = [], []
    for name, mask in ledger.masks().items() if tables else ():
        stem = name.removesuffix(suffix_of(Path(name)))
        if name.endswith(".ome.tif") and not mask.origins[-1].path.lower().endswith((".ome.tif", ".ome.tiff")):
            stem = stem.removesuffix(".ome")  # It came with the mask of a slide.
        if Path(stem) in named:
            continue
        origin = next((one for one in mask.origins if one.has_model(identity) and Path(one.path).exists()), None)
        if mask.is_edited:
            edited.append(name)
        elif origin and not all(table.covers(name, mask) for table in tables):
            image = Path(origin.path)
            relative = Path(stem + ("" if is_series(image) else suffix_of(image)))
            found.append(Job(Sources((image,), spacing=spacing), relative, origin=origin, is_earlier=True))
    if edited:
        say(
            f"  warning: the tables describe these masks as they were predicted, not as they were edited: {some(edited)}"
        )
    if found:
        say(f"Measuring {count(len(found), 'earlier mask')} too, so that the tables cover the folder.")
    return found


def outputs_named(**flags: bool) -> list[type[Output]]:
    """The outputs whose flags are set."""
    asked = [output for output, flag in OUTPUTS.items() if flags.get(flag)]
    return [OF_OBJECTS.get(output, output) for output in asked] if flags.get("objects") else asked


class OutputFolder:
    def __init__(
        self,
        path: Path,
        outputs: Sequence[type[Output]],
        jobs: Sequence[Job],
        classes: Classes,
        *,
        rank: int,
        overwrite: bool,
    ) -> None:
        """`outputs` are those that were asked for, and `jobs` are those of all processes."""
        self.path, self._classes = path, classes
        self.ledger = Ledger(path, rank)
        self.tables = [
            Table(kind, path, self.ledger, is_asked=kind in outputs)
            for kind in OUTPUTS
            if issubclass(kind, JointOutput) and (kind in outputs or self.ledger.origins(path / kind.relative_path()))
        ]
        self._files = [output for output in outputs if issubclass(output, FileOutput)]
        self._inputs = {os.path.realpath(path) for job in jobs for path in job.sources.images}
        self._mask_folders = {job.relative.parts[0] for job in jobs if len(job.relative.parts) > 1}
        self._class_folders = class_folders(classes) if classes.overlap else []
        self._relative_folders = {job.relative.parent for job in jobs} | {Path()}
        self._overwrite = overwrite

    def check_free(self) -> None:
        """Raise, before any work, if someone's files are in the way of a subfolder or a table."""
        self.ledger.check_layout(self._classes)
        for name in self._class_folders:
            is_shared = self._classes.nested and name.casefold() in map(str.casefold, self._mask_folders)
            if is_shared or (self.path / name).is_file():
                remedy = (
                    "Rename that folder of images, or name it as an input." if is_shared else "Choose another --out."
                )
                raise FileError(
                    self.path / name, f"is needed for the masks of a class, but also for other files. {remedy}"
                )
        for output in (*self._files, *(table.kind for table in self.tables)):
            if output.in_subfolder:
                self._check_subfolder(output.name)
        if not self._overwrite:
            for table in self.tables:
                self.ledger.check_replaceable(table.path, Origin())

    def remove_leftovers(self) -> None:
        """Of a call that was killed, whichever outputs it was writing."""
        for top in ("", *(output.name for output in OUTPUTS)):
            for own, relative in product(("", *self._class_folders), self._relative_folders):
                remove_leftovers(self.path / top / own / relative)

    def _check_subfolder(self, name: str) -> None:
        """It is hidden from later reading, so it must hold nothing else."""
        folder = self.path / name
        holds_other_files = folder.is_dir() and not (folder / DERIVED).exists() and any(folder.iterdir())
        holds_masks = name in self._mask_folders and (self._classes.nested or not self._classes.overlap)
        if holds_other_files or holds_masks:
            raise FileError(folder, f"is needed for the output {name}, but also for other files. Choose another --out.")

    def files(self, output: type[FileOutput], job: Job, mask_suffix: str) -> Files:
        folder = self.path / output.name if output.in_subfolder else self.path
        return output.files(folder, job.file_name(output.suffix(mask_suffix)), self._classes)

    def stale_files(self, job: Job, mask_suffix: str) -> dict[type[FileOutput], Files]:
        """The job's files that are missing, or were made from another model or another version of the image.

        A file that an earlier call wrote counts as asked for, so that it never comes to contradict the mask.
        """
        stale = {}
        by_name = {output.name: output for output in (*OUTPUTS, *self._files) if issubclass(output, FileOutput)}
        is_numbered = any(map(self.ledger.lists, self.files(NumberedOutput, job, mask_suffix).paths))
        if is_numbered:
            by_name |= {plain.name: output for plain, output in OF_OBJECTS.items() if plain not in self._files}
        for output in by_name.values():
            files = self.files(output, job, mask_suffix)
            is_wanted = output in self._files or any(map(self.ledger.origins, files.paths))
            if is_wanted and self._is_stale(files, job.origin):
                stale[output] = files
        if job.is_slide:  # It always gets polygons, which are those of its objects once they are numbered.
            polygons = ObjectPolygonOutput if is_numbered or NumberedOutput in stale else PolygonOutput
            target = self.files(polygons, job, mask_suffix)
            stale = {output: files for output, files in stale.items() if files != target}
            if self._is_stale(target, job.origin) or NumberedOutput in stale:
                self._check_subfolder(polygons.name)
                stale[polygons] = target
        return stale

    def kept_pixel_size(self, job: Job) -> PixelSize | None:
        return next(
            filter(None, (table.pixel_size_for(job) for table in self.tables if table.kind is ObjectTable)), None
        )

    def kept_measurements(self, job: Job) -> dict[type[JointOutput], Any]:
        """Those that need not be taken again."""
        if MaskOutput in job.stale:
            return {}
        return {table.kind: kept for table in self.tables if (kept := table.kept_for(job)) is not None}

    def _is_stale(self, files: Files, origin: Origin) -> bool:
        """Raises if any of them must not be replaced."""
        for target in files.paths:
            if os.path.realpath(target) in self._inputs:
                raise FileError(target, "is an input, and would be replaced by its mask. Choose another --out.")
        return self._overwrite or False in [self.ledger.is_current(target, origin) for target in files.paths]

    def temporary(self, output: type[FileOutput], job: Job, stack: ExitStack) -> Files:
        """As the stack closes, each is listed in the ledger and then gets its name."""
        files = job.stale[output]
        mask = self.ledger.name_of(job.mask) if output is MaskOutput and files.of_classes else ""

        def enter(target: Path) -> Path:
            return stack.enter_context(self._writing(target, job.origin, mask))

        return Files(files.of_image and enter(files.of_image), list(map(enter, files.of_classes)))

    @contextmanager
    def _writing(self, target: Path, origin: Origin, mask: str) -> Iterator[Path]:
        with atomic_raster(target) as temporary:
            yield temporary
            self.ledger.add(target, origin, temporary, mask)

    def make_subfolders(self, job: Job) -> None:
        for output in job.stale:
            if output.in_subfolder:
                mark_derived(self.path / output.name)

    def write_tables(self, jobs: Sequence[Job], config: ModelConfig) -> None:
        """`jobs` are those of all processes, whose masks a new Ledger lists."""
        masks = Ledger(self.path).masks() if self.tables else {}
        for table in self.tables:
            joined = next((other for other in self.tables if other.kind is table.kind.joins), None)
            table.write(jobs, config, masks, joined, overwrite=self._overwrite)
        others = {self.path / kind.relative_path() for kind in OUTPUTS if issubclass(kind, JointOutput)}
        for path in sorted(others - {table.path for table in self.tables}):
            if path.exists() and self.ledger.lists(path) and any(MaskOutput in job.stale for job in jobs):
                say(f"  warning: {path} was edited, so it stays as it is, and is out of date.")
