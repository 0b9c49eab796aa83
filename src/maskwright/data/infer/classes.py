"""From scanned labels, a class file and `--ignore` to Classes. `decide_classes` is the one way in."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.align import ClassTable, FoundClass, default_name, void_to_write
from maskwright.data.facts import MaskFacts
from maskwright.data.infer.class_files import Entry, parse_color
from maskwright.data.infer.class_names import Drawn, Entries, are_near, choose_entries
from maskwright.data.infer.encoding import Encoding, channel_of_numbers, choose_reading, drawn_encoding, find_encoding
from maskwright.data.text import fold, whole_number
from maskwright.errors import some
from maskwright.io.codes import channels
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import (
    GREY,
    IGNORE,
    LOWEST_SPREAD_LEVEL,
    MAX_CLASSES,
    SNAP_DISTANCE,
    TRANSPARENT,
    WHITE,
    Class,
    Classes,
    Reading,
    code_of,
    display_color,
    hex_color,
    value_of,
)
from maskwright.schema.spec import MaskForm, Numbered, Planes

_CLASS_NUMBERS_END = {65535: 4096, 255: LOWEST_SPREAD_LEVEL}
"""For each usual marker of "no label": below what the other values are plainly class numbers."""
_NAMES_OF_VOID = ("void", "unlabeled", "unlabelled")


def moved_values(entries: Entries, *, merge_names: bool) -> dict[int, int]:
    """All moves happen at once, so `1 -> 2` and `2 -> 1` swap. With `merge_names`, codes of one name become the first."""
    value_of_name: dict[str, int] = {}
    for code, entry in entries.items():
        if entry.name and not isinstance(entry.to, str):
            value_of_name.setdefault(fold(entry.name), code if entry.to is None else entry.to)
    targets = {}
    for code, entry in entries.items():
        if isinstance(entry.to, int):
            targets[code] = entry.to
        elif entry.to is not None:
            color = parse_color(entry.to)
            targets[code] = value_of_name.setdefault(fold(entry.to), code) if color is None else color
        elif entry.name and merge_names:
            targets[code] = value_of_name[fold(entry.name)]
        else:
            targets[code] = code
    moved = [f"{entries[code].name or code} as {target}" for code, target in targets.items() if code != target]
    if moved:
        notes.assume(f"--classes reads {some(moved, 12)}.")
    return targets


def place_transparent(
    targets: dict[int, int],
    entries: Entries,
    ignored: Collection[int],
    reading: Reading,
    expected: Classes | None,
) -> None:
    """Transparency around strokes is their background. Beside a background of 0 it is no label."""
    if 0 in ignored or (0 in targets and len(targets) > 1):
        notes.assume("Transparent mask pixels have no label, because the background has a value of its own.")
        return
    # These could be training masks of several classes that only happen to lack the background.
    if expected and len(expected) > 2 and TRANSPARENT not in expected.table and expected.table.keys() >= {0, *targets}:
        message = "Transparent mask pixels have no label, because the background had a value of its own in training."
        notes.warn("classes", f"{message} If they are the background, save the masks without transparency.")
        return
    notes.assume("Transparent mask pixels are the background.")
    targets[TRANSPARENT] = 0
    entries[TRANSPARENT] = Entry("background")
    if 0 in targets:  # Black strokes on nothing.
        targets[0] = WHITE if reading == "color" else 255


def conventional_void(encoding: Encoding, masks: Sequence[MaskFacts], expected: Classes | None) -> dict[int, str]:
    """Each code with its reason. No convention but a number below -1 ever leaves fewer than two classes."""
    if encoding.reading == "color" or encoding.snap:
        return {}
    void: dict[int, str] = {}

    def others(code: int) -> set[int]:
        return set(encoding.codes) - {code, *void}

    nodata = {mask.nodata for mask in masks}
    for code in encoding.codes:
        if code in nodata and len(others(code)) >= 2:
            void[code] = "the files call it nodata"
    for code in encoding.codes:
        if code < -1 or (code == -1 and len(others(code)) >= 2):
            void[code] = "it is negative"
    for code in _CLASS_NUMBERS_END:
        if code in encoding.counts and is_void_marker(code, others(code), in_palette=code in encoding.colors):
            void[code] = "the other values are small class numbers"
    if expected and not expected.drawn and expected.table.keys() >= set(encoding.codes):
        # These are the values of the training masks, so one that was made a class there is one here.
        return {code: reason for code, reason in void.items() if expected.table[code] == IGNORE}
    return void


def void_in_training(encoding: Encoding, expected: Classes | None) -> set[int]:
    """A list of classes need not name 11 if the model was trained with `--ignore 11`."""
    if expected is None or expected.drawn or expected.reading != encoding.reading or len(encoding.codes) <= 2:
        return set()
    return {code for code, index in expected.table.items() if index == IGNORE}


def is_void_marker(marker: int, others: Collection[int], *, in_palette: bool = False) -> bool:
    """255 beside class numbers, as in 0, 1, 255, means "no label". In 0, 255 and in 0, 128, 255 it is a class."""
    if len(others) < 2 or max(others) > marker:
        return False
    small = max(others) < _CLASS_NUMBERS_END[marker]
    counted_up = len(others) > max(others) / 4  # As in 0, 1, ..., 150.
    return small or counted_up or in_palette


def refuse_two_foregrounds(encoding: Encoding, masks: Sequence[MaskFacts]) -> None:
    """Where no mask has both 1 and 255, the 255 is either "no label" or another way to write the object."""
    if encoding.codes != [0, 1, 255]:
        return
    held = {mask.path: set(mask.codes_as(encoding.reading).tolist()) for mask in masks}
    with_ones = [path for path, codes in held.items() if 1 in codes]
    with_255 = [path for path, codes in held.items() if codes == {0, 255}]
    if with_255 and not any(codes >= {1, 255} for codes in held.values()):
        message = (
            "Some masks contain 0 and 1, and others 0 and 255. If 255 means no label, pass --ignore 255. "
            "If both are the object, pass --classes with a file of the line `255 -> 1`."
        )
        raise notes.stop("ambiguous", message, with_ones[0], with_255[0])


class Ignored(NamedTuple):
    """What `--ignore` was given."""

    codes: dict[int, str]
    """Numbers and colours, each with its text."""
    names: list[str]


def parse_ignore(texts: Sequence[str], reading: Reading, palette: Mapping[int, int]) -> Ignored:
    ignored = Ignored({}, [])
    for text in texts:
        code = _code_to_ignore(text, reading, palette)
        if code is None:
            ignored.names.append(text)
        else:
            ignored.codes[code] = text
    return ignored


def ignored_in(encoding: Encoding, texts: Sequence[str]) -> Ignored:
    """Where one channel holds the class numbers, a number means that channel's, and not a grey."""
    channel = channel_of_numbers(encoding)
    if channel:
        colors = {text: hex_color(n * channel.step) for text in texts if (n := whole_number(text)) and 0 < n <= 255}
        texts = [colors.get(text, text) for text in texts]
    return parse_ignore(texts, encoding.reading, encoding.colors)


def _code_to_ignore(text: str, reading: Reading, palette: Mapping[int, int]) -> int | None:
    """A number can name a grey among colours, and a colour can name a palette's index or a grey level."""
    number, color = whole_number(text), parse_color(text)
    if number is not None:
        return number * GREY if reading == "color" and 0 <= number <= 255 else number
    if color is None or reading == "color":
        return color
    if palette:
        return next((index for index, shown in palette.items() if shown == color), None)
    level = color & 255
    return level if color == level * GREY else None


@dataclass(frozen=True)
class LabelEvidence:
    """All that is known of a set's labels before its classes are decided."""

    encoding: Encoding
    masks: Sequence[MaskFacts]
    side_files: list[Path]
    drawn: Drawn | None = None
    expected: Classes | None = None
    """The classes that the result will be aligned to."""
    implied: Entries = field(default_factory=dict)
    """Classes that are known without a class file, as those of planes and of a model's own predictions are."""


def build_classes(evidence: LabelEvidence, options: DataOptions) -> ClassTable:
    encoding, drawn = evidence.encoding, evidence.drawn
    _check_code_count(encoding, evidence.masks)
    asked = ignored_in(encoding, options.ignore)
    entries, void = (drawn.entries, []) if drawn else _describe_masks(evidence, asked, options.class_file)
    entries = {code: entries.get(code, Entry()) for code in sorted({*entries, *encoding.codes})}
    _check_ignored(asked, entries, evidence)
    names = set(map(fold, asked.names))
    dropped = [code for code, entry in entries.items() if entry.ignore or fold(entry.name or "") in names]
    ignored = [*asked.codes, *void, *dropped]

    kept = {code: entry for code, entry in entries.items() if code not in ignored}
    targets = moved_values(kept, merge_names=options.classes is not None)
    if TRANSPARENT in encoding.counts:
        place_transparent(targets, kept, ignored, encoding.reading, evidence.expected)
    values = sorted(set(targets.values()))
    if len(values) > MAX_CLASSES:
        raise notes.stop("classes", f"There are over {MAX_CLASSES:,} classes, the limit. Merge some with --classes.")

    members: dict[int, Entries] = {value: {} for value in values}
    for code, target in targets.items():
        members[target][code] = kept[code]
    found = tuple(_found_class(value, members[value], index, evidence) for index, value in enumerate(values))
    stored_void = [] if drawn else sorted(code for code in ignored if code in encoding.counts)
    classes = Classes(
        items=tuple(_stored_class(one, values, encoding.reading) for one in found),
        reading=encoding.reading,
        table={code: values.index(target) for code, target in targets.items()} | dict.fromkeys(ignored, IGNORE),
        void=value_of(void_to_write(targets, stored_void, encoding.reading), encoding.reading),
        snap=encoding.snap,
        palette=bool(encoding.colors),
        drawn=drawn.codes if drawn else {},
    )
    taken_out = {code: replace(entries.get(code, Entry()), to=None) for code in (*asked.codes, *dropped)}
    return ClassTable(classes, found, tuple(_found_class(c, {c: entry}, 0, evidence) for c, entry in taken_out.items()))


def _check_code_count(encoding: Encoding, masks: Sequence[MaskFacts]) -> None:
    if len(encoding.codes) > MAX_CLASSES:
        message = (
            f"The masks contain over {MAX_CLASSES:,} values, the limit for classes. "
            "If these are photos, or number objects of several classes, take other masks as the labels."
        )
        raise notes.stop("classes", message, max(masks, key=lambda mask: len(mask.codes)).path)


def _describe_masks(evidence: LabelEvidence, asked: Ignored, class_file: Path | None) -> tuple[Entries, list[int]]:
    """What a class file says of each code, and the codes that are void by convention, unless it lists them."""
    encoding = evidence.encoding
    reasons = conventional_void(encoding, evidence.masks, evidence.expected)
    need_no_name = {*asked.codes, *reasons, *void_in_training(encoding, evidence.expected)}
    entries = choose_entries(class_file, evidence.side_files, encoding, need_no_name, evidence.expected)
    entries = evidence.implied | entries
    if 255 in reasons and 255 not in asked.codes and 255 not in entries:
        refuse_two_foregrounds(encoding, evidence.masks)
    void = []
    for code, reason in reasons.items():
        made_a_class = class_file and code in entries and fold(entries[code].name or "") not in _NAMES_OF_VOID
        if code not in asked.codes and not made_a_class:
            where = "the class file" if class_file else "--classes"
            notes.assume(f"{code} means no label, because {reason}. To make it a class, list it in {where}.")
            void.append(code)
    return entries, void


def warn_of_absent_values(asked: Ignored, present: Collection[int], expected: Classes | None) -> None:
    for code, text in asked.codes.items():
        if code not in present and not expected:
            notes.warn("ignore", f"--ignore {text} has no effect: no mask contains that value.")


def _check_ignored(asked: Ignored, entries: Entries, evidence: LabelEvidence) -> None:
    encoding, expected = evidence.encoding, evidence.expected
    warn_of_absent_values(asked, encoding.counts, expected)
    names = [entry.name or "" for entry in entries.values()] + ([*expected.names, *expected.drawn] if expected else [])
    unknown = [text for text in asked.names if fold(text) not in map(fold, names)]
    if unknown and expected:
        notes.warn("ignore", f"--ignore {some(unknown)} has no effect: the model has no such class.")
    elif unknown:
        known = some((entry.name or value_of(code, encoding.reading) for code, entry in entries.items()), 30)
        raise notes.stop("ignore", f"--ignore {some(unknown)} is no value, colour or class here. Choose from {known}.")


def _found_class(value: int, members: Entries, index: int, evidence: LabelEvidence) -> FoundClass:
    """Of several codes that are merged, the one that keeps its value gives the name and the colour."""
    encoding = evidence.encoding
    entries = [members[code] for code in sorted(members, key=lambda code: code != value)]
    merged_into = [entry.to for entry in entries if isinstance(entry.to, str) and parse_color(entry.to) is None]
    name = next(filter(None, [*merged_into, *(entry.name for entry in entries)]), None)
    colors = [*(entry.color for entry in entries), *map(encoding.colors.get, members), code_of(display_color(index))]
    return FoundClass(
        name=name,
        value=value_of(value, encoding.reading),
        color=value if encoding.reading == "color" else next(color for color in colors if color is not None),
        present=any(encoding.counts[code] for code in members),
        moved=sum(entry.to is not None for entry in entries) > len(merged_into),  # To a value, and not to a name.
        has_unmoved_pixels=value in members and members[value].to is None and encoding.counts[value] > 0,
        is_place=evidence.drawn is not None and name in evidence.drawn.places,
    )


def _stored_class(found: FoundClass, values: Sequence[int], reading: Reading) -> Class:
    name = found.name or default_name(code_of(found.value), values, reading)
    return Class(name=name, value=found.value, color=hex_color(found.color))


def decide_classes(
    masks: Sequence[MaskFacts],
    options: DataOptions,
    side_files: list[Path],
    *,
    drawn: Drawn | None = None,
    expected: Classes | None = None,
    form: MaskForm | None = None,
    implied: Entries | None = None,
) -> ClassTable:
    """`expected` are the classes that the result will be aligned to. They settle what a few masks alone cannot."""
    if isinstance(form, Numbered):  # What is ignored among the numbers has gone from the masks.
        left = (text for text in options.ignore if not any(parse_ignore([text], form.reading, {}).codes))
        options = options.replace(ignore=tuple(left))
    if drawn or form:
        encoding = drawn_encoding(masks)
    else:
        encoding = find_encoding(masks, choose_reading(masks))
    if isinstance(form, Planes):
        _check_planes(form, expected, side_files, options)
        encoding.planes = form.values
        implied = {0: Entry("background")} | dict.fromkeys(form.values, Entry())
    if expected and (encoding.snap or encoding.lossy):
        _snap_to_expected(encoding, expected)
    return build_classes(LabelEvidence(encoding, masks, side_files, drawn, expected, implied or {}), options)


def _check_planes(form: Planes, expected: Classes | None, side_files: list[Path], options: DataOptions) -> None:
    """Planes count from 0 if they fill their images and else from 1, so other planes could be off by one."""
    if expected is None or side_files or options.classes:
        return
    if form.values[-1] < max(code for code in expected.table if code < 255):
        message = (
            f"These masks have {form.count} planes, and {len(expected)} classes are expected. "
            "Name the planes, in their order, in a file for --classes."
        )
        raise notes.stop("classes", message)


def _snap_to_expected(encoding: Encoding, expected: Classes) -> None:
    """Noisy masks of the expected colours have the expected thin classes too, which noise hides."""
    if (encoding.reading == "color") != (expected.reading == "color") or expected.drawn:
        return
    codes = [code for code in expected.table if code >= 0]
    known = channels(np.array(codes), encoding.reading)
    are_apart = (np.abs(known[:, None] - known).max(2) <= SNAP_DISTANCE).sum() == len(known)
    if are_apart and are_near(encoding.codes, codes, encoding.reading):
        encoding.snap_to(codes)
