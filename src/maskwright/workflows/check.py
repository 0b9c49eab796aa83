"""`check`: read the data, sum it up, and show the labels as they were understood. It loads no torch."""

from pathlib import Path

import numpy as np

from maskwright.datasets.catalog import read_catalog
from maskwright.datasets.spec_writing import write_spec
from maskwright.errors import count
from maskwright.models.presets import PRESETS
from maskwright.pages.rendering import write_check
from maskwright.pages.scenes import scene_layers
from maskwright.planning.normalisation import card_of
from maskwright.rasters.display.previews import preview_of
from maskwright.rasters.sample_reader import SampleReader
from maskwright.rasters.writing import mask_suffix, write_mask
from maskwright.schema.catalog import Catalog, DataOptions, Notes
from maskwright.schema.check import CheckResult, ClassCount
from maskwright.schema.sample import Sample
from maskwright.support.console import progress, say
from maskwright.support.files import mark_derived
from maskwright.support.names import with_suffix

_MOST_SHOWN = 32
"""Images on the page. The next two limits leave room for ordinary ones."""
_MOST_SHOWN_FOR_PROBLEMS = 8
_MOST_SHOWN_FOR_CLASSES = 16
_FILES_PER_PROBLEM = 2


def check_data(
    data: Path, options: DataOptions, *, masks: Path | None, spec: Path | None, page: Path | None
) -> CheckResult:
    catalog = read_catalog(data, options)
    result = _summarise(catalog, skip_bad=options.skip_bad)
    say(str(result))
    if spec is not None:
        write_spec(catalog, spec)
        say(f"Wrote the reading to {spec}. Any command takes that file in place of the folder and these flags.")
    if masks is not None:
        _write_masks(catalog, masks)
    if page is not None:
        _write_page(catalog, page)
    return result


def _summarise(catalog: Catalog, *, skip_bad: bool) -> CheckResult:
    class_pixels = np.sum([sample.pixels for sample in catalog.samples], axis=0).tolist()
    all_pixels = sum(sample.height * sample.width for sample in catalog.samples)
    errors = [problem for problem in catalog.problems if problem.severity == "error"]
    can_skip_errors = skip_bad and all(problem.files for problem in errors)
    return CheckResult(
        ok=not errors or can_skip_errors,
        pairs=len(catalog.samples),
        classes=tuple(
            ClassCount(name=item.name, value=item.value, pixels=pixels)
            for item, pixels in zip(catalog.classes.items, class_pixels, strict=True)
        ),
        ignored_pixels=all_pixels - sum(class_pixels),
        splits=catalog.splits,
        assumptions=catalog.assumptions,
        problems=catalog.problems,
        bands=len(catalog.bands.chosen),
        objects=catalog.objects,
        left_out=catalog.left_out,
    )


def _write_masks(catalog: Catalog, out: Path) -> None:
    if out.resolve().is_relative_to(catalog.spec.root.resolve()):
        mark_derived(out)
    with progress("Writing", len(catalog.samples)) as advance:
        for sample in catalog.samples:
            with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
                target = _mask_path(sample, out, mask_suffix(reader.image, catalog.classes))
                parts = ((window, reader.labels(window)) for window in reader.blocks())
                write_mask(target, parts, reader.image, catalog.classes)
            advance()
    say(f"Wrote {count(len(catalog.samples), 'mask')} to {out}. Pixels without a label hold {catalog.classes.void}.")


def _mask_path(sample: Sample, out: Path, suffix: str) -> Path:
    """The sample's name under `out`. An image from outside the data keeps its whole path."""
    is_inside = not Path(sample.name).is_absolute()
    relative = sample.name if is_inside else sample.image.relative_to(sample.image.anchor)
    target = out / f"{relative}{suffix}" if sample.image.is_dir() else with_suffix(out / relative, suffix)
    if target.exists():  # `1.jpg` and `1.png`
        return target.with_name(sample.image.name + suffix)
    return target


def _write_page(catalog: Catalog, page: Path) -> None:
    card = card_of(catalog, PRESETS["tiny"])
    previews = [(sample.name, preview_of(sample, card)) for sample in _samples_to_show(catalog)]
    write_check(page, catalog, previews, scene_layers(catalog, card))
    say(f"The labels are shown over their images in {page}.")


def _samples_to_show(catalog: Catalog) -> list[Sample]:
    """Images with a warning, the one with most of each class, and others from all over the set."""
    samples = catalog.samples
    notes = Notes(catalog.spec.root)
    problem_files = {name for problem in catalog.problems for name in problem.files[:_FILES_PER_PROBLEM]}
    warned = [sample for sample in samples if problem_files.intersection(map(notes.name, sample.sources.files))]
    richest = [samples[index] for index in np.argmax([sample.pixels for sample in samples], axis=0)]
    spread = samples[:: max(1, len(samples) // _MOST_SHOWN)]
    candidates = [*warned[:_MOST_SHOWN_FOR_PROBLEMS], *richest[:_MOST_SHOWN_FOR_CLASSES], *spread]
    return list(dict.fromkeys(candidates))[:_MOST_SHOWN]
