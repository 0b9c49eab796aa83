"""The folder of `predict --out`: where each output goes, which are stale, and what must not be replaced."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskwright.errors import FileError
from maskwright.prediction.jobs import Job
from maskwright.prediction.outputs import OF_OBJECTS, OUTPUTS
from maskwright.prediction.outputs.base import FileOutput, JointOutput, Output
from maskwright.prediction.outputs.of_masks import MaskOutput
from maskwright.prediction.outputs.of_objects import NumberedOutput, ObjectTable
from maskwright.prediction.tables import Table
from maskwright.rasters.base import PixelSize
from maskwright.rasters.writing import atomic_raster
from maskwright.runs.ledger import Ledger, Origin
from maskwright.schema.card import Card
from maskwright.support.console import say
from maskwright.support.files import DERIVED, mark_derived, remove_leftovers


class OutputFolder:
    def __init__(
        self, path: Path, outputs: Sequence[type[Output]], jobs: Sequence[Job], *, rank: int, overwrite: bool
    ) -> None:
        """`outputs` are those that were asked for, and `jobs` are those of all processes."""
        self.path = path
        self.ledger = Ledger(path, rank)
        self.tables = [
            Table(kind, path, self.ledger, is_asked=kind in outputs)
            for kind in OUTPUTS
            if issubclass(kind, JointOutput) and (kind in outputs or self.ledger.origins(path / kind.relative_path()))
        ]
        self._files = [output for output in outputs if issubclass(output, FileOutput)]
        self._inputs = {os.path.realpath(path) for job in jobs for path in job.sources.images}
        self._mask_folders = {job.relative.parts[0] for job in jobs if len(job.relative.parts) > 1}
        self._relative_folders = {job.relative.parent for job in jobs} | {Path()}
        self._overwrite = overwrite

    def check_free(self) -> None:
        """Raise, before any work, if someone's files are in the way of a subfolder or a table."""
        for output in (*self._files, *(table.kind for table in self.tables)):
            if output.in_subfolder:
                self._check_subfolder(output.name)
        if not self._overwrite:
            for table in self.tables:
                self.ledger.check_replaceable(table.path, Origin())

    def remove_leftovers(self) -> None:
        """Of a call that was killed, whichever outputs it was writing."""
        for top in ("", *(output.name for output in OUTPUTS)):
            for relative in self._relative_folders:
                remove_leftovers(self.path / top / relative)

    def _check_subfolder(self, name: str) -> None:
        """It is hidden from later reading, so it must hold nothing else."""
        folder = self.path / name
        holds_other_files = folder.is_dir() and not (folder / DERIVED).exists() and any(folder.iterdir())
        if holds_other_files or name in self._mask_folders:
            raise FileError(folder, f"is needed for the output {name}, but also for other files. Choose another --out.")

    def file_path(self, output: type[FileOutput], job: Job, mask_suffix: str) -> Path:
        folder = self.path / output.name if output.in_subfolder else self.path
        return folder / f"{job.name}{output.suffix(mask_suffix)}"

    def stale_files(self, job: Job, mask_suffix: str) -> dict[type[FileOutput], Path]:
        """The job's files that are missing, or were made from another model or another version of the image.

        A file that an earlier call wrote counts as asked for, so that it never comes to contradict the mask.
        """
        stale = {}
        by_name = {output.name: output for output in (*OUTPUTS, *self._files) if issubclass(output, FileOutput)}
        is_numbered = self.ledger.lists(self.file_path(NumberedOutput, job, mask_suffix))
        if is_numbered:
            by_name |= {plain.name: output for plain, output in OF_OBJECTS.items() if plain not in self._files}
        for output in by_name.values():
            target = self.file_path(output, job, mask_suffix)
            is_wanted = output in self._files or self.ledger.origins(target)
            if is_wanted and self._is_stale(target, job.origin):
                stale[output] = target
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

    def _is_stale(self, target: Path, origin: Origin) -> bool:
        if os.path.realpath(target) in self._inputs:
            raise FileError(target, "is an input, and would be replaced by its mask. Choose another --out.")
        return self._overwrite or not self.ledger.is_current(target, origin)

    @contextmanager
    def writing(self, target: Path, origin: Origin) -> Iterator[Path]:
        """Yield a temporary path, which is listed in the ledger and then becomes `target`."""
        with atomic_raster(target) as temporary:
            yield temporary
            self.ledger.add(target, origin, temporary)

    def make_subfolders(self, job: Job) -> None:
        for output in job.stale:
            if output.in_subfolder:
                mark_derived(self.path / output.name)

    def write_tables(self, jobs: Sequence[Job], card: Card) -> None:
        """`jobs` are those of all processes, whose masks a new Ledger lists."""
        masks = Ledger(self.path).masks() if self.tables else {}
        for table in self.tables:
            table.write(jobs, card, masks, overwrite=self._overwrite)
        others = {self.path / kind.relative_path() for kind in OUTPUTS if issubclass(kind, JointOutput)}
        for path in sorted(others - {table.path for table in self.tables}):
            if path.exists() and self.ledger.lists(path) and any(MaskOutput in job.stale for job in jobs):
                say(f"  warning: {path} was edited, so it stays as it is, and is out of date.")
