"""Matching the entries of a class file to the values of masks and the names of shapes."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from maskwright.data import notes
from maskwright.data.infer.class_files import (
    MAX_CLASS_FILE_BYTES,
    Entry,
    has_key_of_classes,
    read_class_file,
    without_ignore_line,
)
from maskwright.data.infer.encoding import Encoding, channel_of_numbers
from maskwright.data.text import TREE_SUFFIXES, fold, is_unicode, parse_tree, read_text
from maskwright.errors import FileError, count, some
from maskwright.io.codes import channels
from maskwright.schema.classes import (
    BACKGROUNDS,
    GREY,
    IGNORE,
    IGNORE_NAME,
    SNAP_DISTANCE,
    UNNAMED_OBJECT,
    Classes,
    Reading,
    code_of,
    is_background,
    value_of,
)
from maskwright.schema.painting import PaintedClass, Painting
from maskwright.schema.sample import Label
from maskwright.schema.spec import Legend

Entries = dict[int, Entry]
"""By code."""
_WORDS_OF_CLASS_FILES = ("class", "label", "categ", "color", "colour")
_USUAL_NAMES = ("dataset.json", "data.yaml")
"""nnU-Net's and YOLO's."""
_NAMES_FOR_ZERO = (
    *BACKGROUNDS,
    "void",
    "unlabeled",
    "unlabelled",
    "nodata",
    "no data",
    "none",
    "unknown",
    "other",
    "ignore",
)
_VOID = 255
Listed = dict[str, Entry]
"""By the folded name that shapes have for the class."""


class ContradictsMasks(ValueError):
    """A class file does not describe these masks."""


def choose_entries(
    chosen: Path | None, side_files: list[Path], encoding: Encoding, void: set[int], known: Classes | None
) -> Entries:
    """The entries of the file given with --classes, or else of the side files if they fit the pixels and agree."""
    if chosen is None:
        return _from_side_files(side_files, encoding, void, known)
    entries = read_class_file(chosen)
    notes.consult(chosen)
    _warn_unless_unicode(chosen)
    try:
        return _place(chosen, entries, encoding, set(encoding.codes) if only_renumbers(entries) else void, known)
    except ContradictsMasks as error:
        message = f"--classes does not fit: {error}. Fix the file, or use --ignore."
        raise notes.stop("classes", message, chosen) from None


def _place(path: Path, entries: list[Entry], encoding: Encoding, optional: set[int], known: Classes | None) -> Entries:
    channel = channel_of_numbers(encoding)
    if channel and not any(entry.color and entry.color in encoding.counts for entry in entries):
        optional = set(channel.numbers(optional).values())
        known = channel.with_numbers(known) if known else None
        by_number = _place(path, entries, channel.as_numbers(encoding), optional, known)
        notes.assume(f"The masks contain class numbers in their {channel.name} channel.")
        return channel.as_colors(by_number)
    as_in_training = placed_as_in_training(entries, encoding, known) if known else None
    if as_in_training:
        return as_in_training
    _refuse_two_countings(path, entries, encoding)
    return entries_by_code(entries, encoding, optional)


def placed_as_in_training(entries: list[Entry], encoding: Encoding, known: Classes) -> Entries | None:
    """`road, tree, water` stood for 1, 2, 3 in training. So they do here, although these masks hold only 1 and 2."""
    if entries[0].has_key or known.drawn or encoding.planes or not known.table.keys() >= set(encoding.codes):
        return None
    try:
        found = by_place(entries, sorted(code for code, index in known.table.items() if index != IGNORE and code >= 0))
    except ContradictsMasks:
        return None
    names = [fold(name) for name in known.names]
    at_code = {code: names[index] for code, index in known.table.items() if index != IGNORE}
    agreeing = [at_code.get(code) == fold(e.name or "") for code, e in found.items() if fold(e.name or "") in names]
    return found if agreeing and all(agreeing) else None


def only_renumbers(entries: list[Entry]) -> bool:
    """A file such as `255 -> 1` need not list the values that stay as they are."""
    return all(entry.value is not None and (entry.name is None or entry.ignore) for entry in entries)


def _from_side_files(side_files: list[Path], encoding: Encoding, void: set[int], known: Classes | None) -> Entries:
    fitting: dict[Path, Entries] = {}
    for path, entries in read_side_files(side_files).items():
        try:
            fitting[path] = _place(path, [replace(entry, to=None) for entry in entries], encoding, void, known)
        except ContradictsMasks as error:
            notes.warn("classes", f"This class file is not used, because {error}. Name classes with --classes.", path)
    if not fitting:
        return {}
    namings = {tuple(found[code].name for code in encoding.codes if code in found) for found in fitting.values()}
    if len(namings) > 1:
        raise notes.stop("classes", "These class files disagree. Choose one with --classes.", *fitting)
    nearest = next(iter(fitting))
    tell_of_class_file(nearest)
    notes.consult(*fitting)
    return fitting[nearest]


def tell_of_class_file(path: Path) -> None:
    notes.assume(f"Class names come from {notes.name(path)}.")
    notes.consult(path)
    _warn_unless_unicode(path)


def _warn_unless_unicode(path: Path) -> None:
    if not is_unicode(path):
        message = "This class file is read in an encoding that is a guess. If names look wrong, save it as UTF-8."
        notes.warn("classes", message, path)


def read_side_files(side_files: list[Path]) -> dict[Path, list[Entry]]:
    """The entries of each. One with a general name, such as `config.json`, may hold something else."""
    found = {}
    for path in side_files:
        named_for_classes = any(word in fold(path.stem) for word in _WORDS_OF_CLASS_FILES)
        try:
            entries = read_class_file(path)
        except FileError as error:
            text, parses = _text_of_tree(path)
            is_usual = fold(path.name) in _USUAL_NAMES
            lists_classes = is_usual and bool(re.search(r'"labels"\s*:\s*\{|^names:', text, re.MULTILINE))
            is_for_classes = named_for_classes or is_usual or has_key_of_classes(text)
            # Without such a file, a value that it ignores would become a class.
            if (is_for_classes and not parses) or (lists_classes and '"ignore"' in text):
                raise notes.stop("classes", f"This class file {error.cause}", path) from None
            if named_for_classes or lists_classes:
                notes.warn("classes", f"This class file is not used: it {error.cause}", path)
            continue
        if named_for_classes or _is_list_of_names(path, entries):
            found[path] = entries
    return found


def _text_of_tree(path: Path) -> tuple[str, bool]:
    """Empty unless it is JSON or YAML that is small enough for a class file; and False if that does not parse."""
    text = None
    with suppress(FileError):
        if path.suffix.lower() in TREE_SUFFIXES:
            parse_tree(path, text := read_text(path, MAX_CLASS_FILE_BYTES))
        return text or "", True
    return text or "", text is None


def _is_list_of_names(path: Path, entries: list[Entry]) -> bool:
    """Settings such as `{"epochs": 10}` and `{"model": "unet"}` parse as entries too."""
    one_setting = len(entries) == 1 and path.suffix == ".json"
    return not one_setting and all(entry.name and entry.to is None for entry in entries)


def entries_by_code(entries: list[Entry], encoding: Encoding, optional: set[int]) -> Entries:
    """Codes in `optional` need no entry, and neither does 0, which lists often leave out."""
    needed = [code for code in encoding.codes if code not in optional]
    by_color = _by_color(entries)
    if encoding.reading == "color":
        if not by_color:
            raise ContradictsMasks(f"it gives no colours, and the masks contain {_shown(needed, encoding)}")
        is_inexact = encoding.snap or (encoding.lossy and not by_color.keys() >= set(needed))
        if is_inexact and are_near(needed, by_color, "color"):
            encoding.snap_to({*by_color, *optional})  # The file knows the exact colours, and the thin classes too.
            return by_color
        found = by_color
    else:
        found = _by_number(entries, by_color, needed, encoding)
        if counts_from_one(found, needed):
            raise ContradictsMasks(f"it seems to count from 1, where the masks contain {_shown(needed, encoding)}")
    _check_all_listed(found, needed, encoding)
    return found


def _by_color(entries: list[Entry]) -> Entries:
    colors = [entry.color for entry in entries if entry.color is not None]
    if len(set(colors)) < len(colors) and entries[0].value is None:
        raise ContradictsMasks("it gives two classes the same colour")
    return {entry.color: entry for entry in entries if entry.color is not None}


def are_near(codes: list[int], anchors: Collection[int], reading: Reading) -> bool:
    if not codes:
        return False
    offsets = channels(np.array(codes), reading)[:, None] - channels(np.array(list(anchors)), reading)
    return bool((np.abs(offsets).max(2).min(1) <= SNAP_DISTANCE).all())


def _by_number(entries: list[Entry], by_color: Entries, needed: list[int], encoding: Encoding) -> Entries:
    """By the values that the file gives, else by the palette's colours, and else by the order of its lines."""
    if entries[0].value is not None:
        return {entry.value: entry for entry in entries if entry.value is not None}
    if len(entries) == len(encoding.planes):
        return dict(zip(encoding.planes, entries, strict=True))
    colors = {code: encoding.colors.get(code, code * GREY) for code in needed}
    if len(colors) > 1 and colors.get(0) == 0 and 0 not in by_color:  # Lists often leave the black background out.
        del colors[0]
    if not by_color or not by_color.keys() >= set(colors.values()) or len(set(colors.values())) < len(colors):
        return by_place(entries, needed)
    found = {code: by_color[color] for code, color in colors.items()}
    in_order = dict(enumerate(entries))
    return in_order if found.items() <= in_order.items() else found  # The order also places the absent classes.


def by_place(entries: list[Entry], codes: list[int]) -> Entries:
    """Names without values. Three names stand for 0, 1, 2; or for 0, 128, 255; or for 1, 2, 3."""
    entries = without_ignore_line(entries)
    if not codes or (codes[0] >= 0 and codes[-1] < len(entries)):
        return dict(enumerate(entries))
    if len(entries) == len(codes):
        return dict(zip(codes, entries, strict=True))
    if len(entries) == 1 and len(codes) == 2 and codes[0] == 0:
        return {codes[1]: entries[0]}
    if codes[0] >= 1 and codes[-1] == len(entries):
        return dict(enumerate(entries, 1))
    raise ContradictsMasks(
        f"its {count(len(entries), 'name')} cannot be matched to {some(codes, 12)}; put the value before each name"
    )


def _refuse_two_countings(path: Path, entries: list[Entry], encoding: Encoding) -> None:
    """Four names without values, for masks of 1, 2, 3: either the first name has no pixel, or the last has none."""
    if entries[0].has_key or entries[0].name == IGNORE_NAME or encoding.reading == "color" or encoding.planes:
        return
    codes = [code for code in encoding.codes if 0 <= code < 255]
    if not any(codes) or codes[-1] >= len(entries) or fold(entries[0].name or "").strip("_") in _NAMES_FOR_ZERO:
        return
    if codes[0] == 0 and (len(entries) == codes[-1] + 1 or not encoding.zero_is_nodata):
        return
    code = next(code for code in encoding.codes if code > 0)
    message = (
        f"No mask has a class 0, so these names can count from 0, which makes {code} {entries[code].name!r}, "
        f"or from 1, which makes it {entries[code - 1].name!r}. Put the value before each name in the file, "
        f"as `0 {entries[0].name}` or `1 {entries[0].name}`."
    )
    raise notes.stop("ambiguous", message, path)


def counts_from_one(found: Entries, needed: list[int]) -> bool:
    """A file of `1 background, 2 road, 3 tree` for masks of 0, 1, 2 would shift every name."""
    if 0 not in needed or 0 in found:
        return False
    lists_background = any(fold(entry.name or "") in BACKGROUNDS for entry in found.values())
    shifted = len(needed) > 2 and sorted(found) == [code + 1 for code in needed]
    return lists_background or shifted


def _check_all_listed(found: Entries, needed: list[int], encoding: Encoding) -> None:
    unlisted = [code for code in needed if code not in found and code != 0]
    if not unlisted:
        return
    cause = f"the masks contain {_shown(unlisted, encoding)}, which it does not list"
    unused = [code for code in found if code not in encoding.counts]
    raise ContradictsMasks(f"{cause}, and never {_shown(unused, encoding)}" if unused else cause)


def _shown(codes: Iterable[int], encoding: Encoding) -> str:
    return some((value_of(code, encoding.reading) for code in codes), 12)


@dataclass(frozen=True)
class Drawn:
    codes: dict[str, int]
    """By name."""
    entries: Entries
    places: frozenset[str] = frozenset()
    """The names that are only places in a list of classes that was not found."""


def name_drawn_classes(
    labels: Collection[Label], declared: list[str], chosen: Path | None, side_files: list[Path]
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
        files = {} if declared else read_side_files(side_files)
    for path, entries in files.items():
        listed = _from_class_file(entries, used, are_numbers=are_numbers, are_places=are_places)
        unlisted = _class_keys(used) - listed.keys()
        if not unlisted:
            tell_of_class_file(path)
            return _numbered(listed | {fold(name): Entry(name) for name in used if fold(name) not in listed}, used)
        message = f"The shapes have the classes {some(sorted(unlisted))}, which this file does not list."
        if chosen:
            raise notes.stop("classes", f"{message} Add them to it.", path)
        notes.warn("classes", f"{message} It is not used.", path)
    in_order = sorted(used, key=int) if are_numbers else sorted(used, key=fold)
    drawn = _numbered(_from_names([*declared, *in_order]), used)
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
        return {name: replace(entry, to=entry.value) if entry.to is None else entry for name, entry in by_name.items()}
    return by_name


def gives_values(entries: list[Entry]) -> bool:
    """`{"bush": 5, "pond": 2}` says what masks should hold. `0: bush` only counts from 0, which is the background's."""
    return all(entry.value or fold(entry.name or "") in BACKGROUNDS for entry in entries)


def _from_names(names: list[str]) -> Listed:
    listed: Listed = {}
    for name in names:
        first = listed.setdefault(fold(name), Entry(name))
        if first.name != name:
            notes.assume(f"{name!r} and {first.name!r} are one class.")
    for slip in sorted(key for key in listed if key.endswith((".", ",")) and key[:-1] in listed):
        notes.warn(
            "classes", f"{slip!r} and {slip[:-1]!r} are two classes. If they are one, merge them with --classes."
        )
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
