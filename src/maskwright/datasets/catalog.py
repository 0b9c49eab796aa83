"""From what a command is given as its data, a folder or a spec file, to a Catalog."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from maskwright.datasets.classes.align import align
from maskwright.datasets.loader import load, usable_images
from maskwright.datasets.pairs import PairReader
from maskwright.datasets.spec_classes import class_table, with_names_of_labels
from maskwright.datasets.spec_reading import read_spec
from maskwright.datasets.volume_set import tell_of_geometry
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataError, DataOptions, Notes, Problem
from maskwright.schema.spec import DatasetSpec, is_spec

_KEY_OF_FLAG = {
    "images": "pairs",
    "masks": "pairs",
    "missing-labels": "pairs",
    "classes": "classes",
    "ignore": "ignore",
    "bands": "bands",
    "split-lists": "splits",
    "group": "groups",
    "class-field": "labels",
    "objects": "labels",
    "no-objects": "labels",
    "spacing": "spacing",
}
"""The key of a spec that says what each flag for reading a folder does."""


def read_catalog(
    root: Path, options: DataOptions, model: Card | None = None, *, split: str | None = None, by_value: bool = False
) -> Catalog:
    """Read and check every file. Pairs with an error are left out, and the error is among the catalog's problems.

    For a `model`, the data is read in the same way, and its classes are then aligned to the model's.
    If the data has the `split` that is asked for, or that is `all`, its splits stay as they are.
    With `by_value`, the class files in a folder are passed over.
    """
    root = Path(os.path.abspath(root))
    if is_spec(root):
        return _from_spec(root, options, model, split)
    if len(options.masks) == 1 and is_spec(named := Path(options.masks[0])):
        path = Path(os.path.abspath(named if named.exists() else root / named))
        catalog = _from_spec(path, options.replace(masks=()), model, split)
        if not catalog.spec.root.samefile(root):
            raise FileError(path, f"is a spec of {catalog.spec.root}, and not of {root}. Change its `root`.")
        return catalog

    from maskwright.datasets.accounting import account_for_files
    from maskwright.datasets.inference import infer_spec

    notes = Notes(root)
    spec, reader, files, unscored = infer_spec(options, model, notes, by_value=by_value)
    catalog = load(spec, reader, root, options, model, split)
    account_for_files(files, catalog.samples, options, notes)
    left_out = notes.unused(catalog.samples)
    return replace(
        catalog,
        unscored=unscored,
        assumptions=tuple(notes.assumptions),
        problems=tuple(notes.problems),
        left_out=left_out,
    )


def _from_spec(path: Path, options: DataOptions, model: Card | None, split: str | None) -> Catalog:
    spec, notes = read_spec(path)
    _refuse_moot_flags(options, spec)
    notes.assume(f"{count(len(spec.pairs), 'pair')}, as {path.name} states them.")
    reader = PairReader(notes, spec.spacing)
    unscored = frozenset[int]()
    try:
        spec = with_names_of_labels(spec, reader)
        if model:
            spec = _with_bands_of(model, spec)
        usable = usable_images(spec, reader, model)
        tell_of_geometry(usable, notes)
        images = {facts.image for facts in usable}
        spec = replace(spec, pairs=tuple(pair for pair in spec.pairs if pair.image in images))
        if model:
            classes, unscored = align(class_table(spec, usable), model.classes, options, notes)
            spec = replace(spec, classes=classes)
        catalog = load(spec, reader, path, options.replace(spacing=spec.spacing), model, split)
    except DataError as error:
        raise DataError(f"Cannot read {path}:", _pointing_to_lines(error.problems, spec)) from None
    problems = _pointing_to_lines(notes.problems, spec)
    return replace(
        catalog,
        unscored=unscored,
        assumptions=tuple(notes.assumptions),
        problems=problems,
        left_out=notes.unused(catalog.samples),
    )


def _refuse_moot_flags(options: DataOptions, spec: DatasetSpec) -> None:
    """A run has the spec's own spacing on record among its flags."""
    given = [name.replace("_", "-") for name in options.flags() if name != "skip_bad"]
    given = ["no-objects" if flag == "objects" and not options.objects else flag for flag in given]
    moot = [flag for flag in given if flag != "spacing" or options.spacing != spec.spacing]
    if moot:
        raise MaskwrightError(
            f"A spec states how its data is read, so leave out {some(f'--{flag}' for flag in moot)}. {_instead(moot, spec)}"
        )


def _pointing_to_lines(problems: Iterable[Problem], spec: DatasetSpec) -> tuple[Problem, ...]:
    """Where a message's remedy is a flag, it also says which line of the spec takes that flag's place."""
    pointing = []
    for problem in problems:
        flags = [flag for flag in re.findall(r"--([a-z-]+)", problem.message) if flag in _KEY_OF_FLAG]
        pointing.append(replace(problem, message=f"{problem.message} {_instead(flags, spec)}") if flags else problem)
    return tuple(pointing)


def _instead(flags: Iterable[str], spec: DatasetSpec) -> str:
    keys = dict.fromkeys(_KEY_OF_FLAG[flag] for flag in flags)
    return f"With a spec, set {' and '.join(f'`{key}` in {spec.places[key]}' for key in keys)} instead."


def _with_bands_of(model: Card, spec: DatasetSpec) -> DatasetSpec:
    """A spec that chooses no bands leaves the choice to the model."""
    stated, trained = spec.bands, model.bands
    is_alike = (
        stated.chosen_names == trained.chosen_names
        if stated.names and trained.names
        else stated.chosen == trained.chosen
    )
    if not is_alike and stated.chosen != tuple(range(stated.count)):
        cause = "chooses other bands than the model trained on. Leave out `use`."
        raise FileError(spec.places["bands"], f"`bands` {cause}")
    return replace(spec, bands=trained)
