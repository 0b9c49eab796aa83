"""From a folder's files to one label for each labelled image. `find_layout` has the steps in order."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from maskwright.data import notes
from maskwright.data.formats.shapes import ShapeReader
from maskwright.data.infer import path_words
from maskwright.data.infer.candidates import (
    Drawings,
    find_candidates,
    images_under,
    match_images,
    may_pair_by_position,
)
from maskwright.data.infer.globs import select_all, suggest_flags
from maskwright.data.infer.images import Kind, only_2d, only_volumes, with_series
from maskwright.data.infer.label_parts import one_label_each
from maskwright.data.infer.mask_forms import (
    are_cutouts,
    declared_segments,
    with_cutouts,
    with_folder_classes,
    with_legends,
    with_names_in_zarr,
    with_planes,
    with_segments,
)
from maskwright.data.infer.pairing import match_names, with_owners
from maskwright.data.infer.roles import Roles, assign_roles, split_roles
from maskwright.data.infer.shapes import read_drawings
from maskwright.data.infer.unused_files import unread_labels, warn_of_masks_among_images
from maskwright.data.listing import is_image_file, is_raster, noun_of
from maskwright.data.text import fold
from maskwright.errors import MaskwrightError, count, some
from maskwright.io.ledger import Ledger
from maskwright.schema.catalog import DataError, DataOptions
from maskwright.schema.sample import Label, Sources
from maskwright.schema.spec import FOLDER_NAME, Defective, Empty, Segments
from maskwright.support.files import stem_of, suffix_of

_ENDS_IN_A_WORD = re.compile(r"(?P<start>.+)[ _.-][^\W\d_]{3,}\d*")
_NOT_EMPTY = (
    " Images in a held-out split that has no label at all, or named after a labelled image, are never taken for"
    " background. If one is empty, give it an empty label."
)
_MAY_HAVE_A_LABEL = (
    " Despite --missing-labels, they are not taken for background, since a label that is unreadable or matches no image"
    " may be theirs. Fix that label, or move it out of the folder."
)
_QUESTION = (
    " Are they empty, or just not labelled? If all are empty, pass"
    " --missing-labels background. If they were just not labelled, pass --missing-labels skip."
)
_SORT = "Put good images under a folder `good`, and defective ones under `bad`."
_ALL_GOOD = " If all are good, pass --missing-labels background."
_WORDS_FOR_GOOD = frozenset({"good", "ok", "normal", "healthy", "clean", "flawless", "free", "nondefective"})
_WORDS_FOR_DEFECTIVE = frozenset(
    {"bad", "defect", "defects", "defective", "faulty", "ng", "nok", "nio", "reject", "rejects", "scrap"}
    | {"anomaly", "anomalies", "anomalous", "abnormal", "damaged", "broken"}
)
_NEGATIONS = frozenset({"no", "non", "not", "without"})
_WORDS_FOR_EMPTY = (_WORDS_FOR_GOOD | _NEGATIONS).union(
    {"empty", "blank", "background", "backgrounds", "bg", "negative", "negatives", "neg"}
)


def without_own_predictions(files: list[Path], chosen_labels: list[Path]) -> list[Path]:
    """Those that `--masks` names stay."""
    predicted, corrected = _from_predict([*files, *chosen_labels], notes.root())
    if corrected:
        example = notes.name(corrected[0])
        notes.assume(f"Took {count(len(corrected), 'edited mask')} from `predict` for labels, such as {example}.")
    unchosen = predicted.difference(chosen_labels)
    if unchosen:
        left_out = sorted(unchosen)
        notes.leave_out("unedited mask(s) from `predict`", *left_out)
        example = notes.name(left_out[0])
        notes.assume(f"Left out {count(len(left_out), 'unedited mask')} that `predict` wrote, such as {example}.")
    return [path for path in files if path not in unchosen]


def _from_predict(files: list[Path], root: Path) -> tuple[set[Path], list[Path]]:
    """The masks that are as it wrote them, and those that have changed since."""
    rasters = list(dict.fromkeys(filter(is_raster, files)))
    one_in_each_folder = {path.parts[:-1]: path for path in rasters}.values()
    folders = {
        folder for path in one_in_each_folder for folder in path.parents[: len(path_words.folders(path, root)) + 1]
    }
    ledgers = [Ledger(folder) for folder in folders if Ledger.is_in(folder)]
    listed = [(path, ledger) for ledger in ledgers for path in rasters if ledger.lists(path)]
    unedited = {path for path, ledger in listed if ledger.origins(path)}
    return unedited, [path for path, _ in listed if path not in unedited]


def empty_labels(
    unlabelled: list[Path], labels: Mapping[Path, Label], files: list[Path], options: DataOptions
) -> dict[Path, Label]:
    """The labels of those that hold nothing. The others are reported."""
    if not unlabelled:
        return {}
    faulty = _with_faulty_label(unlabelled)
    not_empty = _in_a_split_without_labels(unlabelled, labels, notes.root()) | _made_from_labelled(unlabelled, labels)
    sound = [image for image in unlabelled if image not in faulty and image not in not_empty]
    empty = []
    if options.missing_labels == "background":
        empty = sound
        _warn_if_most_are_empty(empty, labels, files)
        _warn_if_called_defective(empty)
    elif options.missing_labels is None and (options.anomaly or not labels):
        return _good_and_defective(unlabelled, sound, faulty)
    elif options.missing_labels is None and all(label.has_class_places for label in labels.values()):
        empty = _yolo_backgrounds(sound, labels, files)
    if empty:
        rule = "" if options.missing_labels else ", by YOLO's rule. To leave them out, pass --missing-labels skip"
        notes.assume(f"Took {count(len(empty), noun_of(empty))} without a label file for all background{rule}.")

    skipped = sorted(set(unlabelled) - set(empty), key=str)
    notes.leave_out(f"{noun_of(skipped)}(s) without a label", *skipped)
    advice = _QUESTION if options.missing_labels is None and not faulty else ""
    if options.missing_labels == "background":
        advice = _MAY_HAVE_A_LABEL
    _report([image for image in skipped if image not in not_empty], advice, options)
    _report([image for image in skipped if image in not_empty], _NOT_EMPTY, options)
    return {image: Label(image, form=Empty()) for image in empty}


def _called(image: Path) -> set[bool]:
    """What its own name and its folders' say: True for good, and False for defective."""
    found = set()
    for name in (stem_of(image), *path_words.folders(image, notes.root())):
        words = "", *path_words.all_words(name), ""
        for before, word, after in zip(words, words[1:], words[2:], strict=False):
            if word in _WORDS_FOR_DEFECTIVE:
                found.add(before in _NEGATIONS or after == "free")
            elif word in _WORDS_FOR_GOOD:
                found.add(before not in _NEGATIONS)
    return found


def _good_and_defective(unlabelled: list[Path], sound: list[Path], faulty: set[Path]) -> dict[Path, Label]:
    """Each is what it is called. If none is called good, those in the one folder that is called nothing are."""
    called = {image: _called(image) for image in unlabelled if image not in faulty}
    good, defective = ([image for image in called if called[image] == {verdict}] for verdict in (True, False))
    if not good:
        good = [image for image in sound if not called[image]]
        if len(folders := {notes.name(image.parent) for image in good}) > 1:
            question = f"Which of these folders contain good images: {some(sorted(folders))}? {_SORT}"
            raise notes.stop("ambiguous", question + _ALL_GOOD * (not defective))
    for images, kind in ((good, "good"), (defective, "defective, which counts only in the verdicts")):
        if images:
            notes.assume(
                f"Took {count(len(images), 'image')} without a label file, such as {notes.name(images[0])}, for {kind}."
            )
    if others := sorted(set(unlabelled).difference(good, defective), key=str):
        notes.leave_out("image(s) without a label", *others)
        message = f"{count(len(others), 'image')} without a label may be good or defective, and will not be used."
        notes.warn("unlabelled", f"{message} {_SORT}{_ALL_GOOD * (not defective)}", *others)
    return {
        image: Label(image, form=form)
        for images, form in ((good, Empty()), (defective, Defective()))
        for image in images
    }


def _warn_if_called_defective(empty: list[Path]) -> None:
    called = {image: _called(image) for image in empty}
    if {True} in called.values() and (defective := [image for image in empty if called[image] == {False}]):
        message = "These are named as defective, and --missing-labels background takes them for good. If they are not, leave it out."
        notes.warn("unlabelled", message, *defective)


def _warn_if_most_are_empty(empty: list[Path], labels: Mapping[Path, Label], files: list[Path]) -> None:
    """Many sets label only a few of their images. A folder such as `good` says that its images are empty."""
    telling = _WORDS_FOR_EMPTY.difference(*(path_words.words_in(image, notes.root()) for image in labels))
    unexplained = {image for image in empty if not telling & path_words.words_in(image, notes.root())}
    if all(label.has_class_places for label in labels.values()):
        unexplained.difference_update(_yolo_backgrounds(empty, labels, files))
    if unexplained and len(unexplained) >= len(labels):
        message = (
            f"Only {len(labels):,} of {len(labels) + len(empty):,} images have a label, and no name of a folder or "
            f"file says that these {len(unexplained):,} are empty. Anything in them counts as background, so look at some. "
            "If they were just not labelled, pass --missing-labels skip instead."
        )
        notes.warn("mostly-unlabelled", message, *sorted(unexplained, key=str))


def _report(skipped: list[Path], remark: str, options: DataOptions) -> None:
    message = f"{count(len(skipped), noun_of(skipped))} without a label will not be used."
    if skipped and options.missing_labels == "skip":
        notes.assume(message)
    elif skipped:
        notes.warn("unlabelled", message + remark, *skipped)


def _in_a_split_without_labels(images: list[Path], labels: Mapping[Path, Label], root: Path) -> set[Path]:
    """A contest keeps the labels of its test split back. A training split may well hold only flawless parts."""
    labelled = {path_words.split_of_folders(image, root) for image in labels}
    withheld = {"val", "test"} - labelled
    return {image for image in images if path_words.split_of_folders(image, root) in withheld}


def _made_from_labelled(images: list[Path], labels: Mapping[Path, Label]) -> set[Path]:
    """`a_flows.tif` and `a_flipped.png` show what the labelled `a.png` beside them does."""
    labelled = {(image.parent, stem_of(image)) for image in labels}
    endings = {image: _ENDS_IN_A_WORD.fullmatch(stem_of(image)) for image in images}
    return {image for image, match in endings.items() if match and (image.parent, match["start"]) in labelled}


def _with_faulty_label(images: list[Path]) -> set[Path]:
    """An image whose label could not be read or paired is not empty. Unless names tell which that is, it may be any."""
    errors = [problem for problem in notes.current().problems if problem.severity == "error"]
    stems = {fold(stem_of(Path(name))) for e in errors if e.kind in ("unreadable", "unpaired") for name in e.files}
    in_errors = {name for error in errors for name in error.files}
    named = {image for image in images if fold(stem_of(image)) in stems or notes.name(image) in in_errors}
    return named if stems <= {fold(stem_of(image)) for image in named} else set(images)


def _yolo_backgrounds(images: list[Path], labels: Mapping[Path, Label], files: list[Path]) -> list[Path]:
    """YOLO writes no file for an image without objects. A folder in which no image has one was not labelled."""
    labelled_folders = {image.parent for image in labels}
    label_folders = {label.path.parent for label in labels.values()}
    with_file = {
        fold(stem_of(path)) for path in files if path.parent in label_folders and path.suffix.lower() == ".txt"
    }
    paired = {fold(stem_of(label.path)) for label in labels.values()}
    unpaired = with_file - paired
    return [image for image in images if image.parent in labelled_folders and fold(stem_of(image)) not in unpaired]


@dataclass(frozen=True)
class Layout:
    sources: list[Sources]
    categories: list[str]
    """The class names that files of shapes declare, in their order."""
    shapes: ShapeReader
    """It has parsed those files."""

    @property
    def labels(self) -> dict[Path, Label]:
        """By image."""
        return {sources.path: sources.label for sources in self.sources if sources.label}


def find_layout(files: list[Path], options: DataOptions, *, for_model: bool = False) -> Layout:
    """To score a model, images alone will do, if some are named as defective."""
    chosen_images = select_all(notes.root(), files, options.images, "--images")
    chosen_labels = select_all(notes.root(), files, options.masks, "--masks")
    listed = [*files, *chosen_images, *chosen_labels]
    medical = set(listed).difference(only_2d(listed))
    if not medical:
        are_sorted = for_model and not options.missing_labels and any(_called(path) == {False} for path in files)
        may_be_empty = (options.missing_labels == "background" or options.anomaly or are_sorted) and not options.masks
        return _layout_of(files, chosen_images, chosen_labels, options, may_be_empty=may_be_empty)

    failures: dict[Kind, MaskwrightError] = {}
    for kind in (only_2d, only_volumes, with_series):
        try:
            counted, images, labels = kind(files), kind(chosen_images), kind(chosen_labels)
            if (chosen_images and not images) or (chosen_labels and not labels):
                continue
            with notes.collecting() as trial:
                layout = _layout_of(counted, images, labels, options)
        except MaskwrightError as error:
            failures[kind] = error
        else:
            notes.adopt(trial)
            _account_for_other_kind(sorted(set(files).difference(counted)), kind, options)
            return layout
    are_most_medical = len(medical) >= sum(map(is_image_file, files))
    failure = failures.get(only_volumes if are_most_medical else only_2d) or failures.get(with_series)
    raise failure or notes.stop("layout", "--images or --masks names no image or label.")


def _account_for_other_kind(others: list[Path], kind: Kind, options: DataOptions) -> None:
    if kind is not only_2d:
        notes.leave_out("2-D image(s) beside the volumes", *filter(is_image_file, others))
        notes.consult(*others)
        return
    notes.leave_out("volume file(s) beside the 2-D images", *others)
    if not options.masks:
        message = (
            "The 2-D images are read, and these volumes are not. To read them, name them with --images and --masks."
        )
        notes.warn("unused-labels", message, *others)


def _layout_of(
    files: list[Path],
    chosen_images: list[Path],
    chosen_labels: list[Path],
    options: DataOptions,
    *,
    may_be_empty: bool = False,
) -> Layout:
    """If all images `may_be_empty`, a folder of images alone needs no label."""
    listed, files = files, without_own_predictions(files, chosen_labels)
    chosen_images = notes.not_left_out(chosen_images)
    drawings = read_drawings(
        chosen_labels or files,
        options.class_field,
        gives_way=lambda others: (others.found and not options.masks) or _has_masks(files, chosen_labels, notes.root()),
    )
    roles = assign_roles(
        _rasters(files),
        _rasters(chosen_images) if options.images else None,
        _rasters(chosen_labels) if options.masks else None,
        need_masks=not drawings.found,
    )
    not_read = [path for path in files if path not in drawings.by_file and path not in drawings.listed]
    others = set(files).difference(roles.images)
    are_unchosen = not (options.missing_labels or roles.masks or drawings.found) and all(map(is_raster, others))
    are_all_empty = may_be_empty and (not others or are_unchosen)
    if not roles.images or not (roles.masks or drawings.found or are_all_empty):
        raise _nothing_to_pair(roles, drawings, not_read, options, predictions=len(listed) - len(files))

    images, matches = match_images(roles, drawings)
    candidates = find_candidates(images, matches, drawings, images_chosen=bool(options.images))
    labels = one_label_each(candidates, options)
    if not are_all_empty:
        _check_pairs(labels, roles, not_read, options)
    labels = with_mask_forms(labels, files, options)

    unlabelled = [image for image in images if image not in candidates]
    example = next(iter(labels), None)
    labels |= empty_labels(unlabelled, labels, files, options)
    warn_of_masks_among_images(
        [image for image in unlabelled if image not in labels or labels[image].form == Defective()]
    )
    if example:
        shown = f"{notes.name(example)} with {notes.name(labels[example].path)}"
        notes.assume(f"{count(len(labels), 'pair')}, such as {shown}.")

    used = {path for label in labels.values() for path in label.files}
    declared = (name for path, names in drawings.categories.items() if path in used for name in names)
    sources = [
        replace(images[image], label=labels[image], spacing=options.spacing) for image in sorted(labels, key=str)
    ]
    return Layout(sources, list(dict.fromkeys([*declared, *declared_segments(labels.values())])), drawings.reader)


def with_mask_forms(labels: Mapping[Path, Label], files: list[Path], options: DataOptions) -> dict[Path, Label]:
    """With what only the whole set can tell of each label."""
    labels = with_planes(with_segments(labels), overlapping=bool(options.overlapping))
    labels = with_legends(with_names_in_zarr(with_cutouts(labels)), files)
    if options.class_field == FOLDER_NAME:
        labels = with_folder_classes(labels)
    drawn = (key for key, label in labels.items() if label.shapes is not None or isinstance(label.form, Segments))
    return labels | {key: replace(labels[key], are_objects=True) for key in drawn if options.objects}


def _has_masks(files: list[Path], chosen_labels: list[Path], root: Path) -> bool:
    """Whether files that are named as masks fit images, by name or by place."""
    with notes.collecting():
        roles = split_roles(_rasters(files), need_masks=False)
    masks = sorted(set(roles.masks).intersection(chosen_labels or files))
    matches = with_owners(match_names(masks, roles.images, root), masks, roles.images, root)
    if may_pair_by_position(matches):
        images = [Sources((image,)) for image in roles.images]
        return any(images_under(Label(mask), images) for mask in masks)
    return any(matches.values())


def _rasters(files: list[Path]) -> list[Path]:
    return [path for path in files if is_raster(path)]


def _nothing_to_pair(
    roles: Roles, drawings: Drawings, files: list[Path], options: DataOptions, predictions: int
) -> DataError:
    if roles.images:
        found = f"Found {count(len(roles.images), 'image')} and no labels."
        cutout = None if options.masks else _cutout_beside_photos(roles.images, notes.root())
        if cutout:
            found += f" If files like {notes.name(cutout)} are cut-outs, --masks takes their alpha as the mask."
    else:
        drawings.pair_listed([], {}, chosen=False)
        labels = len(roles.masks) + len(drawings.by_file) + sum(map(len, drawings.listed.values()))
        found = f"Found 0 images and {count(labels, 'label')}."
    if predictions:
        found += f" What `predict` wrote ({count(predictions, 'mask')}) is no label until it is corrected."
    return _stop(found, files, options)


def _cutout_beside_photos(images: list[Path], root: Path) -> Path | None:
    """Transparency in an image that is not named as a label may also be where a photo has no data."""
    kinds = defaultdict(list)
    for image in images:
        kinds[path_words.folder_pattern(image, root), suffix_of(image)].append(image)
    return next((paths[0] for paths in kinds.values() if len(kinds) > 1 and are_cutouts(paths)), None)


def _check_pairs(labels: dict[Path, Label], roles: Roles, files: list[Path], options: DataOptions) -> None:
    if not labels:
        message = f"No label matches an image such as {notes.name(roles.images[0])} by name."
        remedy = "Give each pair a common name or number, or a folder of its own, or list the pairs in a spec."
        raise _stop(f"{message} {remedy}", files, options)
    if len({label.shapes is None for label in labels.values()}) > 1:
        choices = suggest_flags("--masks", [(image, [label.path]) for image, label in labels.items()])
        raise notes.stop("ambiguous", f"Some labels are masks and some are shapes. {choices}")


def _stop(message: str, files: list[Path], options: DataOptions) -> DataError:
    """Labels in a format that is not read are the likeliest cause. Otherwise a flag that was not given may help."""
    others = [path for path in files if not is_raster(path) and path not in notes.current().consulted]
    for place, problem in enumerate(notes.current().problems):
        if problem.kind == "unsupported":  # Such as a file of boxes alone. A stop shows only errors.
            notes.current().problems[place] = replace(problem, severity="error")
    named = {name for problem in notes.current().problems if problem.kind == "unreadable" for name in problem.files}
    unread = unread_labels((path for path in notes.not_left_out(others) if notes.name(path) not in named), notes.root())
    for description, paths in unread.items():
        notes.error("unsupported", description, *paths)
    flags = [flag for flag, passed in (("--images", options.images), ("--masks", options.masks)) if not passed]
    if flags and not (unread or named):
        message += f" If there are others, name them with {' and '.join(flags)}: a folder or a quoted glob."
    return notes.stop("layout", message)
