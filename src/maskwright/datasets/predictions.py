"""Two folders of masks, predicted and true, read under one set of classes."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from maskwright.datasets.catalog import read_catalog
from maskwright.datasets.classes.class_files import side_files
from maskwright.datasets.classes.encoding import codes_as_read, find_encoding
from maskwright.datasets.classes.table import build_classes
from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.listing import is_raster, list_files, select
from maskwright.datasets.layout.pairing import match_names
from maskwright.datasets.layout.roles import split_roles
from maskwright.datasets.scan.samples import MaskFacts, survey_mask
from maskwright.datasets.shapes.formats import read_drawings
from maskwright.errors import FileError, count, some
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import IGNORE, TRANSPARENT, Class, Classes, Reading, code_of, display_color, value_of
from maskwright.schema.sample import Label, Sources
from maskwright.support.threads import in_threads


@dataclass(frozen=True)
class MaskPair:
    predicted: Path
    truth: Sources
    name: str
    group: str


@dataclass(frozen=True)
class Comparison:
    pairs: tuple[MaskPair, ...]
    classes: Classes
    """For reading the truth."""
    predicted_classes: Classes
    """The same classes, for reading the predictions."""
    bands: Bands | None
    """None if the truth came without its images."""
    notes: Notes


def read_mask_pairs(predicted: Path, truth: Path, options: DataOptions, split: str | None) -> Comparison:
    """`truth` is a mask, a folder of masks, or a whole data set in any layout."""
    predicted, truth = Path(os.path.abspath(predicted)), Path(os.path.abspath(truth))
    notes = Notes(truth.parent if truth.is_file() else truth)
    guesses = [predicted] if predicted.is_file() else [path for path in list_files(predicted) if is_raster(path)]
    if not guesses:
        raise FileError(predicted, "holds no masks. Pass the folder that the predictions were written to.")
    split = None if split == "all" else split and path_words.SPLITS.get(split, split)
    labels, classes, bands = _read_truth(truth, set(guesses), options, split, notes)

    base = predicted.parent if predicted.is_file() else predicted
    moved = {notes.root / path.relative_to(base): path for path in guesses}  # As if they lay in the truth's folder.
    matches = match_names(moved, labels, notes.root)
    if left := [path for path, fits in matches.items() if not fits]:
        owners = {own.label.path: key for key, (own, _, _) in labels.items() if own.label and own.label.shapes is None}
        matches |= {p: [owners[f] for f in fits] for p, fits in match_names(left, owners, notes.root).items()}
    if predicted.is_file() and truth.is_file():
        matches = {path: list(labels) for path in moved}
    claims = Counter(key for fits in matches.values() for key in fits)
    if torn := [moved[path] for path, fits in matches.items() if len(fits) > 1 or (fits and claims[fits[0]] > 1)]:
        raise notes.stop(
            "duplicate", "These predictions and labels do not pair one to one. Choose with --masks.", *torn
        )
    if spare := [moved[path] for path, fits in matches.items() if not fits]:
        notes.warn("unpaired", f"{count(len(spare), 'prediction')} with no label will not be scored.", *spare)
    if absent := [key for key in labels if key not in claims]:
        notes.error(
            "unpaired", f"{count(len(absent), 'label')} with no prediction. Add them, or name a --split.", *absent
        )
    pairs = [MaskPair(moved[path], *labels[fits[0]]) for path, fits in matches.items() if fits]
    facts = _survey([pair.predicted for pair in pairs], notes)
    pairs = [pair for pair in pairs if pair.predicted in facts]
    if not pairs:
        raise notes.stop("unpaired", f"No readable prediction in {predicted} has the name of a label.")
    return Comparison(tuple(pairs), *_extend(classes, list(facts.values()), notes), bands, notes)


def _survey(paths: list[Path], notes: Notes) -> dict[Path, MaskFacts]:
    facts = {}
    for path, result in zip(paths, in_threads("Reading", survey_mask, paths), strict=True):
        if isinstance(result, FileError):
            notes.error("unreadable", f"This file {result.cause}", path)
        else:
            facts[path] = result
    return facts


def _read_truth(
    truth: Path, guesses: set[Path], options: DataOptions, split: str | None, notes: Notes
) -> tuple[dict[Path, tuple[Sources, str, str]], Classes, Bands | None]:
    """Each label, its image and its group of copies, under the path that predictions are named after."""
    files = [truth] if truth.is_file() else list_files(truth, notes)
    rasters = [path for path in files if is_raster(path)]
    rasters = [path for path in rasters if path not in guesses] or rasters
    quiet = Notes(notes.root)
    images, masks = split_roles(rasters, quiet, need_masks=True)
    if options.images or (images and (masks or read_drawings(files, quiet).found)):
        catalog = read_catalog(truth, options, split=split)
        notes.assumptions += [text for text in catalog.assumptions if split or not text.startswith("Held out")]
        notes.problems += [p for p in catalog.problems if p.kind in ("stray-values", "ignore") or p.severity == "error"]
        notes.problems[:] = [problem for problem in notes.problems if problem.files or problem.kind != "classes"]
        samples = catalog.split(split) if split else catalog.samples
        if not samples:
            raise notes.stop("split", f"There is no split {split!r}. Choose from {some(catalog.splits)}.")
        return (
            {sample.image: (sample.sources, sample.name, sample.group) for sample in samples},
            catalog.classes,
            catalog.bands,
        )
    if options.masks:
        rasters = [p for glob in options.masks for p in select(notes.root, files, glob, "--masks") if is_raster(p)]
    rasters = [path for path in rasters if not split or path_words.split_of_folders(path, notes.root) == split]
    facts = list(_survey(rasters, notes).values())
    if not facts:
        raise notes.stop(
            "layout", "There are no readable masks here. For labels that are shapes, pass the whole data set."
        )
    classes = build_classes(find_encoding(facts, notes), facts, options, side_files(files, notes.root), notes)
    return (
        {mask.path: (Sources((), Label(mask.path)), notes.name(mask.path), str(mask.path)) for mask in facts},
        classes,
        None,
    )


def _extend(classes: Classes, masks: list[MaskFacts], notes: Notes) -> tuple[Classes, Classes]:
    """Add the classes that are only predicted. Predictions hold class values, which a class file may have renumbered."""
    table = classes.table | {code_of(item.value): index for index, item in enumerate(classes.items)}
    table.setdefault(code_of(classes.void), IGNORE)
    reading = classes.reading
    own = find_encoding(masks, Notes(notes.root))
    if reading != "color" and own.reading == "color":
        colors = {code_of(item.color): index for index, item in enumerate(classes.items)}
        if not classes.palette or not set(own.codes) <= colors.keys():
            raise notes.stop(
                "encoding", "The predictions are colours and the labels numbers. Save both alike.", masks[0].path
            )
        return classes, classes.replace(reading="color", table=colors, snap=own.snap)
    if reading != "color":
        reading = own.reading
    codes = own.codes if own.snap else sorted({c for m in masks for c in _codes(m, reading, notes) if c > TRANSPARENT})
    values = [code_of(item.value) for item in classes.items]
    if (
        values in ([0, 1], [0, 255])
        and (other := 256 - values[1]) in codes
        and set(codes) <= {0, other}
        and other not in classes.table
    ):
        notes.assume(f"The predictions' {other} is the labels' {values[1]}.")
        table[other] = 1
    new = [] if own.snap else [code for code in codes if code not in table]
    if new and len(values) > 1 and not any(code in table and code != 0 for code in codes) and len(new) > 1:
        shown = some(value_of(code, reading) for code in new)
        raise notes.stop(
            "encoding", f"The predictions hold {shown}, and no value of the labels. Save both alike.", masks[0].path
        )
    if new:
        notes.warn(
            "values", f"Only the predictions hold {some(value_of(code, reading) for code in new)}; each scores 0."
        )
    added = [
        Class(name=str(value_of(c, reading)), value=value_of(c, reading), color=display_color(len(values))) for c in new
    ]
    items = sorted([*classes.items, *added], key=lambda item: code_of(item.value))
    place = {IGNORE: IGNORE} | {index: items.index(item) for index, item in enumerate(classes.items)}
    truth = classes.replace(items=tuple(items), table={code: place[index] for code, index in classes.table.items()})
    guessed = {code: place[index] for code, index in table.items()} | {code_of(c.value): items.index(c) for c in added}
    return truth, truth.replace(reading=reading, table=guessed, snap=own.snap)


def _codes(mask: MaskFacts, reading: Reading, notes: Notes) -> list[int]:
    try:
        return codes_as_read(mask, reading).tolist()
    except ValueError as error:
        raise notes.stop("encoding", f"This prediction {error}", mask.path) from None
