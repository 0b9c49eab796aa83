"""Existing labels, and a model's classes, loaded into a painting."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.store import Store, new_fill
from maskwright.data.ground_truth import matters_beyond_training
from maskwright.data.reading import read_catalog, tell
from maskwright.errors import MaskwrightError, count, some
from maskwright.io.colors import palette
from maskwright.io.ledger import Ledger
from maskwright.io.masks import stored_codes
from maskwright.io.opening import open_raster
from maskwright.io.output_names import NUMBERED_MASKS
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import Catalog, DataError, DataOptions, Problem
from maskwright.schema.classes import IGNORE, Classes, rgb_as_hex, same_classes
from maskwright.schema.painting import MAX_VALUE, NO_CLASS, Patch
from maskwright.schema.sample import Sample
from maskwright.schema.spec import is_spec
from maskwright.schema.window import blocks
from maskwright.support.console import command_line, progress, say

_PATCH_SIDE = 2048
_OVERLAP = re.compile(r"If [^.]*, pass --overlapping\.")
_NOT_FOR_PAINT = re.compile(r"--(?:images|bands|split-lists|group|spacing|partial-labels)\b")


def numbers_of(classes: Classes, store: Store) -> list[int]:
    """Each class's number in the painting. Those that it lacks are added to it."""
    _require_distinct(classes.names)
    colors = (rgb_as_hex(rgba) if rgba[3] else "#606060" for rgba in palette(classes))
    values = [item.value if item.value in range(MAX_VALUE + 1) else None for item in classes.items]
    if classes.reading == "color" and classes.background != IGNORE:
        values[classes.background] = 0
    found = zip(classes.names, colors, values, strict=True)
    return [
        store.loaded_class(name, color, None if value is None else int(value)).number for name, color, value in found
    ]


def _require_distinct(names: Sequence[str]) -> None:
    spellings = Counter(name.casefold() for name in names)
    alike = [name for name in names if spellings[name.casefold()] > 1]
    if alike:
        raise MaskwrightError(
            f"The classes {some(alike)} differ only in case, so a painting would merge them. Rename them with --classes."
        )


def read_labels(images: Path, options: DataOptions) -> Catalog:
    """As `check` reads them, without what only matters for training. Advice on a flag that `paint` lacks says where it goes."""

    def for_paint(problem: Problem) -> Problem:
        message = _OVERLAP.sub("In a painting, a pixel has one class.", problem.message)
        problem = replace(problem, message=message.replace("file --no-overlapping", "file"))
        flags = dict.fromkeys(_NOT_FOR_PAINT.findall(problem.message))
        if not flags or is_spec(Path(options.masks[0])):
            return problem
        given = {name: value for name, value in options.flags().items() if name != "skip_bad"}
        check = command_line("check", images, **given, write_spec="labels.yaml")
        remedy = f"Only `check` takes {some(flags)}: add it to `{check}`, then read the labels with --masks labels.yaml alone."
        return replace(problem, message=f"{problem.message} {remedy}")

    def with_classes(pattern: str) -> str:
        """The numbered masks of `predict` come with the masks of classes that they lie beside."""
        path = images / pattern
        return str(path.parent) if path.name == NUMBERED_MASKS and Ledger.is_in(path.parent) else pattern

    say(f"Reading {images}")
    try:
        masks = tuple(map(with_classes, options.masks))
        overlapping = None if any(is_spec(Path(one)) for one in masks) else False
        catalog = read_catalog(images, options.replace(masks=masks, overlapping=overlapping), split="all")
    except DataError as error:
        raise DataError(error.summary, tuple(map(for_paint, error.problems))) from None
    problems = [for_paint(one) for one in catalog.problems if matters_beyond_training(one)]
    tell(catalog.assumptions, problems, skip_bad=options.skip_bad)
    return catalog


def load_labels(catalog: Catalog, store: Store, gallery: Gallery) -> None:
    """Store the label of each image that has never been painted on, as one fill."""
    keys = {sources.path: key for key, sources in gallery.sources.items()}
    samples = [one for one in catalog.samples if one.image in keys and not store.has_had_strokes(keys[one.image])]
    if not samples:
        return
    ledger_of = cache(Ledger.around)
    masks = {one: path for one in samples for path in one.sources.label_files[:1]}
    ledgers = {one: ledger_of(path.parent) for one, path in masks.items() if ledger_of(path.parent).lists(path)}
    written = ledger_of(masks[samples[0]].parent).classes_of(masks.values()) if samples[0] in ledgers else None
    is_named = written and not written.overlap and catalog.objects is None
    classes = _named_as(written, catalog.classes) if written and is_named else catalog.classes
    numbers = np.array([*numbers_of(classes, store), NO_CLASS], np.uint8)  # IGNORE picks the last.
    objects = 0
    with progress("Loading labels", len(samples)) as advance:
        for sample in samples:
            ledger = ledgers.get(sample)
            numbered = ledger.numbered_mask(masks[sample]) if ledger and catalog.options.objects is not False else None
            patches, new = store.with_new_ids(list(_patches(sample, catalog, numbers, numbered)))
            store.add(
                keys[sample.image], new_fill(), patches, "model" if sample.is_model_made else "file", new_objects=new
            )
            objects += len(new)
            advance()
    with_objects = f", with {count(objects, 'object')}" if objects else ""
    say(f"Loaded the labels of {count(len(samples), 'image')}{with_objects}.")


def _named_as(written: Classes, classes: Classes) -> Classes:
    """Masks from `predict` have the names and colours of their model's classes."""
    items = list(classes.items)
    for index, other in same_classes(classes, written).items():
        items[index] = written.items[other]
    return classes.replace(items=tuple(items))


def _patches(sample: Sample, catalog: Catalog, numbers: np.ndarray, numbered: Path | None) -> Iterator[Patch]:
    """`numbered` is the mask of objects that `predict` wrote beside the sample's label."""
    with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
        mask = reader.enter_context(open_raster(numbered)) if numbered else None
        for window in blocks(sample.height, sample.width, _PATCH_SIDE):
            labels = reader.labels(window)
            objects = stored_codes(mask, window) if mask else reader.numbers(window, labels)
            yield Patch.of(numbers[labels], window, objects)
