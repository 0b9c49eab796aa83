"""The files of `predict` that describe many images, such as `counts.csv`. Each covers every mask in its folder.

So each image's measurements are kept in a hidden file, and the image itself is not needed again.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from maskwright.errors import FileError, count, some
from maskwright.prediction.jobs import Job
from maskwright.prediction.outputs.base import JointOutput
from maskwright.rasters.base import PixelSize
from maskwright.runs.ledger import Ledger, Origin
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
    """By each mask's path in the folder."""


class Table:
    def __init__(self, kind: type[JointOutput], folder: Path, *, is_asked: bool) -> None:
        """One that is not asked for is there already, and is kept up to date."""
        self.kind, self.is_asked = kind, is_asked
        self.path = folder / kind.relative_path()
        self._folder, self._file = folder, folder / f".maskwright-table-{kind.name}.json"
        self._masks = dict(_Kept.load(self._file).masks) if self._file.exists() else {}

    def _key(self, job: Job) -> str:
        return job.mask.relative_to(self._folder).as_posix()

    def kept_for(self, job: Job) -> Any:
        """An earlier call's measurement of this job's image, if it still holds."""
        kept = self._masks.get(self._key(job))
        if kept is None or not kept.origin.gives_same_output(job.origin):
            return None
        return kept.measurement if kept.pixel_size == job.pixel_size or not self.is_asked else None

    def covers(self, mask: Path, origins: Iterable[Origin]) -> bool:
        kept = self._masks.get(mask.as_posix())
        return kept is not None and any(map(kept.origin.gives_same_output, origins))

    def write(self, jobs: Sequence[Job], card: Card, ledger: Ledger, *, overwrite: bool) -> None:
        for job in jobs:
            if self.kind in job.needed and self.kind in job.measurements:
                self._masks[self._key(job)] = _Measured(
                    image=job.relative.as_posix(),
                    origin=job.origin,
                    pixel_size=job.pixel_size,
                    measurement=job.measurements[self.kind],
                )
        masks = ledger.masks()
        present = {mask.as_posix() for mask, origins in masks.items() if self.covers(mask, origins)}
        left_out = [mask for mask in masks if mask.as_posix() not in present]
        if left_out and self.path.exists() and not self._file.exists() and not overwrite:
            raise FileError(  # Without its hidden file, the table itself is the only record of those masks.
                self.path,
                f"would lose the rows of {some(left_out)}, so it is left as it was. "
                "Predict their images too, choose another --out, or pass --overwrite.",
            )
        kept = _Kept(masks={key: one for key, one in self._masks.items() if key in present})
        kept.save(self._file)

        if self.kind.in_subfolder:
            mark_derived(self.path.parent)
        measured = {one.image: one.measurement for one in kept.masks.values()}
        writers = {self.path.name: lambda path: self.kind.write(path, measured, card)}
        for name, write in (self.kind.templates(card) | writers).items():
            target = self.path.with_name(name)
            if name in writers or overwrite or not target.exists() or ledger.origins(target):
                with atomic(target, durable=False) as temporary:
                    write(temporary)
                    ledger.add(target, Origin(), temporary)
        if left_out:
            say(
                f"  warning: {self.path} lacks {count(len(left_out), 'mask')}. Predict their images again: {some(left_out)}"
            )


def earlier_jobs(
    tables: Sequence[Table], folder: Path, jobs: Sequence[Job], identity: str, spacing: Spacing | None
) -> list[Job]:
    """For the folder's other masks that a table lacks: their images, where those are still there and this model made them."""
    ledger, named = Ledger(folder), {job.name for job in jobs}
    found, edited = [], []
    for mask, all_origins in ledger.masks().items() if tables else ():
        name = mask.as_posix().removesuffix(suffix_of(mask))
        if Path(name) in named:
            continue
        origins = ledger.origins(folder / mask)
        if all(table.covers(mask, origins or all_origins) for table in tables):
            edited += [] if origins else [mask]
            continue
        origin = next((one for one in origins if one.has_model(identity) and Path(one.path).exists()), None)
        if origin is None:
            continue
        image = Path(origin.path)
        relative = Path(name + ("" if image.is_dir() else suffix_of(image)))
        found.append(Job(Sources((image,), spacing=spacing), relative, origin=origin, is_earlier=True))
    if edited:
        say(
            f"  warning: the tables describe these masks as they were predicted, not as they were edited: {some(edited)}"
        )
    if found:
        say(f"Measuring {count(len(found), 'earlier mask')} too, so that the tables cover the folder.")
    return found
