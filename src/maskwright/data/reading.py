"""Reading a command's data, a folder or a spec file, into a Catalog, and saying how it was read."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from maskwright.data import notes
from maskwright.data.align import align, as_anomalies
from maskwright.data.loader import PairReader, load, tell_of_geometry, usable_images
from maskwright.data.overlaps import align_overlapping, as_overlapping, follows_model
from maskwright.data.scan import find_band
from maskwright.data.spec.reading import class_table, read_spec, with_names_of_labels
from maskwright.data.splits.holdout import as_in_run, split_to_train_on
from maskwright.data.text import fold
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.schema.catalog import Catalog, DataError, DataOptions, Problem, are_skippable, warning_lines
from maskwright.schema.classes import UNNAMED_OBJECT
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.run_record import DataRecord, run_data
from maskwright.schema.sample import Label
from maskwright.schema.spec import FILE_NAME, FOLDER_NAME, ONE_CLASS, DatasetSpec, Layers, is_spec
from maskwright.support.console import say
from maskwright.support.files import PathLike
from maskwright.support.memory import rare_full_collections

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
    "overlapping": "overlapping",
    "no-overlapping": "overlapping",
    "spacing": "spacing",
    "partial-labels": "partial_labels",
    "unannotated": "partial_labels",
}
"""The key of a spec that says what each flag for reading a folder does."""
_MAX_WARNINGS = 12
_HASH = re.compile(r"([0-9a-f]{8})[0-9a-f]{24,}")
"""Some data sets name their files so."""


@rare_full_collections()
def read_catalog(
    root: Path,
    options: DataOptions,
    model: ModelConfig | None = None,
    *,
    split: str | None = None,
    by_value: bool = False,
    is_stored: bool = False,
) -> Catalog:
    """Read and check every file. Pairs with an error are left out, and the error is among the catalog's problems.

    For a `model`, the data is read in the same way, and its classes are then aligned to the model's.
    If the data has the `split` that is asked for, or that is `all`, its splits stay as they are.
    With `by_value`, the class files in a folder are passed over. Data that `is_stored` is a run's own.
    """
    root = Path(os.path.abspath(root))
    if model and model.model.detects_anomalies:
        options = options.replace(anomaly=True)
    if is_spec(root):
        return _from_spec(root, options, model, split, is_stored=is_stored)
    if len(options.masks) == 1 and is_spec(named := Path(options.masks[0])):
        path = Path(os.path.abspath(named if named.exists() else root / named))
        catalog = _from_spec(path, options.replace(masks=()), model, split, is_stored=is_stored)
        if not catalog.spec.root.samefile(root):
            raise FileError(path, f"is a spec of {catalog.spec.root}, and not of {root}. Change its `root`.")
        return catalog

    from maskwright.data.infer.spec import infer_spec
    from maskwright.data.infer.unused_files import account_for_files

    with notes.collecting(root, is_stored=is_stored):
        spec, reader, files, unscored = infer_spec(options, model, by_value=by_value)
        catalog = load(spec, reader, root, options, model, split)
        account_for_files(files, catalog.samples, options)
        warn_of_unused_flags(options, [sample.sources.label for sample in catalog.samples if sample.sources.label])
        return _with_notes(catalog, unscored)


def warn_of_unused_flags(options: DataOptions, labels: Sequence[Label]) -> None:
    """Those that only some kinds of label have a use for. The others fail, or warn, where they are applied."""
    specs = [label.spec for label in labels if label.spec]
    by_path = any(isinstance(label.form, Layers) for label in labels)
    is_field_used = {
        FILE_NAME: by_path or any(file.class_name for spec in specs for file in spec.files),
        FOLDER_NAME: by_path,
        ONE_CLASS: bool(specs) and all(set(label.names or ()) <= {UNNAMED_OBJECT} for label in labels),
    }.get(options.class_field or "") or any(spec.format.class_field for spec in specs)
    if options.class_field and not is_field_used:
        cause = "these labels give their classes in another way. To merge or rename classes, use --classes."
        notes.warn("unused-flag", f"--class-field {options.class_field} has no effect: {cause}")
    if options.objects and not any(label.are_objects for label in labels):
        cause = "it takes shapes, a file for each object, or masks of exact values, with no JPEG noise or soft edges."
        notes.warn("unused-flag", f"--objects has no effect: {cause}")
    if (
        options.missing_labels == "background"
        and all(label.files for label in labels)
        and not (by_path and options.overlapping)
    ):
        notes.assume("--missing-labels has no effect: no image without a label file is taken for background.")


def _with_notes(catalog: Catalog, unscored: frozenset[int]) -> Catalog:
    noted = notes.current()
    return replace(
        catalog,
        unscored=unscored,
        assumptions=tuple(noted.assumptions),
        problems=tuple(noted.problems),
        left_out=notes.unused(catalog.samples),
    )


def _from_spec(
    path: Path, options: DataOptions, model: ModelConfig | None, split: str | None, *, is_stored: bool
) -> Catalog:
    with notes.collecting(path.parent, is_stored=is_stored):
        spec = read_spec(path)
        _refuse_moot_flags(_without_unscored(options, model) if model else options, spec)
        try:
            catalog = _load_spec(spec, path, options, model, split)
        except DataError as error:
            raise DataError(f"Cannot read {path}:", _pointing_to_lines(error.problems, spec)) from None
    return replace(catalog, problems=_pointing_to_lines(catalog.problems, spec))


def _load_spec(
    spec: DatasetSpec, path: Path, options: DataOptions, model: ModelConfig | None, split: str | None
) -> Catalog:
    notes.assume(f"{count(len(spec.pairs), 'pair')}, as {path.name} states them.")
    if model and spec.overlapping not in (None, model.classes.overlap):
        cause = f"the model's classes {'overlap' if model.classes.overlap else 'do not overlap'}, unlike this spec's."
        raise FileError(spec.places["overlapping"], f"{cause} Change `overlapping`, and the classes to fit.")
    stated = DataOptions(
        overlapping=spec.overlapping,
        objects=any(pair.label.format.objects for pair in spec.pairs),
        partial_labels=tuple(spec.partial_labels),
        anomaly=options.anomaly,
    )
    overlapping = bool(follows_model(stated, model.classes if model else None).overlapping)
    reader = PairReader(spec.spacing, overlapping=overlapping)
    unscored = frozenset[int]()
    spec = with_names_of_labels(spec, reader)
    if model:
        spec = _with_bands_of(model, spec)
    usable = usable_images(spec, reader, model)
    if spec.ct_bands and not any(facts.raster.scan for facts in usable):
        raise FileError(spec.places["bands"], "`ct` is for volumes, and these images are 2-D. Delete it.")
    tell_of_geometry(usable)
    images = {facts.image for facts in usable}
    spec = replace(spec, pairs=tuple(pair for pair in spec.pairs if pair.image in images))
    if options.anomaly:
        spec = replace(spec, classes=as_anomalies(class_table(spec, usable).classes, model.classes if model else None))
    elif model and overlapping:
        own = spec.classes if spec.overlapping else as_overlapping(spec.classes, is_label_map=False)
        labelled = [facts for facts in usable if not facts.is_empty]
        classes, unscored = align_overlapping(
            own, model.classes, labelled, options.ignore, is_stated=bool(spec.overlapping)
        )
        spec = replace(spec, classes=classes)
    elif model:
        remedy = (
            f"In {spec.places['classes']}, give each the `name` that it has in the model, or move it to `ignore`. "
            "A model keeps the names that it trained with."
        )
        classes, unscored = align(class_table(spec, usable), model.classes, options, remedy)
        spec = replace(spec, classes=classes)
    return _with_notes(load(spec, reader, path, options.replace(spacing=spec.spacing), model, split), unscored)


def _without_unscored(options: DataOptions, model: ModelConfig) -> DataOptions:
    """For a model, `--ignore` says which of its classes are not scored, and nothing of how the data is read."""
    unknown = [name for name in options.ignore if fold(name) not in map(fold, model.classes.names)]
    if unknown:
        names = some(model.classes.names, 30)
        raise MaskwrightError(
            f"With a spec, --ignore takes names of the model's classes: {names}. Not {some(unknown)}."
        )
    return options.replace(ignore=())


def _refuse_moot_flags(options: DataOptions, spec: DatasetSpec) -> None:
    """A run has the spec's own spacing on record among its flags, and whether its classes overlap."""
    if options.overlapping == bool(spec.overlapping):
        options = options.replace(overlapping=None)
    passed = [name.replace("_", "-") for name in options.flags() if name not in ("skip_bad", "anomaly")]
    passed = [f"no-{flag}" if getattr(options, flag, None) is False else flag for flag in passed]
    moot = [flag for flag in passed if flag != "spacing" or options.spacing != spec.spacing]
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


def _with_bands_of(model: ModelConfig, spec: DatasetSpec) -> DatasetSpec:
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


def tell(assumptions: Sequence[str], problems: Sequence[Problem], *, skip_bad: bool) -> None:
    """Say how the data was read. Errors stop the command, unless their files may be skipped."""
    for assumption in assumptions:
        say("  " + _HASH.sub(r"\1...", assumption))
    warnings = list(warning_lines(problems))
    errors = [problem for problem in problems if problem.severity == "error"]
    for warning in warnings[:_MAX_WARNINGS]:
        say(f"  {warning}")
    if len(warnings) > _MAX_WARNINGS:
        say(f"  and {count(len(warnings) - _MAX_WARNINGS, 'more warning')}; `maskwright check` lists all.")
    if errors and not (skip_bad and are_skippable(errors)):
        remedy = " Fix them, or go on without these files with --skip-bad." if are_skippable(errors) else ""
        raise DataError(f"The data has {count(len(errors), 'error')}.{remedy}", tuple(problems))
    for problem in errors:
        say(f"  skipped: {str(problem).removeprefix('error: ')}")


def read_data(
    data: PathLike,
    options: DataOptions,
    config: ModelConfig | None = None,
    *,
    by_value: bool = False,
    is_stored: bool = False,
) -> Catalog:
    """The data as it is, or with its classes aligned to those of the model of `config`."""
    say(f"Reading {data}")
    catalog = read_catalog(Path(data), options, config, by_value=by_value, is_stored=is_stored)
    tell(catalog.assumptions, catalog.problems, skip_bad=options.skip_bad)
    return catalog


def with_unlabelled(
    catalog: Catalog, source: PathLike | None, started: DataRecord | None = None, *, validated: bool = False
) -> Catalog:
    """With the images of `source` that may get pseudo-labels, which can be none.

    A run that has `started` gets those that it started with, and its splits from `with_held_out`.
    With `validated`, data that holds nothing back for validation does so, unless no unlabelled image is then left.
    """
    if source is None:
        return catalog
    from maskwright.data import unlabelled

    say(f"Reading {source}")
    path = Path(os.path.abspath(source))
    with notes.collecting(path.parent if path.is_file() else path) as noted:
        if started and started.unlabelled:
            found = unlabelled.with_those_of_run(catalog, path, started)
        else:
            found = unlabelled.with_unrelated(catalog, path, validated=validated)
    tell(noted.assumptions, noted.problems, skip_bad=catalog.options.skip_bad)
    return found


def read_for_model(
    config: ModelConfig, record: DataRecord | None, data: PathLike | None, options: DataOptions
) -> Catalog:
    """`data`, or else the run's own. The run's own data is read with the run's flags and has the run's splits."""
    asked = tuple(find_band(text, config.bands.count, config.bands.names) for text in options.bands)
    if asked and asked != config.bands.chosen:
        raise MaskwrightError("--bands cannot be changed after training: the model reads the bands that it trained on.")
    if data is None:
        if record is None:
            raise MaskwrightError(
                "This model does not know where its training data is. Name the data's folder after it."
            )
        data = run_data(record, None)[0]
    if record is None or os.path.realpath(data) != os.path.realpath(record.root):
        return read_data(data, options, config)
    stored = record.options.replace(
        classes=record.options.classes if Path(record.options.classes or "").is_file() else None
    )
    # Without the file that renamed the classes, the names beside the masks would contradict the model's.
    by_value = stored.classes != record.options.classes
    catalog = read_data(
        data, stored.replace(**options.model_dump(exclude_defaults=True)), config, by_value=by_value, is_stored=True
    )
    _refuse_other_splits(catalog, record)
    return replace(catalog, samples=tuple(as_in_run(sample, record) for sample in catalog.samples))


def _refuse_other_splits(catalog: Catalog, record: DataRecord) -> None:
    """The run's splits count, so a change to those of its spec would have no effect."""
    if not is_spec(catalog.root):
        return
    trained = split_to_train_on({sample.split for sample in catalog.samples})
    stated = {sample.name: "train" if sample.split == trained else sample.split for sample in catalog.samples}
    ours_to_choose = set() if "val" in stated.values() else set(Catalog.REFITTED)
    moved = [
        name
        for name, split in stated.items()
        if record.splits.get(name, split) != split and not {split, record.splits[name]} <= ours_to_choose
    ]
    if moved:
        cause = f"{some(moved)}: in another split than in the run."
        remedy = "Put `splits` back. To score other splits, name a copy of the spec."
        raise FileError(catalog.spec.places["splits"], f"{cause} {remedy}")
