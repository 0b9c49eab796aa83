"""One label for each image that has several."""

from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.candidates import Candidates
from maskwright.datasets.layout.globs import suggest_flags
from maskwright.datasets.layout.part_names import name_parts
from maskwright.datasets.layout.part_overlap import hold_one_class_each
from maskwright.datasets.layout.parts import could_be_classes, join_parts, warn_of_classes_in_names
from maskwright.datasets.shapes.columns import FILE_NAME
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.sample import Label

_SHARE_THAT_IS_A_SLIP = 10
"""If at most one image in this many has several labels, those are slips. If more do, there are several sets."""


def one_label_each(candidates: Candidates, options: DataOptions, notes: Notes) -> dict[Path, Label]:
    candidates, passed_over = _without_secondary(candidates, options, notes)
    joined = join_parts(candidates, options, notes)
    if joined:
        _warn_of_classes_passed_over(passed_over, notes)
        return joined
    pairs = {image: labels[0] for image, labels in candidates.items() if len(labels) == 1}
    contested = {image: labels for image, labels in candidates.items() if len(labels) > 1}
    _report_contested(contested, pairs, len(candidates), notes)
    if pairs and not options.class_field:
        warn_of_classes_in_names(pairs, notes)
    return pairs


def _without_secondary(candidates: Candidates, options: DataOptions, notes: Notes) -> tuple[Candidates, list[Path]]:
    """The labels that stay, and the files of those that give way."""
    candidates = {image: candidates[image] for image in sorted(candidates, key=str)}
    kept = {image: preferred(labels, image, notes.root) for image, labels in candidates.items()}
    fewer = (image for image, labels in kept.items() if len(labels) < len(candidates[image]))
    passed_over = [label.path for image in fewer for label in candidates[image] if label not in kept[image]]
    if passed_over and _are_classes_too(passed_over, candidates, options, notes.root):
        return candidates, []
    if passed_over:
        notes.leave_out("instance, colour or edge mask(s)", *passed_over)
        notes.assume(
            f"Instance, colour or edge masks such as {notes.name(passed_over[0])} give way to the class masks."
        )
    return kept, passed_over


def _are_classes_too(secondary: list[Path], candidates: Candidates, options: DataOptions, root: Path) -> bool:
    """`foreign_object` beside `car` names a class of its own. `car_edge` may only be drawn from `car`."""
    if any(label.shapes is not None for labels in candidates.values() for label in labels):
        return False
    if options.class_field == FILE_NAME:
        return hold_one_class_each(secondary)
    parts = name_parts({image: [label.path for label in labels] for image, labels in candidates.items()}, root)
    giving_way = set(secondary)
    others = [part for (_, path), part in parts.items() if path not in giving_way]
    own_words = set().union(*(part.words for (_, path), part in parts.items() if path in giving_way))
    own_words = own_words.difference(path_words.KNOWN, *(part.words for part in others))
    are_named = all(part.could_be_a_class for part in others) and any(word.isalpha() for word in own_words)
    return are_named and hold_one_class_each(secondary)


def _warn_of_classes_passed_over(passed_over: list[Path], notes: Notes) -> None:
    """Where each file is a class, `edge` may be one more."""
    if passed_over and hold_one_class_each(passed_over):
        message = "These masks are named like edges or instances, and are not used. If they are classes too, pass"
        notes.warn("unused-labels", f"{message} --class-field file.", *passed_over)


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
