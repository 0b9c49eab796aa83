"""`check`: how the data is read, and what is wrong with it."""

from pathlib import Path
from typing import Unpack

import numpy as np

from maskwright.commands.flags import DataFlags, data_options
from maskwright.datasets.catalog import read_catalog
from maskwright.datasets.reading import split_counts
from maskwright.errors import FileError, count
from maskwright.models.presets import PRESETS
from maskwright.pages.rendering import check_replaceable, write_check
from maskwright.planning.profile import card_of
from maskwright.rasters.previews import preview_of
from maskwright.rasters.sample_reader import SampleReader
from maskwright.rasters.writing import mask_suffix, write_mask
from maskwright.schema.catalog import Catalog, Notes, Problem
from maskwright.schema.classes import Value
from maskwright.schema.record import Record
from maskwright.schema.sample import Sample
from maskwright.support.console import progress, say
from maskwright.support.files import DERIVED, PathLike

_SHOWN = 32


class ClassCount(Record):
    name: str
    value: Value
    pixels: int


class CheckResult(Record):
    ok: bool
    """Whether `train` would start with these options."""
    pairs: int
    classes: tuple[ClassCount, ...]
    ignored_pixels: int
    splits: dict[str, int]
    assumptions: tuple[str, ...]
    problems: tuple[Problem, ...]

    def __str__(self) -> str:
        total = sum(item.pixels for item in self.classes)
        width = max([5, *(len(item.name) for item in self.classes)])
        errors = sum(problem.severity == "error" for problem in self.problems)
        verdict = "Ready to train." if self.ok else "Mend the errors, or leave their files out with --skip-bad."
        return "\n".join(
            [
                *self.assumptions,
                f"Splits: {split_counts(self.splits)}.",
                f"{'class':{width}}  {'value':>7}  {'pixels':>15}  {'share':>7}",
                *(
                    f"{c.name:{width}}  {c.value:>7}  {c.pixels:>15,}  {c.pixels / max(total, 1):>7.2%}"
                    for c in self.classes
                ),
                f"{count(self.ignored_pixels, 'pixel')} without a label.",
                *map(str, self.problems),
                f"{count(errors, 'error')}, {count(len(self.problems) - errors, 'warning')}. {verdict}",
            ]
        )


def check(
    data: PathLike,
    *,
    write_masks: PathLike | None = None,
    report: PathLike | None = None,
    **flags: Unpack[DataFlags],
) -> CheckResult:
    """Read every file of `data` as `train` would. Faults in single files are in the result; an unclear layout raises.

    `write_masks` is a new or empty folder for the labels as they were understood. `report` names a page that shows
    them over their images.
    """
    options = data_options(data, flags)
    if write_masks is not None and (out := Path(write_masks)).exists() and (out.is_file() or any(out.iterdir())):
        raise FileError(out, "is not empty. Give --write-masks a new folder.")
    if report is not None:
        check_replaceable(Path(report))
    catalog = read_catalog(Path(data), options)
    pixels = np.sum([sample.pixels for sample in catalog.samples], axis=0).tolist()
    errors = [problem for problem in catalog.problems if problem.severity == "error"]
    result = CheckResult(
        ok=not errors or (options.skip_bad and all(problem.files for problem in errors)),
        pairs=len(catalog.samples),
        classes=tuple(
            ClassCount(name=c.name, value=c.value, pixels=n) for c, n in zip(catalog.classes.items, pixels, strict=True)
        ),
        ignored_pixels=sum(sample.height * sample.width for sample in catalog.samples) - sum(pixels),
        splits=catalog.splits,
        assumptions=catalog.assumptions,
        problems=catalog.problems,
    )
    say(str(result))
    if write_masks is not None:
        _write_masks(catalog, Path(write_masks))
    if report is not None:
        card = card_of(catalog, PRESETS["tiny"])
        write_check(Path(report), catalog, [(s.name, preview_of(s, card)) for s in _telling(catalog)])
        say(f"The labels are shown over their images in {report}.")
    return result


def _telling(catalog: Catalog) -> list[Sample]:
    """Images with a warning, the one with most of each class, and others from all over the set."""
    samples, named = catalog.samples, {name for problem in catalog.problems for name in problem.files[:2]}
    notes = Notes(catalog.root)
    warned = [sample for sample in samples if named.intersection(map(notes.name, sample.sources.files))]
    richest = [samples[at] for at in np.argmax([sample.pixels for sample in samples], 0)]
    spread = samples[:: max(1, len(samples) // _SHOWN)]
    return list(dict.fromkeys([*warned[: _SHOWN // 4], *richest[: _SHOWN // 2], *spread]))[:_SHOWN]


def _write_masks(catalog: Catalog, out: Path) -> None:
    if out.resolve().is_relative_to(catalog.root.resolve()):
        out.mkdir(parents=True, exist_ok=True)
        (out / DERIVED).touch()
    with progress("Writing", len(catalog.samples)) as advance:
        for sample in catalog.samples:
            inside = sample.image.is_relative_to(catalog.root)
            with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
                image = reader.image
                suffix = mask_suffix(image, catalog.classes)
                target = (out / (sample.name if inside else sample.image.relative_to(sample.image.anchor))).with_suffix(
                    suffix
                )
                if target.exists():  # `1.jpg` and `1.png`
                    target = target.with_name(sample.image.name + suffix)
                strips = ((window, reader.labels(window)) for window in reader.blocks())
                write_mask(target, strips, image, catalog.classes)
            advance()
    say(f"Wrote {count(len(catalog.samples), 'mask')} to {out}. Pixels without a label hold {catalog.classes.void}.")
