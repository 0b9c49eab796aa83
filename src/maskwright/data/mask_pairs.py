"""Predicted masks and their ground truth, paired and read under the same classes, for `score`."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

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
from maskwright.data.facts import MaskFacts
from maskwright.data.infer import path_words
from maskwright.data.infer.class_files import Entry, side_files
from maskwright.data.infer.class_names import Drawn, Entries, name_drawn_classes
from maskwright.data.infer.classes import decide_classes
from maskwright.data.infer.globs import select_all
from maskwright.data.infer.groups import named_patients, patients_of
from maskwright.data.infer.images import only_2d, with_series
from maskwright.data.infer.instances import as_numbered, find_numbered_objects
from maskwright.data.infer.layout import with_mask_forms
from maskwright.data.infer.mask_forms import declared_segments
from maskwright.data.infer.pairing import images_of_cases, match_names, plain_name
from maskwright.data.infer.regions import classes_of_regions, find_regions
from maskwright.data.infer.roles import split_roles
from maskwright.data.infer.shapes import holds_drawings
from maskwright.data.infer.splits import own_splits
from maskwright.data.listing import is_image_file, is_raster, list_data, list_files
from maskwright.data.overlaps import (
    MUCH_OVERLAP,
    align_held,
    as_overlapping,
    follows_model,
    held_classes,
    is_scored_class,
    with_found_combinations,
)
from maskwright.data.reading import read_catalog, warn_of_unused_flags
from maskwright.data.scan import scan_masks
from maskwright.data.splits.groups import group_keys, joined
from maskwright.data.text import fold
from maskwright.errors import FileError, count, some
from maskwright.io.ledger import Ledger
from maskwright.io.opening import is_medical
from maskwright.io.output_names import class_folders
from maskwright.schema.catalog import DataError, DataOptions, Problem
from maskwright.schema.classes import IGNORE, WHITE, Class, Classes, code_of, display_color, is_placeholder
from maskwright.schema.sample import Label, Sources
from maskwright.schema.scores import are_anomalies
from maskwright.schema.spec import Bands, Layer, Layers, is_spec
from maskwright.support.files import DERIVED, stem_of

_ONLY_FOR_TRAINING = (
    "absent-class",
    "class-missing-from-split",
    "class-in-one-file",
    "duplicate",
    "duplicate-across-splits",
    "empty-mask",
    "rare-class",
    "split",
)
_Fits = dict[Path, list[Path]]
"""For each prediction, the keys of the labels that it fits."""


@dataclass(frozen=True)
class LoneMasks:
    facts: dict[Label, MaskFacts]
    class_files: list[Path]
    drawn: Drawn | None

    def classes(
        self, options: DataOptions, expected: Classes | None = None, implied: Entries | None = None
    ) -> ClassTable:
        form = next(iter(self.facts)).form
        masks = list(self.facts.values())
        return decide_classes(
            masks, options, self.class_files, drawn=self.drawn, expected=expected, form=form, implied=implied
        )


def read_masks(
    paths: list[Path],
    files: list[Path],
    folder: Path,
    options: DataOptions,
    expected: Classes | None = None,
    *,
    by_class: bool = False,
) -> LoneMasks | None:
    """`files` are all that lie in their `folder`. With `by_class`, its subfolders may be classes. None if no mask can be read."""
    labels = _as_layers(paths, folder, options) if by_class else []
    labels = labels or list(with_mask_forms({path: Label(path) for path in paths}, files, options).values())
    class_files = side_files(files, folder)
    drawn = name_drawn_classes(labels, declared_segments(labels), options.class_file, class_files)
    facts = scan_masks(labels, drawn.codes if drawn else {}, overlapping=bool(options.overlapping))
    plain = [mask for label, mask in facts.items() if label.is_plain_mask]
    numbered = find_numbered_objects(plain, options, class_files, expected)
    # The connected regions of a prediction with one value are found strip by strip, as it is scored.
    if numbered and not (
        expected and all(np.count_nonzero(mask.visible_codes) <= 1 for mask in plain) and numbered.by_region
    ):
        facts = scan_masks([as_numbered(label, numbered) for label in facts], {})
    return LoneMasks(facts, class_files, drawn) if facts else None


def _by_top_folder(paths: Collection[Path], folder: Path) -> dict[Path, dict[str, Path]]:
    """The files in subfolders, by the path that they would have without the first of those, and then by its name."""
    found: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        top, *rest = path.relative_to(folder).parts
        if rest:
            found[folder.joinpath(*rest)][top] = path
    return found


def _as_layers(paths: list[Path], folder: Path, options: DataOptions) -> list[Label]:
    """Masks that lie in a folder for each class. None unless several such folders have a mask of one name."""
    folder = Path(os.path.commonpath([path.parent for path in paths] or [folder]))
    images = list(_by_top_folder(paths, folder).values())
    if all(len(own) < 2 for own in images):
        return []
    names = set().union(*images)
    if options.missing_labels != "background" and (
        partial := [min(own.values()) for own in images if len(own) < len(names)]
    ):
        message = "These images have no mask in some class's folder. If that class is absent, pass --missing-labels background."
        raise notes.stop("unpaired", message, *partial)
    forms = (Layers(tuple(Layer(path, name) for name, path in own.items())) for own in images)
    return [Label(form.items[0].path, others=tuple(one.path for one in form.items[1:]), form=form) for form in forms]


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


class TrueLabel(NamedTuple):
    sources: Sources
    name: str
    group: str


@dataclass(frozen=True)
class Truth:
    labels: dict[Path, TrueLabel]
    """By the path that predictions are named after: the image's, or else the mask's."""
    classes: Classes
    bands: Bands | None
    """None if the labels came without their images."""
    held: set[int]
    """Where classes overlap, the indices of those that have pixels."""


def read_truth(truth: Path, predictions: Collection[Path], options: DataOptions, split: str | None) -> Truth:
    if is_spec(truth):
        return _from_data_set(truth, options, split)
    files = [truth] if truth.is_file() else list_data(truth)
    kind = with_series if any(map(is_medical, predictions)) or not any(map(is_image_file, files)) else only_2d
    rasters = [path for path in kind(files) if is_raster(path)]
    if options.images or _is_data_set(files, rasters):
        return _from_data_set(truth, options, split)
    rasters = [path for path in rasters if path not in predictions] or rasters
    if options.masks:
        rasters = [path for path in kind(select_all(notes.root(), files, options.masks, "--masks")) if is_raster(path)]
    if split or options.split_lists:
        rasters = _in_split(rasters, files, split, options.split_lists)
    class_files = [options.class_file] if options.class_file else side_files(files, notes.root())
    regions = None if options.overlapping is False or options.objects else find_regions(class_files)
    options = follows_model(options.replace(overlapping=True) if regions else options, None)
    as_classes = options.replace(objects=False) if options.overlapping else options
    are_cases = regions and not any(fold(path.parent.name) in map(fold, regions.values) for path in rasters)
    found = read_masks(rasters, files, notes.root(), as_classes, by_class=bool(options.overlapping and not are_cases))
    if found is None:
        message = "There are no readable masks here. For labels that are shapes, pass the whole data set."
        raise notes.stop("layout", message)
    are_label_maps = all(label.is_plain_mask for label in found.facts)
    if regions and are_label_maps:
        classes = classes_of_regions(regions, options.ignore)
    elif options.overlapping:
        classes = as_overlapping(found.classes(options).classes, is_label_map=are_label_maps)
    else:
        classes = found.classes(options).classes
        _ask_about_overlaps(found, options)
    classes = with_found_combinations(classes, found.facts.values())
    groups = _groups([one.path for one in found.facts], options.group)
    labels = {
        _without_class(one): TrueLabel(Sources((), one, spacing=options.spacing), notes.name(one.path), group)
        for one, group in zip(found.facts, groups, strict=True)
    }
    warn_of_unused_flags(options, list(found.facts))
    for flag in sorted(options.flags().keys() & {"bands", "missing_labels", "partial_labels"}):
        if not (flag == "missing_labels" and any(isinstance(label.form, Layers) for label in found.facts)):
            notes.warn(
                "unused-flag", f"--{flag.replace('_', '-')} has no effect: these labels come without their images."
            )
    return Truth(labels, classes, None, held_classes(classes, found.facts.values()))


def _without_class(label: Label) -> Path:
    """The path of a lone label, without the folder of its first class."""
    if not isinstance(label.form, Layers):
        return label.path
    folder = next(one for one in label.path.parents if one.name == label.form.items[0].name)
    return folder.parent / label.path.relative_to(folder)


def _ask_about_overlaps(masks: LoneMasks, options: DataOptions) -> None:
    """Planes and segments are never flattened in silence."""
    visible, on_others = Counter[int](), Counter[int]()
    for mask in masks.facts.values():
        visible.update(dict(mask.code_counts()))
        for top, below, pixels in mask.overlaps:
            on_others[top] += pixels * bool(top and below)
    if options.overlapping is None and any(pixels > MUCH_OVERLAP * visible[top] for top, pixels in on_others.items()):
        message = "Classes overlap in these labels. Pass --overlapping, or --no-overlapping for only the smaller one."
        raise notes.stop("ambiguous", message)


def _in_split(masks: list[Path], files: list[Path], split: str | None, lists: str | None) -> list[Path]:
    """All of them if no split is asked for. `lists` is the glob of --split-lists."""
    splits = own_splits({mask: Label(mask) for mask in masks}, files, lists)
    if split and split not in splits.values():
        raise _no_such_split(split, sorted(set(splits.values())))
    return [mask for mask in masks if not split or splits.get(mask) == split]


def _no_such_split(split: str | None, splits: Collection[str]) -> DataError:
    remedy = f"Choose from {some(splits)}." if splits else "Leave out --split, or pass --split-lists."
    return notes.stop("split", f"There is no split {split!r}. {remedy}")


def _groups(masks: list[Path], pattern: str | None) -> list[str]:
    """For each mask, the first of its group. `pattern` is that of --group."""
    keys = (
        patients_of(masks, [""], notes.root()) if all(map(is_medical, masks)) else named_patients(masks, notes.root())
    )
    keys = group_keys(pattern, [notes.name(mask) for mask in masks]) if pattern else keys or [*masks]
    return [str(masks[first]) for first in joined(keys)]


def _is_data_set(files: list[Path], rasters: list[Path]) -> bool:
    with notes.collecting():
        roles = split_roles(rasters, need_masks=True)
    return bool(roles.images and (roles.masks or holds_drawings(files)))


def _from_data_set(root: Path, options: DataOptions, split: str | None) -> Truth:
    """From then on, the notes name files from the root of the data set's spec."""
    catalog = read_catalog(root, options, split=split or "all")
    notes.current().root = catalog.spec.root
    notes.assume(*catalog.assumptions)
    notes.current().problems += filter(matters_beyond_training, catalog.problems)
    samples = catalog.split(split) if split else catalog.samples
    if any(sample.side for sample in samples):
        raise notes.stop("split", "This data's splits are parts of its scenes. `maskwright evaluate RUN` scores those.")
    if not samples:
        raise _no_such_split(split, catalog.splits)
    labels = {sample.image: TrueLabel(sample.sources, sample.name, sample.membership.unit) for sample in samples}
    held = np.any([sample.pixels[: len(catalog.classes)] for sample in catalog.samples], 0)
    return Truth(labels, catalog.classes, catalog.bands, set(np.flatnonzero(held).tolist()))


def matters_beyond_training(problem: Problem) -> bool:
    if problem.severity == "error":
        return bool(problem.files) or problem.kind != "classes"  # One class is enough to score.
    return problem.kind not in _ONLY_FOR_TRAINING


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
        for key, own in _by_top_folder(predictions, folder).items()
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

    others = {top for own in _by_top_folder(predictions, folder).values() for top in own if fold(top) not in folders}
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
    return {as_if_inside[path]: fits for path, fits in matches.items()}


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
