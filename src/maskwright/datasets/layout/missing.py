"""Images that have no label file: either nobody has labelled them, or there is nothing in them."""

import re
from collections.abc import Mapping
from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold
from maskwright.errors import count
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.mask_forms import Empty
from maskwright.schema.sample import Label
from maskwright.support.names import stem_of

_ENDS_IN_A_WORD = re.compile(r"(?P<start>.+)[ _.-][^\W\d_]{3,}\d*")
_NOT_EMPTY = (
    " Images in a held-out split that has no label at all, or named after a labelled image, are never taken for"
    " background. If one is empty, give it an empty label."
)
_MAY_HAVE_A_LABEL = (
    " Despite --missing-labels, they are not taken for background, since a label that is unreadable or fits no image"
    " may be theirs. Mend that label, or move it out of the folder."
)
_QUESTION = (
    " Do they hold nothing, or were they just not labelled? If every one holds nothing to label, pass"
    " --missing-labels background. If they were just not labelled, pass --missing-labels skip."
)
_WORDS_FOR_EMPTY = frozenset(
    {"good", "ok", "normal", "healthy", "clean", "flawless", "free", "nondefective"}
    | {"empty", "blank", "background", "backgrounds", "bg", "negative", "negatives", "neg", "no", "non", "without"}
)


def empty_labels(
    unlabelled: list[Path], labels: Mapping[Path, Label], files: list[Path], options: DataOptions, notes: Notes
) -> dict[Path, Label]:
    """The labels of those that hold nothing. The others are reported."""
    faulty = _with_faulty_label(unlabelled, notes)
    not_empty = _in_a_split_without_labels(unlabelled, labels, notes.root) | _made_from_labelled(unlabelled, labels)
    sound = [image for image in unlabelled if image not in faulty and image not in not_empty]
    empty = []
    if options.missing_labels == "background":
        empty = sound
        _doubt_that_most_are_empty(empty, labels, files, notes)
    elif options.missing_labels is None and all(label.has_class_places for label in labels.values()):
        empty = _yolo_backgrounds(sound, labels, files)
    if empty:
        rule = "" if options.missing_labels else ", by YOLO's rule. To leave them out, pass --missing-labels skip"
        notes.assume(f"Took {count(len(empty), 'image')} without a label file for all background{rule}.")

    skipped = sorted(set(unlabelled) - set(empty), key=str)
    notes.leave_out("image(s) without a label", *skipped)
    advice = _QUESTION if options.missing_labels is None and not faulty else ""
    if options.missing_labels == "background":
        advice = _MAY_HAVE_A_LABEL
    _report([image for image in skipped if image not in not_empty], advice, options, notes)
    _report([image for image in skipped if image in not_empty], _NOT_EMPTY, options, notes)
    return {image: Label(image, form=Empty()) for image in empty}


def _doubt_that_most_are_empty(
    empty: list[Path], labels: Mapping[Path, Label], files: list[Path], notes: Notes
) -> None:
    """Many sets label only a few of their images. A folder such as `good` says that its images are empty."""
    telling = _WORDS_FOR_EMPTY.difference(*(path_words.words_in(image, notes.root) for image in labels))
    doubtful = {image for image in empty if not telling & path_words.words_in(image, notes.root)}
    if all(label.has_class_places for label in labels.values()):
        doubtful.difference_update(_yolo_backgrounds(empty, labels, files))
    if doubtful and len(doubtful) >= len(labels):
        message = (
            f"Only {len(labels):,} of {len(labels) + len(empty):,} images have a label, and no name of a folder or "
            f"file says that these {len(doubtful):,} are empty. Anything in them counts as background, so look at some. "
            "If they were just not labelled, pass --missing-labels skip instead."
        )
        notes.warn("mostly-unlabelled", message, *sorted(doubtful, key=str))


def _report(skipped: list[Path], remark: str, options: DataOptions, notes: Notes) -> None:
    message = f"{count(len(skipped), 'image')} without a label will not be used."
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


def _with_faulty_label(images: list[Path], notes: Notes) -> set[Path]:
    """An image whose label could not be read or paired is not empty. Unless names tell which that is, it may be any."""
    errors = [problem for problem in notes.problems if problem.severity == "error"]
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
