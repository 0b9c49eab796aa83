"""One label for each image that has several."""

from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.candidates import Candidates
from maskwright.datasets.layout.globs import suggest_flags
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label

_SHARE_THAT_IS_A_SLIP = 10
"""If at most one image in this many has several labels, those are slips. If more do, there are several sets."""


def one_label_each(candidates: Candidates, notes: Notes) -> dict[Path, Label]:
    pairs: dict[Path, Label] = {}
    contested: Candidates = {}
    passed_over: list[Label] = []
    for image in sorted(candidates, key=str):
        labels = preferred(candidates[image], image, notes.root)
        passed_over += [label for label in candidates[image] if label not in labels]
        if len(labels) == 1:
            pairs[image] = labels[0]
        elif labels:
            contested[image] = labels
    _report_contested(contested, pairs, len(candidates), notes)
    if passed_over:
        example = notes.name(passed_over[0].path)
        notes.assume(f"Instance, colour or edge masks such as {example} give way to the class masks.")
    return pairs


def preferred(labels: list[Label], image: Path, root: Path) -> list[Label]:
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
        raise notes.stop("ambiguous", message, *(label.path for label in next(iter(contested.values()))))
    for image, labels in contested.items():
        message = "This image has several labels. Keep one, or choose with --masks."
        notes.error("duplicate", message, image, *(label.path for label in labels))
