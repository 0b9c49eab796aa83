"""Codes for the names that shapes carry. The background is 0, and the other classes count from 1."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from maskwright.datasets.classes.class_files import Entry, read_class_file
from maskwright.datasets.classes.names import Entries, read_side_files, tell_of_class_file
from maskwright.datasets.text import fold
from maskwright.errors import some
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import BACKGROUNDS, IGNORE_NAME, UNNAMED_OBJECT, code_of, is_background
from maskwright.schema.mask_forms import Legend
from maskwright.schema.painting import PaintedClass, Painting
from maskwright.schema.sample import Label

_VOID = 255
Listed = dict[str, Entry]
"""By the folded name that shapes have for the class."""


@dataclass(frozen=True)
class Drawn:
    codes: dict[str, int]
    """By name."""
    entries: Entries
    places: frozenset[str] = frozenset()
    """The names that are only places in a list of classes that was not found."""


def name_drawn_classes(
    labels: Collection[Label], declared: list[str], chosen: Path | None, side_files: list[Path], notes: Notes
) -> Drawn | None:
    """In the order of `--classes`, else of the names that the label files declare, else of a side file, else sorted.

    None if the labels give their classes by value.
    """
    if all(label.names is None for label in labels):
        return None
    used = {name for label in labels for name in label.names or ()}
    are_places = any(label.has_class_places for label in labels)
    are_numbers = bool(used) and not declared and all(name.isdecimal() for name in used)
    if any(isinstance(label.form, Legend) for label in labels):
        side_files = []  # They are the legends.
    if chosen:
        files = {chosen: read_class_file(chosen)}
    else:
        files = {} if declared else read_side_files(side_files, notes)
    for path, entries in files.items():
        listed = _from_class_file(entries, used, are_numbers=are_numbers, are_places=are_places)
        unlisted = _class_keys(used) - listed.keys()
        if not unlisted:
            tell_of_class_file(path, notes)
            return _numbered(listed | {fold(name): Entry(name) for name in used if fold(name) not in listed}, used)
        message = f"The shapes have the classes {some(sorted(unlisted))}, which this file does not list."
        if chosen:
            raise notes.stop("classes", f"{message} Add them to it.", path)
        notes.warn("classes", f"{message} It is not used.", path)
    in_order = sorted(used, key=int) if are_numbers else sorted(used, key=fold)
    drawn = _numbered(_from_names([*declared, *in_order], notes), used)
    return replace(drawn, places=frozenset(used)) if are_places else drawn


def _class_keys(used: set[str]) -> set[str]:
    return {fold(name) for name in used} - {IGNORE_NAME, *BACKGROUNDS}


def _from_class_file(entries: list[Entry], used: set[str], *, are_numbers: bool, are_places: bool) -> Listed:
    entries = [entry for entry in entries if entry.name != IGNORE_NAME or entry.value is not None]
    by_name = {fold(entry.name or ""): entry for entry in entries}
    if used == {UNNAMED_OBJECT} and len(by_name.keys() - set(BACKGROUNDS)) == 1:
        return {name if name in BACKGROUNDS else UNNAMED_OBJECT: entry for name, entry in by_name.items()}
    by_number = {str(place if entry.value is None else entry.value): entry for place, entry in enumerate(entries)}
    keys = _class_keys(used)
    # A class may be called `2`. Only where it is not listed so, or in YOLO, is that a place in the list.
    if are_numbers and (not keys <= by_name.keys() or (are_places and keys <= by_number.keys())):
        return by_number
    if gives_values(entries):
        return {name: _moved_to_its_value(entry) for name, entry in by_name.items()}
    return by_name


def gives_values(entries: list[Entry]) -> bool:
    """`{"bush": 5, "pond": 2}` says what masks should hold. `0: bush` only counts from 0, which is the background's."""
    return all(entry.value or fold(entry.name or "") in BACKGROUNDS for entry in entries)


def _moved_to_its_value(entry: Entry) -> Entry:
    return entry if entry.to is not None else replace(entry, to=entry.value)


def _from_names(names: list[str], notes: Notes) -> Listed:
    listed: Listed = {}
    for name in names:
        first = listed.setdefault(fold(name), Entry(name))
        if first.name != name:
            notes.assume(f"{name!r} and {first.name!r} are one class.")
    return listed


def _numbered(listed: Listed, used: set[str]) -> Drawn:
    codes: dict[str, int] = {}
    entries = {0: Entry("background")}
    for key in sorted(listed, key=lambda key: (key == IGNORE_NAME, listed[key].value or 0)):
        entry = listed[key]
        if fold(entry.name or "") in BACKGROUNDS:
            codes[key] = 0
        else:
            codes[key] = len(entries)
            entries[codes[key]] = replace(entry, ignore=entry.ignore or key == IGNORE_NAME)
    return Drawn(codes | {name: codes[fold(name)] for name in sorted(used)}, entries)


def painted_classes(painting: Painting) -> Drawn:
    """One that is called the background is 0, and one that was loaded keeps its value. The others count on from those."""
    numbered: dict[int, PaintedClass] = {}
    for one in sorted(painting.active, key=lambda one: (not is_background(one.name), one.value is None)):
        value = 0 if is_background(one.name) and one.value is None else one.value
        numbered[max(numbered, default=0) + 1 if value is None or value in numbered else value] = one
    entries = {code: Entry(one.name, color=code_of(one.color)) for code, one in sorted(numbered.items())}
    void = max(numbered) + 1 if _VOID in numbered else _VOID
    codes = {one.name: code for code, one in numbered.items()}
    return Drawn(codes | {IGNORE_NAME: void}, entries | {void: Entry(IGNORE_NAME, ignore=True)})
