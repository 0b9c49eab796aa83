"""Finding class files, and reading one into entries that agree with each other."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from maskwright.datasets.classes.class_files.entries import Entry
from maskwright.datasets.classes.class_files.tables import entries_of_text
from maskwright.datasets.classes.class_files.trees import entries_of_tree
from maskwright.datasets.layout import path_words
from maskwright.datasets.text import TREE_SUFFIXES, fold, parse_tree, read_text
from maskwright.errors import FileError
from maskwright.schema.classes import MOST_CLASSES

MOST_CLASS_FILE_BYTES = 4 << 20
_MOST_ENTRIES = 4 * MOST_CLASSES
"""More than there may be classes, because entries can be merged or ignored."""
_MOST_SIDE_FILES = 64
_USUAL_STEM = re.compile(
    r"_?(class|label)(e?s)?[ _-]?(names?|dict(_seg)?|map(ping)?|colou?rs?|list|info|ids?|index)?|_darknet|obj|"
    r"categories|codes|config|colou?r[ _-]?map|palette|legend|id2label|objectinfo\d*|data(set)?|meta|"
    r"(\w+_)?class(es)?_to_\w*(colou?r|id|idx|index)s?"
)
_SUFFIXES_WITH_ANY_STEM = (".yaml", ".yml")
_SUFFIXES_WITH_A_USUAL_STEM = (".txt", ".csv", ".tsv", ".json", ".names", ".labels")


def side_files(files: list[Path], root: Path) -> list[Path]:
    """The files whose names say that they list classes, nearest to the root first."""
    found = filter(may_list_classes, files)
    return sorted(found, key=lambda path: len(path_words.folders(path, root)))[:_MOST_SIDE_FILES]


def may_list_classes(path: Path) -> bool:
    """`classes.txt` and `class_dict.csv` may, and so may any YAML file: YOLO's is named after its data set."""
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES_WITH_ANY_STEM:
        return True
    return suffix in _SUFFIXES_WITH_A_USUAL_STEM and _USUAL_STEM.fullmatch(fold(path.stem)) is not None


def read_class_file(path: Path) -> list[Entry]:
    """One or more entries in the file's order. Either all of them have a value or colour, or none has."""
    text = read_text(path, MOST_CLASS_FILE_BYTES)
    try:
        if path.suffix.lower() in TREE_SUFFIXES:
            entries = entries_of_tree(parse_tree(path, text))
        else:
            entries = entries_of_text(path, text)
        _check(entries)
    except ValueError as error:
        raise FileError(path, f"is not a usable list of classes: {error}. docs/data.md shows the forms.") from None
    entries = _with_void_targets_ignored(entries)
    if entries[0].has_key:
        return list(dict.fromkeys(entries))
    return entries  # A repeated name keeps its place, because the places are the values.


def is_void_target(target: int, targets: Collection[int]) -> bool:
    """Whether a move to `target` means "no label": -1 always, and 255 beside small numbers, as in 0, 1, 255.

    Among 0, 255 or 0, 128, 255 it is a grey level, and so a class.
    """
    if target != 255:
        return target < 0
    others = [other for other in targets if other != 255]
    return len(others) >= 2 and max(others) < 128


def _with_void_targets_ignored(entries: list[Entry]) -> list[Entry]:
    targets = {entry.to for entry in entries if isinstance(entry.to, int)}
    void = {target for target in targets if is_void_target(target, targets)}
    return [replace(entry, to=None, ignore=True) if entry.to in void else entry for entry in entries]


def _check(entries: list[Entry]) -> None:
    if not entries:
        raise ValueError("it names no class")
    if len(entries) > _MOST_ENTRIES:
        raise ValueError(f"it has {len(entries):,} entries, and the limit is {_MOST_ENTRIES:,}")
    without_key = [entry for entry in entries if not entry.has_key]
    if 0 < len(without_key) < len(entries):
        raise ValueError(f"{without_key[0].name!r} has no value or colour, although other entries do")
    by_value: dict[int, Entry] = {}
    for entry in entries:
        if entry.value is None:
            continue
        first = by_value.setdefault(entry.value, entry)
        if first != entry:
            raise ValueError(
                f"the value {entry.value} is both {first.name or first.to!r} and {entry.name or entry.to!r}"
            )
