"""`check`: how the data is read, and what is wrong with it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

import numpy as np

from maskwright.api.reading import DataFlags, PathLike, data_options, split_counts
from maskwright.console import progress, say
from maskwright.errors import FileError, count
from maskwright.models.presets import PRESETS
from maskwright.pages.rendering import check_replaceable, write_check
from maskwright.planning.profile import card_of
from maskwright.rasters.images import read_image
from maskwright.rasters.labels import open_label
from maskwright.rasters.previews import preview_of
from maskwright.rasters.raster import Raster, open_raster
from maskwright.rasters.writing import mask_suffix, write_mask
from maskwright.readers import read_catalog
from maskwright.readers.listing import DERIVED
from maskwright.schema.catalog import Catalog, Notes, Problem, Sample
from maskwright.schema.classes import IGNORE, Value
from maskwright.schema.record import Record
from maskwright.schema.window import Window, blocks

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
    warned = [sample for sample in samples if {sample.name, notes.name(sample.label.path)} & named]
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
            with open_raster(sample.image) as image:
                suffix = mask_suffix(image, catalog.classes)
                target = (out / (sample.name if inside else sample.image.relative_to(sample.image.anchor))).with_suffix(
                    suffix
                )
                if target.exists():  # `1.jpg` and `1.png`
                    target = target.with_name(sample.image.name + suffix)
                write_mask(target, _strips(sample, image, catalog), image, catalog.classes)
            advance()
    say(f"Wrote {count(len(catalog.samples), 'mask')} to {out}. Pixels without a label hold {catalog.classes.void}.")


def _strips(sample: Sample, image: Raster, catalog: Catalog) -> Iterator[tuple[Window, np.ndarray]]:
    with open_label(sample.label, image, catalog.classes) as read:
        for window in blocks(image.height, image.width):
            indices = read(window)
            if catalog.has_missing and (missing := read_image(image, window)[1]) is not None:
                indices[missing] = IGNORE
            yield window, indices
