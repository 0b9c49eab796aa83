"""Matching the entries of a class file to the values that the masks really hold."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from maskwright.datasets.classes.class_files import Entry, read_class_file
from maskwright.datasets.classes.encoding import Encoding
from maskwright.datasets.text import fold
from maskwright.errors import FileError, some
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import SNAP_DISTANCE, channels, value_of

BACKGROUNDS = ("background", "_background_", "__background__", "bg")


def entries_by_code(entries: list[Entry], encoding: Encoding, optional: set[int]) -> dict[int, Entry]:
    """Each entry under its code. ValueError says how the file contradicts the pixels.

    Codes in `optional` need no entry, and neither does 0, which lists often leave out.
    """
    needed = [code for code in encoding.codes if code not in optional]
    by_color = {entry.color: entry for entry in entries if entry.color is not None}
    shown = some((value_of(code, encoding.reading) for code in needed), 12)
    if len(by_color) < sum(entry.color is not None for entry in entries) and entries[0].value is None:
        raise ValueError("it gives two classes the same colour")
    if encoding.reading == "color":
        if not by_color:
            raise ValueError(f"it gives no colours, and the masks hold {shown}")
        found = by_color
        apart = np.abs(channels(np.array(needed))[:, None] - channels(np.array(list(found)))) if needed else None
        if encoding.snap and apart is not None and (apart.max(2).min(1) <= SNAP_DISTANCE).all():
            encoding.snap_to({*found, *optional})  # The file knows the exact colours, and the thin classes too.
            return found
    elif entries[0].value is not None:
        found = {entry.value: entry for entry in entries if entry.value is not None}
    else:
        colors = {code: encoding.colors.get(code, code * 0x010101) for code in needed}
        if (
            by_color
            and all(color in by_color for color in colors.values())
            and len(set(colors.values())) == len(colors)
        ):
            found = {code: by_color[color] for code, color in colors.items()}
            if all(code < len(entries) and entries[code] == entry for code, entry in found.items()):
                found = dict(enumerate(entries))
        else:
            found = _by_place(entries, needed, shown)
    if 0 in needed and 0 not in found and encoding.reading != "color":
        called_background = any(fold(entry.name or "") in BACKGROUNDS for entry in entries)
        if called_background or (len(needed) > 2 and sorted(found) == [code + 1 for code in needed]):
            raise ValueError(f"it seems to count from 1, where the masks hold {shown}")
    if unlisted := [code for code in needed if code not in found and code != 0]:
        unused = [value_of(code, encoding.reading) for code in found if code not in encoding.counts]
        raise ValueError(
            f"the masks hold {some((value_of(code, encoding.reading) for code in unlisted), 12)}, which it does not list"
            + (f", and never {some(unused, 12)}" if unused else "")
        )
    return found


def _by_place(entries: list[Entry], codes: list[int], shown: str) -> dict[int, Entry]:
    if entries[0].name == "__ignore__":  # LabelMe gives this line the number -1.
        entries = entries[1:]
    if not codes or (codes[0] >= 0 and codes[-1] < len(entries)):
        return dict(enumerate(entries))
    if len(entries) == len(codes):
        return dict(zip(codes, entries, strict=True))
    if len(entries) == 1 and len(codes) == 2 and codes[0] == 0:
        return {codes[1]: entries[0]}
    if codes[0] >= 1 and codes[-1] == len(entries):
        return dict(enumerate(entries, 1))
    raise ValueError(f"its {len(entries)} names do not say which of {shown} they stand for; put the value before each")


def choose_entries(
    chosen: Path | None, side_files: list[Path], encoding: Encoding, optional: set[int], notes: Notes
) -> dict[int, Entry]:
    """The entries of the file given with --classes, or else of the side files if they fit the pixels and agree."""
    if chosen:
        entries = read_class_file(chosen)
        partial = all(entry.value is not None and (entry.name is None or entry.ignore) for entry in entries)
        try:
            return entries_by_code(entries, encoding, set(encoding.codes) if partial else optional)
        except ValueError as error:
            raise notes.stop(
                "classes", f"--classes does not fit: {error}. Mend the file, or use --ignore.", chosen
            ) from None
    fitting: dict[Path, dict[int, Entry]] = {}
    for path, entries in readable(side_files, notes).items():
        try:
            fitting[path] = entries_by_code([replace(entry, to=None) for entry in entries], encoding, optional)
        except ValueError as error:
            notes.warn("classes", f"This class file is not used, because {error}. Name classes with --classes.", path)
    if len({tuple(found[code].name for code in encoding.codes if code in found) for found in fitting.values()}) > 1:
        raise notes.stop("classes", "These class files disagree. Choose one with --classes.", *fitting)
    for path, found in fitting.items():
        notes.assume(f"Class names come from {notes.name(path)}.")
        return found
    return {}


def readable(side_files: list[Path], notes: Notes) -> dict[Path, list[Entry]]:
    """The entries of each side file. One with a general name, such as `data.yaml`, may hold something else."""
    found = {}
    for path in side_files:
        general = not any(word in fold(path.stem) for word in ("class", "label", "categ", "color", "colour"))
        try:
            entries = read_class_file(path)
        except FileError as error:
            if not general:
                notes.warn("classes", f"This class file is not used: it {error.cause}", path)
            continue
        if not general or (
            (len(entries) > 1 or path.suffix != ".json") and all(entry.to is None and entry.name for entry in entries)
        ):
            found[path] = entries
    return found


def name_drawn_classes(
    used: set[str], declared: list[str], chosen: Path | None, side_files: list[Path], notes: Notes
) -> tuple[dict[str, int], dict[int, Entry]]:
    """The code of each name that shapes carry, and the entry of each code. Background is 0."""
    numbered = bool(used) and not declared and all(name.isdecimal() for name in used)
    files = {chosen: read_class_file(chosen)} if chosen else {} if declared else readable(side_files, notes)
    for path, entries in files.items():
        entries = [entry for entry in entries if entry.name != "__ignore__" or entry.value is not None]
        by_number = {str(place if e.value is None else e.value): e for place, e in enumerate(entries)}
        by_name = {fold(entry.name or ""): entry for entry in entries}
        keys = {fold(name) for name in used} - {"__ignore__", *BACKGROUNDS}
        listed = by_number if numbered and (keys <= by_number.keys() or not keys <= by_name.keys()) else by_name
        if listed is by_name and all(e.value or fold(e.name or "") in BACKGROUNDS for e in entries):
            listed = {name: replace(e, to=e.value if e.to is None else e.to) for name, e in by_name.items()}
        if len(keys) == 1 and used == {"object"} and len(set(by_name) - set(BACKGROUNDS)) == 1:
            listed = {name if name in BACKGROUNDS else "object": entry for name, entry in by_name.items()}
        if absent := keys - listed.keys():
            message = f"The shapes have the classes {some(sorted(absent))}, which this file does not list."
            if chosen:
                raise notes.stop("classes", f"{message} Add them to it.", path)
            notes.warn("classes", f"{message} It is not used.", path)
            continue
        notes.assume(f"Class names come from {notes.name(path)}.")
        return _number({**listed, **{fold(name): Entry(name) for name in used if fold(name) not in listed}}, used)
    order = sorted(used, key=lambda name: (int(name), "") if numbered else (0, fold(name)))
    listed = {}
    for name in (*declared, *order):
        if listed.setdefault(fold(name), Entry(name)).name != name:
            notes.assume(f"{name!r} and {listed[fold(name)].name!r} are one class.")
    return _number(listed, used)


def _number(listed: dict[str, Entry], used: set[str]) -> tuple[dict[str, int], dict[int, Entry]]:
    codes, entries = {}, {0: Entry("background")}
    for key, entry in sorted(listed.items(), key=lambda item: (item[0] == "__ignore__", item[1].value or 0)):
        if fold(entry.name or "") in BACKGROUNDS:
            codes[key] = 0
        else:
            codes[key] = len(entries)
            entries[len(entries)] = replace(entry, ignore=entry.ignore or key == "__ignore__")
    return codes | {name: codes[fold(name)] for name in sorted(used)}, entries
