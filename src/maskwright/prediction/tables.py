"""The files of `predict` that describe many images, such as `counts.csv`. Each covers every mask in its folder.

So each image's measurements are kept in a hidden file, and the image itself is not needed again.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maskwright.errors import FileError, NewerFormat, count, some
from maskwright.prediction.jobs import Job
from maskwright.prediction.outputs.base import JointOutput
from maskwright.prediction.outputs.of_objects import ObjectTable
from maskwright.rasters.base import PixelSize
from maskwright.runs.ledger import Ledger, Origin, WrittenMask
from maskwright.schema.card import Card
from maskwright.schema.record import Record
from maskwright.schema.sample import Sources
from maskwright.schema.volume import Spacing
from maskwright.support.console import say
from maskwright.support.files import atomic, mark_derived
from maskwright.support.names import suffix_of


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

    def write(self, jobs: Sequence[Job], card: Card, masks: Mapping[str, WrittenMask], *, overwrite: bool) -> None:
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
        self._write_files(rows, card, overwrite=overwrite and self.is_asked)

        if lacking:
            self._warn(f"lacks {count(len(lacking), 'mask')}. Predict their images again: {some(lacking)}")
        if gone := [name for name in self._masks if name not in masks]:
            self._warn(f"leaves out {count(len(gone), 'mask')} that the folder no longer has: {some(gone)}")
        if self.kind is ObjectTable and len({one.pixel_size is None for one in rows.values()}) > 1:
            self._warn("has images with and without --spacing. Mind its column `unit`.")

    def _write_files(self, rows: Mapping[str, _Measured], card: Card, *, overwrite: bool) -> None:
        if self.kind.in_subfolder:
            mark_derived(self.path.parent)
        measured: dict[str, Any] = {}
        for name, one in rows.items():  # Two calls can bring images of one name, if their masks' formats differ.
            measured[f"{one.image} ({name})" if one.image in measured else one.image] = one.measurement
        writers = {self.path.name: lambda path: self.kind.write(path, measured, card)}
        for name, write in (self.kind.templates(card) | writers).items():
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
        if Path(stem) in named:
            continue
        origin = next((one for one in mask.origins if one.has_model(identity) and Path(one.path).exists()), None)
        if mask.is_edited:
            edited.append(name)
        elif origin and not all(table.covers(name, mask) for table in tables):
            image = Path(origin.path)
            relative = Path(stem + ("" if image.is_dir() else suffix_of(image)))
            found.append(Job(Sources((image,), spacing=spacing), relative, origin=origin, is_earlier=True))
    if edited:
        say(
            f"  warning: the tables describe these masks as they were predicted, not as they were edited: {some(edited)}"
        )
    if found:
        say(f"Measuring {count(len(found), 'earlier mask')} too, so that the tables cover the folder.")
    return found
