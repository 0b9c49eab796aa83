"""One label for each image that has several."""

from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.candidates import Candidates
from maskwright.datasets.layout.globs import suggest_flags
from maskwright.datasets.layout.parts import could_be_classes, join_parts, warn_of_classes_in_names
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.sample import Label

_SHARE_THAT_IS_A_SLIP = 10
"""If at most one image in this many has several labels, those are slips. If more do, there are several sets."""


def one_label_each(candidates: Candidates, options: DataOptions, notes: Notes) -> dict[Path, Label]:
    candidates = _without_secondary(candidates, notes)
    joined = join_parts(candidates, options, notes)
    if joined:
        return joined
    pairs = {image: labels[0] for image, labels in candidates.items() if len(labels) == 1}
    contested = {image: labels for image, labels in candidates.items() if len(labels) > 1}
    _report_contested(contested, pairs, len(candidates), notes)
    if pairs and not options.class_field:
        warn_of_classes_in_names(pairs, notes)
    return pairs


def _without_secondary(candidates: Candidates, notes: Notes) -> Candidates:
    kept = {image: preferred(candidates[image], image, notes.root) for image in sorted(candidates, key=str)}
    fewer = (image for image, labels in kept.items() if len(labels) < len(candidates[image]))
    passed_over = [label.path for image in fewer for label in candidates[image] if label not in kept[image]]
    if passed_over:
        notes.leave_out("instance, colour or edge masks", *passed_over)
        notes.assume(
            f"Instance, colour or edge masks such as {notes.name(passed_over[0])} give way to the class masks."
        )
    return kept


def preferred(labels: list[Label], image: Path, root: Path) -> list[Label]:
    """Those that do not give way. If all would, as a file for each object in a folder `instances` does, none does."""
    if len(labels) < 2:
        return labels
    return [label for label in labels if not _gives_way(label, labels, image, root)] or labels


def _gives_way(label: Label, rivals: list[Label], image: Path, root: Path) -> bool:
    """Instance and edge masks give way to any other. A coloured one does only to its plain twin."""
    if label.shapes is not None:
        return False
    words = path_words.words_in(label.path, root)
    secondary = (words - path_words.words_in(image, root)) & path_words.SECONDARY
    if secondary and all(word.startswith(("colo", "rgb")) for word in secondary):
        label_words = words & path_words.LABEL
        return any(label_words <= path_words.words_in(rival.path, root) for rival in rivals if rival != label)
    return bool(secondary)


def _report_contested(contested: Candidates, pairs: dict[Path, Label], images: int, notes: Notes) -> None:
    most_slips = max(images // _SHARE_THAT_IS_A_SLIP, 1 if pairs else 0)
    if len(contested) > most_slips:
        rivals = [(image, label.path) for image, labels in contested.items() for label in labels]
        settled = [(image, label.path) for image, label in pairs.items()]
        message = f"Several sets of labels fit the same images. {suggest_flags('--masks', rivals, notes, settled)}"
        if could_be_classes(contested, notes.root):
            message += " If each set is one class, pass --class-field file."
        raise notes.stop("ambiguous", message, *(label.path for label in next(iter(contested.values()))))
    for image, labels in contested.items():
        message = "This image has several labels. Keep one, or choose with --masks."
        notes.error("duplicate", message, image, *(label.path for label in labels))
