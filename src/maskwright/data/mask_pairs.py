"""Predicted masks and their ground truth, paired and read under the same classes, for `score`."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from maskwright.data import notes
from maskwright.data.align import (
    Aligned,
    ClassTable,
    FoundClass,
    Matches,
    as_anomalies,
    do_not_fit,
    match_classes,
    unfit_classes,
    with_matches,
)
from maskwright.data.ground_truth import LoneMasks, Truth, by_top_folder, read_masks, read_truth
from maskwright.data.infer import path_words
from maskwright.data.infer.class_files import Entry
from maskwright.data.infer.pairing import images_of_cases, match_names, plain_name
from maskwright.data.listing import is_image_file, is_raster, list_files
from maskwright.data.overlaps import (
    align_held,
    follows_model,
    is_scored_class,
)
from maskwright.data.scan import scan_masks
from maskwright.data.text import fold
from maskwright.errors import FileError, count, some
from maskwright.io.ledger import Ledger
from maskwright.io.output_names import class_folders
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import IGNORE, WHITE, Class, Classes, code_of, display_color, is_placeholder
from maskwright.schema.sample import Label, Sources
from maskwright.schema.scores import are_anomalies
from maskwright.schema.spec import Bands, is_spec
from maskwright.support.files import DERIVED, stem_of

_Fits = dict[Path, list[Path]]
"""For each prediction, the keys of the labels that it fits."""


def align_predictions(masks: LoneMasks, written: Classes | None, truth: Classes) -> tuple[Classes, Classes]:
    """The classes for reading the labels, and the same for reading the predictions.

    `written` are the classes of the model, if `predict` wrote these masks and has left that on record.
    """
    held = {code for mask in masks.facts.values() if not mask.lossy for code in mask.visible_codes.tolist()}
    target = _as_predictions_hold(truth, held)
    if written:
        void = [written.void]
        implied = {
            code_of(c.value): Entry(c.name) for c in written.items if written.drawn or not is_placeholder(c, written)
        }
    else:
        void = [code for code in held if truth.reading != "color" and target.table.get(code) == IGNORE]
        implied = {}
    with notes.collecting() as theirs:
        predicted = masks.classes(DataOptions(ignore=tuple(map(str, void))), target, implied)
    notes.current().problems += theirs.problems
    matches = match_classes(predicted, target)
    extra = unfit_classes(predicted, matches)
    if not extra:
        return truth, with_matches(predicted, matches, truth.items)
    if not _are_extra_classes(extra, predicted, matches, truth):
        remedy = "Save both alike, or put a classes.txt with the labels' names beside the predictions."
        raise do_not_fit(predicted, truth, extra, remedy, ("predictions", "labels"))
    shown = some(found.name or found.value for found in extra)
    notes.warn("values", f"Only the predictions contain {shown}; each scores 0.")
    return _with_extra_classes(truth, predicted, matches, extra)


def _as_predictions_hold(truth: Classes, held: set[int]) -> Classes:
    """Predictions hold the classes' values, after any renumbering. In masks of 0 and 255 alone, 255 is the object."""
    table = {code_of(truth.void): IGNORE} | truth.table | truth.by_value
    white = WHITE if truth.reading == "color" else 255
    if len(truth) == 2 and held <= {0, 255, WHITE} and table.get(white) == IGNORE:
        del table[white]
    return truth.replace(table=table)


def _are_extra_classes(extra: list[FoundClass], predicted: ClassTable, matches: Matches, truth: Classes) -> bool:
    """A model may predict a class that these labels lack. If nothing fits but the background, it is another encoding."""
    unnamed = [found for found in extra if found.name is None]
    saved_alike = (predicted.classes.reading == "color") == (truth.reading == "color")
    if unnamed and (not saved_alike or any(code_of(found.value) in truth.table for found in unnamed)):
        return False
    others_fit = any(code_of(found.value) != 0 and index != IGNORE for found, index in matches.items())
    return others_fit or len(truth) == 1 or len(extra) == len(unnamed) == 1


def _with_extra_classes(
    truth: Classes, predicted: ClassTable, matches: Matches, extra: list[FoundClass]
) -> tuple[Classes, Classes]:
    color = display_color(len(truth))
    added = {found: Class(name=found.name or str(found.value), value=found.value, color=color) for found in extra}
    items = tuple(sorted([*truth.items, *added.values()], key=lambda item: code_of(item.value)))
    new_index = {IGNORE: IGNORE} | {index: items.index(item) for index, item in enumerate(truth.items)}
    matches = {found: new_index[index] for found, index in matches.items()}
    matches |= {found: items.index(item) for found, item in added.items()}
    table = {code: new_index[index] for code, index in truth.table.items()}
    return truth.replace(items=items, table=table), with_matches(predicted, matches, items)


@dataclass(frozen=True)
class MaskPair:
    predicted: Sources
    truth: Sources
    name: str
    group: str
    numbered: Path | None = None
    """The objects that `predict` wrote with this mask."""
    by_class: tuple[Path | None, ...] = ()
    """Where each class has a mask of its own. Only one that is not scored may have none."""


@dataclass(frozen=True)
class Comparison:
    pairs: tuple[MaskPair, ...]
    classes: Classes
    """For reading the truth."""
    predicted_classes: Classes
    """The same classes, for reading the predictions."""
    bands: Bands | None
    """None if the truth came without its images."""
    unscored: frozenset[int] = frozenset()
    are_ours: bool = False
    """Whether `predict` wrote the masks of each class, and so marked where an image has no data."""


def read_mask_pairs(predicted: Path, truth: Path, options: DataOptions, split: str | None) -> Comparison:
    """`truth` is a mask, a folder of masks, or a whole data set in any layout. It becomes the notes' root."""
    predicted, truth = Path(os.path.abspath(predicted)), Path(os.path.abspath(truth))
    notes.current().root = truth.parent if truth.is_file() else truth
    files = [predicted] if predicted.is_file() else list_files(predicted)
    predictions = [path for path in files if is_image_file(path)] or [path for path in files if is_raster(path)]
    if not predictions:
        raise FileError(predicted, "contains no masks. Pass the folder that the predictions were written to.")
    split = None if split in (None, "all") else path_words.SPLITS.get(split, split)
    folder = predicted.parent if predicted.is_file() else predicted
    # What `predict` numbers lies in a subfolder that is marked as derived. Its other masks hold classes.
    ledger = Ledger(folder) if _is_derived(folder) else Ledger.around(folder)
    model = _written_classes(ledger, folder, list(filter(ledger.lists, predictions)))
    model = model if model and model.overlap else None
    found = read_truth(truth, set(predictions), _for_model(options, model, is_spec(truth)), split)

    def pair(paths: Collection[Path]) -> dict[Path, Path]:
        if predicted.is_file() and truth.is_file() and not is_spec(truth):
            return _one_to_one({predicted: list(found.labels)}, found)
        return _one_to_one(_match(paths, folder, found, notes.root()), found)

    if model or found.classes.overlap:
        return _overlapping(predictions, folder, found, _aligned(found, model, options), model, pair)
    paired = pair(predictions)
    written_classes = _written_classes(ledger, folder, list(paired))
    as_objects = DataOptions(objects=False if written_classes else _may_be_numbered(found, options))
    with notes.collecting() as theirs:
        masks = read_masks(list(paired), files, folder, as_objects, found.classes)
    notes.current().problems += theirs.problems
    notes.assume(*theirs.assumptions)
    if masks is None:
        raise notes.stop("unpaired", f"No readable prediction in {predicted} has the name of a label.")

    of_anomalies = written_classes is not None and are_anomalies(written_classes.names)
    true_classes = as_anomalies(found.classes, written_classes) if of_anomalies else found.classes
    if written_classes and written_classes != ledger.classes_of(paired):
        classes, predicted_classes = true_classes, _as_the_object(written_classes, true_classes)
    else:
        classes, predicted_classes = align_predictions(masks, written_classes, true_classes)
    pairs = tuple(
        MaskPair(Sources((), label), *found.labels[paired[label.path]], ledger.numbered_mask(label.path))
        for label in masks.facts
    )
    return Comparison(pairs, classes, predicted_classes, found.bands)


def _written_classes(ledger: Ledger, folder: Path, masks: list[Path]) -> Classes | None:
    """Those of the model that wrote these. The folder of one of its classes that overlap holds ordinary masks."""
    classes = ledger.classes_of(masks)
    if classes is None or not classes.overlap or Ledger.is_in(folder):
        return classes
    top, folders = ledger.name_of(masks[0]).partition("/")[0], class_folders(classes)
    return classes.binary(folders.index(top)) if top in folders else classes


def _as_the_object(binary: Classes, truth: Classes) -> Classes:
    """For reading the masks of one of the classes that overlap, against labels of one class."""
    if len(truth) != 2 or truth.background == IGNORE:
        message = (
            f"These masks contain only {binary.names[1]}. Give the labels of that class, or the folder above them."
        )
        raise notes.stop("classes", message)
    indices = {IGNORE: IGNORE, 0: truth.background, 1: 1 - truth.background}
    return binary.replace(
        items=truth.items, table={code: indices[at] for code, at in binary.as_written().table.items()}
    )


def _for_model(options: DataOptions, model: Classes | None, is_for_spec: bool) -> DataOptions:
    """As `evaluate` reads labels for a model whose classes overlap. To ignore one of those is not to score it."""
    if model is None:
        return options
    options = options.replace(ignore=tuple(text for text in options.ignore if not is_scored_class(text, model)))
    return options if is_for_spec else follows_model(options, model)


def _aligned(truth: Truth, model: Classes | None, options: DataOptions) -> Aligned:
    if model is None:
        return Aligned(truth.classes, frozenset())
    if not truth.classes.overlap:
        raise notes.stop("classes", "The model's classes overlap. Set `overlapping: true` in the spec.")
    labels = [one.sources.label for one in truth.labels.values() if one.sources.label]
    are_label_maps = all(label.is_plain_mask or not label.files for label in labels)
    is_stated = bool(options.overlapping)
    return align_held(
        truth.classes, model, truth.held, options.ignore, are_label_maps=are_label_maps, is_stated=is_stated
    )


def _overlapping(
    predictions: list[Path],
    folder: Path,
    truth: Truth,
    aligned: Aligned,
    model: Classes | None,
    pair: Callable[[Collection[Path]], dict[Path, Path]],
) -> Comparison:
    """From a folder for each class, or else from label maps whose values lie in regions."""
    classes, folders = aligned.classes, [fold(name) for name in class_folders(aligned.classes)]
    by_image = {
        key: by_class
        for key, own in by_top_folder(predictions, folder).items()
        if any(by_class := tuple(map({fold(top): path for top, path in own.items()}.get, folders)))
    }
    if not by_image:
        labels = [one.sources.label for one in truth.labels.values() if one.sources.label and one.sources.label.files]
        if not (model.nested if model else all(label.is_plain_mask for label in labels)):
            message = f"The classes overlap, so the predictions need a folder of masks for each: {some(class_folders(classes), 12)}."
            raise notes.stop(
                "layout", message + " If they have one class in each pixel, pass --no-overlapping." * (not model)
            )
        notes.assume("The predictions are label maps, whose values belong to the same regions as in the labels.")
        values = model or classes
        pairs = (MaskPair(Sources((), Label(path)), *truth.labels[key]) for path, key in pair(predictions).items())
        table = {code_of(model.void): IGNORE} | model.table if model else classes.table
        return Comparison(tuple(pairs), classes, values.replace(table=table), truth.bands, aligned.unscored)

    others = {top for own in by_top_folder(predictions, folder).values() for top in own if fold(top) not in folders}
    if others and not model:
        notes.warn("classes", f"The labels have no class {some(sorted(others))}, so those folders are not scored.")
    if not model:
        _refuse_two_levels(by_image.values())
    complete = []
    for image, key in pair(by_image).items():
        masks = by_image[image]
        first = next(filter(None, masks))
        if lacking := [classes.names[at] for at, path in enumerate(masks) if not path and at not in aligned.unscored]:
            notes.error(
                "unpaired", f"The folder of {some(lacking)} has no such mask. Add it, even if it is empty.", first
            )
        else:
            complete.append(MaskPair(Sources((), Label(first)), *truth.labels[key], by_class=masks))
    return Comparison(
        tuple(complete), classes, classes.binary(0).as_written(), truth.bands, aligned.unscored, are_ours=bool(model)
    )


def _refuse_two_levels(images: Iterable[tuple[Path | None, ...]]) -> None:
    """`predict` writes 255 for the class and 1 for no data. Other tools write 1 for the class and 255 for no data."""
    for of_class in zip(*images, strict=True):
        with notes.collecting():  # Scoring names the files that cannot be read.
            masks = scan_masks([Label(path) for path in of_class if path], {}).values()
        with_ones = [mask.path for mask in masks if set(mask.visible_codes.tolist()) - {0, 255} == {1}]
        if with_ones and any(255 in mask.visible_codes for mask in masks):
            message = (
                "The masks of one class contain both 1 and 255, and either could mean no data. If `predict` wrote them, "
                "score its own folder, which has a hidden record of that. Otherwise save them with two values."
            )
            raise notes.stop("ambiguous", message, *with_ones)


def _is_derived(folder: Path) -> bool:
    return any((one / DERIVED).exists() for one in (folder, *folder.parents))


def _may_be_numbered(truth: Truth, options: DataOptions) -> bool | None:
    """Predictions can number objects only of one class. With None, their values decide."""
    if len(truth.classes) != 2:
        return False
    if options.ignore:  # A further value may be a class that is ignored.
        return None
    return any(one.sources.has_objects for one in truth.labels.values()) or None


def _match(predictions: Collection[Path], folder: Path, truth: Truth, root: Path) -> _Fits:
    """By the images' names, and else by the masks'. Folders count as if the predictions lay in the truth's folder."""
    as_if_inside = {root / path.relative_to(folder): path for path in predictions}
    matches = match_names(as_if_inside, truth.labels, root)
    unmatched = [path for path, fits in matches.items() if not fits]
    if unmatched:
        labels = {key: true.sources.label for key, true in truth.labels.items()}
        keys = {label.path: key for key, label in labels.items() if label and label.shapes is None}
        for path, masks in match_names(unmatched, keys, root).items():
            matches[path] = [keys[mask] for mask in masks]
        nameless = [path for path in unmatched if not matches[path] and not plain_name(stem_of(path))]
        matches |= images_of_cases(nameless, list(truth.labels), root)
        unclaimed = set(truth.labels).difference(*matches.values())
        matches |= _in_cases([path for path in unmatched if not matches[path]], sorted(unclaimed), root)
    return {as_if_inside[path]: fits for path, fits in matches.items()}


def _in_cases(predictions: list[Path], keys: Iterable[Path], root: Path) -> _Fits:
    """`case1/seg.png` has no name of its own, so it fits `case1.png` and `case1/ct.png`."""
    fits: _Fits = {}
    nameless = [key for key in keys if not plain_name(stem_of(key))]
    for key, paths in images_of_cases(nameless, predictions, root).items():
        case = set(plain_name(" ".join(path_words.folders(key, root))))
        for path in paths:
            if case and case <= set(plain_name(" ".join(path.relative_to(root).parts))):
                fits.setdefault(path, []).append(key)
    return fits


def _one_to_one(matches: _Fits, truth: Truth) -> dict[Path, Path]:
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
