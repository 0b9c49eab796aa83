"""From the values in the masks, a class file and `--ignore` to Classes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from maskwright.datasets.classes.class_files import Entry, parse_color
from maskwright.datasets.classes.encoding import Encoding, codes_as_read, void_codes
from maskwright.datasets.classes.names import choose_entries
from maskwright.datasets.scan.samples import MaskFacts
from maskwright.datasets.text import fold, whole_number
from maskwright.errors import some
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import (
    IGNORE,
    MOST_CLASSES,
    TRANSPARENT,
    Class,
    Classes,
    Reading,
    code_of,
    display_color,
    hex_color,
    value_of,
)


def ignored_codes(
    ignore: Sequence[str], reading: Reading, colors: Mapping[int, int]
) -> tuple[dict[int, str], list[str]]:
    """The codes that `--ignore` gives as numbers or colours, each with its text, and the rest, which are names."""
    codes, rest = {}, []
    for text in ignore:
        number, color = whole_number(text), parse_color(text)
        if number is not None:
            codes[number * 0x010101 if reading == "color" and 0 <= number <= 255 else number] = text
        elif color is None:
            rest.append(text)
        elif reading == "color":
            codes[color] = text
        elif indices := [index for index, own in colors.items() if own == color]:
            codes[indices[0]] = text
        elif color == (color & 255) * 0x010101 and not colors:
            codes[color & 255] = text
        else:
            rest.append(text)
    return codes, rest


def build_classes(
    encoding: Encoding,
    masks: Sequence[MaskFacts],
    options: DataOptions,
    side_files: list[Path],
    notes: Notes,
    shapes: tuple[dict[str, int], dict[int, Entry]] | None = None,
) -> Classes:
    reading = encoding.reading
    if len(encoding.codes) > MOST_CLASSES:
        busiest = max(masks, key=lambda mask: len(mask.codes)).path
        raise notes.stop(
            "classes",
            f"The masks hold over {MOST_CLASSES:,} values, the limit for classes. "
            "If these are photos or instance masks, name the class masks with --masks.",
            busiest,
        )
    ignored, ignored_names = ignored_codes(options.ignore, reading, encoding.colors)
    void = {} if shapes else void_codes(encoding, masks)
    chosen = Path(options.classes) if options.classes else None
    drawn, entries = shapes or ({}, choose_entries(chosen, side_files, encoding, {*ignored, *void}, notes))
    if 255 in void and 255 not in ignored and 255 not in entries:
        _refuse_two_foregrounds(encoding, masks, notes)
    for code, reason in void.items():
        listed = (
            chosen and code in entries and fold(entries[code].name or "") not in ("void", "unlabeled", "unlabelled")
        )
        if code not in ignored and not listed:
            notes.assume(f"{code} means no label, because {reason}. To make it a class, list it in --classes.")
            ignored[code] = ""
    for code, text in ignored.items():
        if code not in encoding.counts:
            notes.warn("ignore", f"--ignore {text} has no effect: no mask holds that value.")

    entries = {code: entries.get(code, Entry()) for code in sorted({*entries, *encoding.codes})}
    if unknown := [text for text in ignored_names if fold(text) not in {fold(e.name or "") for e in entries.values()}]:
        known = some((entry.name or value_of(code, reading) for code, entry in entries.items()), 30)
        raise notes.stop("ignore", f"--ignore {some(unknown)} is no value, colour or class here. Choose from {known}.")
    for code, entry in entries.items():
        if entry.ignore or fold(entry.name or "") in map(fold, ignored_names):
            ignored[code] = ""
    kept = {code: entry for code, entry in entries.items() if code not in ignored}
    targets = moved_values(kept, notes, merge_names=chosen is not None)
    if TRANSPARENT in encoding.counts:
        _place_transparent(targets, kept, ignored, reading, notes)

    values = sorted(set(targets.values()))
    if len(values) > MOST_CLASSES:
        raise notes.stop("classes", f"There are over {MOST_CLASSES:,} classes, the limit. Merge some with --classes.")
    items = [_class(value, index, targets, kept, encoding, len(values)) for index, value in enumerate(values)]
    spare = (*sorted(code for code in ignored if code in encoding.counts), *_spare_codes(reading))
    if reading == "color":  # GDAL applies nodata to each band alone, so it must be a level that no class has in any.
        levels = {value >> shift & 255 for value in values for shift in (0, 8, 16)}
        greys = (level * 0x010101 for level in (0, *range(255, 0, -1)) if level not in levels)
        spare = (*sorted(greys, key=lambda grey: (grey not in ignored, grey in targets)), *spare)
    return Classes(
        items=tuple(items),
        reading=reading,
        table={code: values.index(target) for code, target in targets.items()} | dict.fromkeys(ignored, IGNORE),
        void=value_of(
            next(code for code in (spare if not shapes else _spare_codes(reading)) if code not in values), reading
        ),
        snap=encoding.snap,
        palette=bool(encoding.colors),
        drawn=drawn,
    )


def _spare_codes(reading: Reading) -> tuple[int, ...]:
    return (0, 0xFFFFFF, *range(0x010101, 0x020202)) if reading == "color" else (255, 128, *range(254, 0, -1), 65535)


def _refuse_two_foregrounds(encoding: Encoding, masks: Sequence[MaskFacts], notes: Notes) -> None:
    if encoding.codes != [0, 1, 255]:
        return
    held = [(mask.path, set(codes_as_read(mask, encoding.reading).tolist())) for mask in masks]
    ones, highs = [path for path, codes in held if 1 in codes], [path for path, codes in held if codes == {0, 255}]
    if highs and not any(codes >= {1, 255} for _, codes in held):
        raise notes.stop(
            "ambiguous",
            "Some masks hold 0 and 1, and others 0 and 255. If 255 means no label, pass --ignore 255. "
            "If both are the object, pass --classes with a file of the line `255 -> 1`.",
            ones[0],
            highs[0],
        )


def moved_values(entries: dict[int, Entry], notes: Notes, *, merge_names: bool) -> dict[int, int]:
    """The value that each code ends up as. All moves happen at once, so they cannot chain."""
    first: dict[str, int] = {}
    for code, entry in entries.items():
        if entry.name and not isinstance(entry.to, str):
            first.setdefault(fold(entry.name), code if entry.to is None else entry.to)
    targets = {}
    for code, entry in entries.items():
        if isinstance(entry.to, str):
            color = parse_color(entry.to)
            targets[code] = first.setdefault(fold(entry.to), code) if color is None else color
        elif entry.to is not None:
            targets[code] = entry.to
        else:
            targets[code] = first[fold(entry.name)] if entry.name and merge_names else code
    if moved := [f"{entries[code].name or code} as {target}" for code, target in targets.items() if code != target]:
        notes.assume(f"--classes reads {some(moved, 12)}.")
    return targets


def _place_transparent(
    targets: dict[int, int], entries: dict[int, Entry], ignored: dict[int, str], reading: Reading, notes: Notes
) -> None:
    if 0 in ignored or (0 in targets and len(targets) > 1):
        notes.assume("Transparent mask pixels have no label, because the background has a value of its own.")
        return
    notes.assume("Transparent mask pixels are the background.")
    targets[TRANSPARENT] = 0
    entries[TRANSPARENT] = Entry("background")
    if 0 in targets:  # Black strokes on nothing.
        targets[0] = 0xFFFFFF if reading == "color" else 255


def _class(
    value: int, index: int, targets: dict[int, int], entries: dict[int, Entry], encoding: Encoding, total: int
) -> Class:
    sources = [code for code, target in targets.items() if target == value]
    members = [entries[code] for code in sorted(sources, key=lambda code: code != value)]
    given = [e.to for e in members if isinstance(e.to, str) and parse_color(e.to) is None] + [e.name for e in members]
    written = value_of(value, encoding.reading)
    usual = ("background", "foreground")[index] if total == 2 and 0 in targets.values() else str(written)
    colors = [entry.color for entry in members] + [encoding.colors.get(code) for code in sources]
    color = code_of(written) if encoding.reading == "color" else next((c for c in colors if c is not None), None)
    name = next(filter(None, given), usual)
    return Class(name=name, value=written, color=display_color(index) if color is None else hex_color(color))
