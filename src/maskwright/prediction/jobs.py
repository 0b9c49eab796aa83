"""Which images `predict` works on, and the name that each one's outputs get."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from maskwright.errors import MaskwrightError, count, some
from maskwright.objects.units import GIVEN
from maskwright.prediction.outputs.base import FileOutput, JointOutput, Output
from maskwright.rasters.base import PixelSize
from maskwright.runs.ledger import Ledger, Origin
from maskwright.schema.card import Card
from maskwright.schema.sample import Sources
from maskwright.schema.volume import Spacing, voxel_spacing
from maskwright.support.console import say
from maskwright.support.names import below_common_folder, with_suffix


@dataclass
class Job:
    """One input image, and what became of it."""

    sources: Sources
    relative: Path
    """Its outputs get this path, with their own suffixes."""
    pixel_size: PixelSize | None = None
    """From `--spacing`, for a 2-D image."""
    mask: Path = Path()
    origin: Origin = field(default_factory=Origin)
    stale: dict[type[FileOutput], Path] = field(default_factory=dict)
    """The files that have to be written."""
    needed: list[type[Output]] = field(default_factory=list)
    """Those files, and the tables that have to measure it."""
    measurements: dict[type[JointOutput], Any] = field(default_factory=dict)
    error: str = ""
    is_earlier: bool = False
    """An earlier call wrote its mask, and this one only measures it for the tables."""

    @property
    def path(self) -> Path:
        return self.sources.path

    @property
    def name(self) -> Path:
        """`relative` without its suffix. The folder of a DICOM series has none, whatever dots are in its name."""
        return self.relative if self.sources.images[0].is_dir() else with_suffix(self.relative, "")


def spacing_for(card: Card, sides: tuple[float, ...]) -> tuple[Spacing | None, PixelSize | None]:
    """`--spacing` as the size of a voxel, or else of a pixel."""
    if card.model.volume:
        return voxel_spacing(sides or None), None
    if len(sides) == 3:
        raise MaskwrightError(
            "--spacing has a voxel's three sides, and this model trained on single pictures. Give one or two."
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
            f"These images would get the same mask: {some(clashes)}. Rename them, or predict them apart."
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
    return [path for paths in by_name.values() if len(paths) > 1 for path in paths]


def _named_from_common_folder(jobs: Sequence[Job]) -> list[Job]:
    """`a/1.png` and `b/1.png`, given apart, keep their folders."""
    names = below_common_folder([Path(os.path.abspath(job.path)) for job in jobs])
    return [replace(job, relative=name) for job, name in zip(jobs, names, strict=True)]
