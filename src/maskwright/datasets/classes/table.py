"""From the codes in the labels, a class file and `--ignore` to Classes. `build_classes` has the steps in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from maskwright.datasets.classes.class_files import Entry, parse_color
from maskwright.datasets.classes.drawn import Drawn
from maskwright.datasets.classes.encoding import Encoding
from maskwright.datasets.classes.found import ClassTable, FoundClass, default_name, void_to_write
from maskwright.datasets.classes.moves import moved_values, place_transparent
from maskwright.datasets.classes.names import Entries, choose_entries
from maskwright.datasets.classes.void import (
    Ignored,
    conventional_void,
    ignored_in,
    refuse_two_foregrounds,
    void_in_training,
)
from maskwright.datasets.scan.facts import MaskFacts
from maskwright.datasets.text import fold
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

_NAMES_OF_VOID = ("void", "unlabeled", "unlabelled")


@dataclass(frozen=True)
class Evidence:
    """All that is known of a set's labels before its classes are decided."""

    encoding: Encoding
    masks: Sequence[MaskFacts]
    side_files: list[Path]
    drawn: Drawn | None = None
    expected: Classes | None = None
    """The classes that the result will be aligned to."""
    implied: Entries = field(default_factory=dict)
    """Classes that are known without a class file, as those of planes and of a model's own predictions are."""


def build_classes(evidence: Evidence, options: DataOptions, notes: Notes) -> ClassTable:
    encoding, drawn = evidence.encoding, evidence.drawn
    _check_code_count(encoding, evidence.masks, notes)
    asked = ignored_in(encoding, options.ignore)
    entries, void = (drawn.entries, []) if drawn else _describe_masks(evidence, asked, options.class_file, notes)
    entries = {code: entries.get(code, Entry()) for code in sorted({*entries, *encoding.codes})}
    _check_ignored(asked, entries, evidence, notes)
    dropped = _ignored_entries(entries, asked)
    ignored = [*asked.codes, *void, *dropped]

    kept = {code: entry for code, entry in entries.items() if code not in ignored}
    targets = moved_values(kept, notes, merge_names=options.classes is not None)
    if TRANSPARENT in encoding.counts:
        place_transparent(targets, kept, ignored, encoding.reading, evidence.expected, notes)
    values = sorted(set(targets.values()))
    if len(values) > MOST_CLASSES:
        raise notes.stop("classes", f"There are over {MOST_CLASSES:,} classes, the limit. Merge some with --classes.")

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


def _check_code_count(encoding: Encoding, masks: Sequence[MaskFacts], notes: Notes) -> None:
    if len(encoding.codes) > MOST_CLASSES:
        message = (
            f"The masks hold over {MOST_CLASSES:,} values, the limit for classes. "
            "If these are photos, or number objects of several classes, take other masks as the labels."
        )
        raise notes.stop("classes", message, max(masks, key=lambda mask: len(mask.codes)).path)


def _describe_masks(
    evidence: Evidence, asked: Ignored, class_file: Path | None, notes: Notes
) -> tuple[Entries, list[int]]:
    """What a class file says of each code, and the codes that are void by convention, unless it lists them."""
    encoding = evidence.encoding
    reasons = conventional_void(encoding, evidence.masks, evidence.expected)
    need_no_name = {*asked.codes, *reasons, *void_in_training(encoding, evidence.expected)}
    entries = choose_entries(class_file, evidence.side_files, encoding, need_no_name, evidence.expected, notes)
    entries = evidence.implied | entries
    if 255 in reasons and 255 not in asked.codes and 255 not in entries:
        refuse_two_foregrounds(encoding, evidence.masks, notes)
    void = []
    for code, reason in reasons.items():
        made_a_class = class_file and code in entries and fold(entries[code].name or "") not in _NAMES_OF_VOID
        if code not in asked.codes and not made_a_class:
            where = "the class file" if class_file else "--classes"
            notes.assume(f"{code} means no label, because {reason}. To make it a class, list it in {where}.")
            void.append(code)
    return entries, void


def _check_ignored(asked: Ignored, entries: Entries, evidence: Evidence, notes: Notes) -> None:
    encoding, expected = evidence.encoding, evidence.expected
    for code, text in asked.codes.items():
        if code not in encoding.counts and not expected:
            notes.warn("ignore", f"--ignore {text} has no effect: no mask holds that value.")
    names = [entry.name or "" for entry in entries.values()] + ([*expected.names, *expected.drawn] if expected else [])
    unknown = [text for text in asked.names if fold(text) not in map(fold, names)]
    if unknown and expected:
        notes.warn("ignore", f"--ignore {some(unknown)} has no effect: the model has no such class.")
    elif unknown:
        known = some((entry.name or value_of(code, encoding.reading) for code, entry in entries.items()), 30)
        raise notes.stop("ignore", f"--ignore {some(unknown)} is no value, colour or class here. Choose from {known}.")


def _ignored_entries(entries: Entries, asked: Ignored) -> list[int]:
    """The codes that the class file ignores, and those whose name `--ignore` gives."""
    names = set(map(fold, asked.names))
    return [code for code, entry in entries.items() if entry.ignore or fold(entry.name or "") in names]


def _found_class(value: int, members: Entries, index: int, evidence: Evidence) -> FoundClass:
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
        moved=any(_is_moved_to_a_value(entry) for entry in entries),
        has_unmoved_pixels=value in members and members[value].to is None and encoding.counts[value] > 0,
        is_place=evidence.drawn is not None and name in evidence.drawn.places,
    )


def _is_moved_to_a_value(entry: Entry) -> bool:
    """`to` can also be a name, which says nothing about values."""
    return isinstance(entry.to, int) or (entry.to is not None and parse_color(entry.to) is not None)


def _stored_class(found: FoundClass, values: Sequence[int], reading: Reading) -> Class:
    name = found.name or default_name(code_of(found.value), values, reading)
    return Class(name=name, value=found.value, color=hex_color(found.color))
