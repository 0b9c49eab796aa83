"""`check`: how a data set is read, and what is wrong with it. It loads no torch."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np

from maskwright.api.flags import DataFlags, data_options
from maskwright.data import notes
from maskwright.data.reading import read_catalog
from maskwright.data.spec.writing import save_spec
from maskwright.errors import FileError, count
from maskwright.io.opening import is_series
from maskwright.io.output_names import class_folders
from maskwright.io.previews import preview_of
from maskwright.io.sample_reader import SampleReader
from maskwright.io.writing import mask_suffix, write_mask
from maskwright.models.families import PRESETS
from maskwright.planning.profile import model_config_of
from maskwright.reports.examples import scene_layers
from maskwright.reports.pages import check_replaceable, write_check
from maskwright.schema.catalog import Catalog, are_skippable
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.results import CheckResult, ClassCount, PlacedSample
from maskwright.schema.sample import Sample, class_pixels
from maskwright.schema.spec import is_spec
from maskwright.schema.volume import voxel_spacing
from maskwright.support.console import as_command, progress, say
from maskwright.support.files import PathLike, mark_derived, with_suffix

_MAX_SHOWN = 32
"""Images on the page. The next two limits leave room for ordinary ones."""
_MAX_SHOWN_FOR_PROBLEMS = 8
_MAX_SHOWN_FOR_CLASSES = 16
_FILES_PER_PROBLEM = 2


@as_command
def check(
    data: PathLike,
    *,
    write_masks: PathLike | None = None,
    write_spec: PathLike | None = None,
    report: PathLike | None = None,
    anomaly: bool = False,
    verbose: bool = False,
    spacing: str | Sequence[float] | None = None,
    **flags: Unpack[DataFlags],
) -> CheckResult:
    """Read every file of `data` as `train` would. Faults in single files are in the result; an unclear layout raises.

    `write_masks` is a new or empty folder for the labels as they were understood. `report` names a page that shows
    them over their images. `write_spec` names a YAML file for the whole reading, which every command takes as its data.
    With `anomaly`, it reads as `train` does with that. `verbose` prints every file of every problem.
    """
    options = data_options(data, flags, voxel_spacing(spacing)).replace(anomaly=anomaly)
    if write_masks is not None:
        _check_empty(Path(write_masks))
    if write_spec is not None and not is_spec(Path(write_spec)):
        raise FileError(write_spec, "does not end in .yaml. Give --write-spec such a name.")
    if report is not None:
        check_replaceable(Path(report))

    catalog = read_catalog(Path(data), options)
    result = _summarise(catalog, skip_bad=options.skip_bad)
    say(result.describe(list(catalog.overview()), verbose=verbose))
    if write_spec is not None:
        save_spec(catalog, Path(write_spec))
        say(f"Wrote the data spec to {write_spec}. Any command takes it in place of the folder and these flags.")
    if write_masks is not None:
        _write_masks(catalog, Path(write_masks))
    if report is not None:
        _write_page(catalog, Path(report))
    return result


def _summarise(catalog: Catalog, *, skip_bad: bool) -> CheckResult:
    by_class = class_pixels(catalog.samples).tolist()
    all_pixels = sum(sample.height * sample.width for sample in catalog.samples)
    return CheckResult(
        ok=are_skippable(catalog.problems) if skip_bad else all(one.severity != "error" for one in catalog.problems),
        pairs=len(catalog.samples),
        classes=tuple(
            ClassCount(name=item.name, value=item.value, pixels=pixels)
            for item, pixels in zip(catalog.classes.items, by_class, strict=False)
        ),
        overlapping=catalog.classes.overlap,
        unit=catalog.samples[0].unit,
        labelled_pixels=catalog.labelled_pixels,
        ignored_pixels=all_pixels - catalog.labelled_pixels,
        splits=catalog.splits,
        assumptions=catalog.assumptions,
        problems=catalog.problems,
        bands=len(catalog.bands.chosen),
        objects=catalog.objects,
        left_out=catalog.left_out,
        samples=tuple(PlacedSample(image=one.name, split=one.split, group=one.group) for one in catalog.samples),
    )


def _write_masks(catalog: Catalog, out: Path) -> None:
    if out.resolve().is_relative_to(catalog.spec.root.resolve()):
        mark_derived(out)
    kinds = list(_kinds_of_mask(catalog.classes, out))
    with progress("Writing", len(catalog.samples)) as advance:
        for sample in catalog.samples:
            with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
                for folder, classes, indices in kinds:
                    target = _mask_path(sample, folder, mask_suffix(reader.image, classes))
                    parts = ((window, indices[reader.labels(window)]) for window in reader.blocks())
                    write_mask(target, parts, reader.image, classes)
            advance()
    written = count(len(catalog.samples) * len(kinds), "mask")
    say(f"Wrote {written} to {out}. Unlabelled {catalog.samples[0].unit}s hold {kinds[0][1].void}.")


def _kinds_of_mask(classes: Classes, out: Path) -> Iterator[tuple[Path, Classes, np.ndarray]]:
    """Each with its folder, its classes, and which of them each label index is. Classes that overlap each have one."""
    if not classes.overlap:
        yield out, classes, np.r_[: len(classes), IGNORE].astype(np.int16)
        return
    for index, name in enumerate(class_folders(classes)):
        yield out / name, classes.binary(index), np.r_[classes.membership[:-1, index], IGNORE].astype(np.int16)


def _mask_path(sample: Sample, out: Path, suffix: str) -> Path:
    """The sample's name under `out`. An image from outside the data keeps its whole path."""
    is_inside = not Path(sample.name).is_absolute()
    relative = sample.name if is_inside else sample.image.relative_to(sample.image.anchor)
    target = out / f"{relative}{suffix}" if is_series(sample.image) else with_suffix(out / relative, suffix)
    if target.exists():  # `1.jpg` and `1.png`
        return target.with_name(sample.image.name + suffix)
    return target


def _write_page(catalog: Catalog, page: Path) -> None:
    config = model_config_of(catalog, PRESETS["tiny"])
    previews = [(sample.name, preview_of(sample, config)) for sample in _samples_to_show(catalog)]
    write_check(page, catalog, previews, scene_layers(catalog, config))
    say(f"Wrote {page}, with the labels overlaid on their images.")


def _samples_to_show(catalog: Catalog) -> list[Sample]:
    """Images with a warning, the one with most of each class, and others from all over the set."""
    samples = catalog.samples
    name_of = partial(notes.name, folder=catalog.spec.root)
    problem_files = {name for problem in catalog.problems for name in problem.files[:_FILES_PER_PROBLEM]}
    warned = [sample for sample in samples if problem_files.intersection(map(name_of, sample.sources.files))]
    richest = [samples[index] for index in np.argmax([sample.pixels for sample in samples], axis=0)]
    spread = samples[:: max(1, len(samples) // _MAX_SHOWN)]
    candidates = [*warned[:_MAX_SHOWN_FOR_PROBLEMS], *richest[:_MAX_SHOWN_FOR_CLASSES], *spread]
    return list(dict.fromkeys(candidates))[:_MAX_SHOWN]


def _check_empty(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileError(folder, "is not empty. Give --write-masks a new folder.")
