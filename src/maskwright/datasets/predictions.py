"""Predicted masks, paired with their labels and read under the labels' classes."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from maskwright.datasets.classes.predicted import align_predictions
from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.listing import is_picture, is_raster, list_files
from maskwright.datasets.layout.pairing import match_names
from maskwright.datasets.lone_masks import read_masks
from maskwright.datasets.truth import Truth, read_truth
from maskwright.errors import FileError, count
from maskwright.runs.ledger import Ledger
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import Classes
from maskwright.schema.sample import Sources
from maskwright.schema.spec import is_spec
from maskwright.support.files import DERIVED

_Fits = dict[Path, list[Path]]
"""For each prediction, the keys of the labels that it fits."""


@dataclass(frozen=True)
class MaskPair:
    predicted: Sources
    truth: Sources
    name: str
    group: str
    numbered: Path | None = None
    """The objects that `predict` wrote with this mask."""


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
    files = [predicted] if predicted.is_file() else list_files(predicted)
    predictions = [path for path in files if is_picture(path)] or [path for path in files if is_raster(path)]
    if not predictions:
        raise FileError(predicted, "holds no masks. Pass the folder that the predictions were written to.")
    split = None if split in (None, "all") else path_words.SPLITS.get(split, split)
    found = read_truth(truth, set(predictions), options, split, notes)

    folder = predicted.parent if predicted.is_file() else predicted
    if predicted.is_file() and truth.is_file() and not is_spec(truth):
        matches = {predicted: list(found.labels)}
    else:
        matches = _match(predictions, folder, found, notes.root)
    paired = _one_to_one(matches, found, notes)
    # What `predict` numbers lies in a subfolder that is marked as derived. Its other masks hold classes.
    ledger = Ledger(folder) if _is_derived(folder) else Ledger.around(folder)
    written_classes = ledger.classes_of(paired)
    their_notes = Notes(notes.root)
    as_objects = DataOptions(objects=False if written_classes else _may_be_numbered(found, options))
    try:
        masks = read_masks(list(paired), files, folder, as_objects, their_notes, found.classes)
    finally:  # Plain masks are as good as numbered ones.
        notes.problems += [one for one in their_notes.problems if not as_objects.objects or one.kind != "objects"]
    for text in their_notes.assumptions:
        notes.assume(text)
    if masks is None:
        raise notes.stop("unpaired", f"No readable prediction in {predicted} has the name of a label.")

    classes, predicted_classes = align_predictions(masks, written_classes, found.classes, notes)
    pairs = tuple(
        MaskPair(Sources((), label), *found.labels[paired[label.path]], ledger.numbered_mask(label.path))
        for label in masks.facts
    )
    return Comparison(pairs, classes, predicted_classes, found.bands, notes)


def _is_derived(folder: Path) -> bool:
    return any((one / DERIVED).exists() for one in (folder, *folder.parents))


def _may_be_numbered(truth: Truth, options: DataOptions) -> bool | None:
    """Predictions can number objects only of one class. With None, their values decide."""
    if len(truth.classes) != 2:
        return False
    if options.ignore:  # A further value may be a class that is ignored.
        return None
    return any(one.sources.has_objects for one in truth.labels.values()) or None


def _match(predictions: list[Path], folder: Path, truth: Truth, root: Path) -> _Fits:
    """By the images' names, and else by the masks'. Folders count as if the predictions lay in the truth's folder."""
    as_if_inside = {root / path.relative_to(folder): path for path in predictions}
    matches = match_names(as_if_inside, truth.labels, root)
    unmatched = [path for path, fits in matches.items() if not fits]
    if unmatched:
        labels = {key: true.sources.label for key, true in truth.labels.items()}
        keys = {label.path: key for key, label in labels.items() if label and label.shapes is None}
        for path, masks in match_names(unmatched, keys, root).items():
            matches[path] = [keys[mask] for mask in masks]
    return {as_if_inside[path]: fits for path, fits in matches.items()}


def _one_to_one(matches: _Fits, truth: Truth, notes: Notes) -> dict[Path, Path]:
    claims = Counter(key for fits in matches.values() for key in fits)
    contested = [path for path, fits in matches.items() if len(fits) > 1 or any(claims[key] > 1 for key in fits)]
    if contested:
        message = "These predictions and labels do not pair one to one. Choose with --masks."
        raise notes.stop("duplicate", message, *contested)
    spare = [path for path, fits in matches.items() if not fits]
    if spare:
        notes.warn("unpaired", f"{count(len(spare), 'prediction')} with no label will not be scored.", *spare)
    absent = [key for key in truth.labels if key not in claims]
    if absent:
        message = f"{count(len(absent), 'label')} with no prediction. Add them, or name a --split."
        notes.error("unpaired", message, *absent)
    return {path: fits[0] for path, fits in matches.items() if fits}
