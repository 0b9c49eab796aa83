"""The `classes` and `ignore` of a spec file, and whether the labels' names are among them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count as count_from
from pathlib import Path

from maskwright.datasets.classes.found import ClassTable, FoundClass, default_name, void_to_write
from maskwright.datasets.pairs import PairReader
from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.shapes.base import Candidate, warn_of_inexact_shapes
from maskwright.datasets.shapes.fields import warn_of_unnamed_shapes
from maskwright.datasets.shapes.formats import FORMATS
from maskwright.datasets.spec_yaml import Node
from maskwright.datasets.text import fold
from maskwright.errors import FileError, some
from maskwright.schema.classes import (
    IGNORE,
    IGNORE_NAME,
    MOST_CLASSES,
    TRANSPARENT,
    UNNAMED_OBJECT,
    Class,
    Classes,
    Reading,
    Value,
    code_of,
    display_color,
    is_background,
    value_of,
)
from maskwright.schema.sample import Label
from maskwright.schema.spec import DatasetSpec, LabelFile, LabelFormat, Pair

TRANSPARENT_WORD = "transparent"
"""Stands for a mask's transparent pixels among its values."""
_READINGS: tuple[Reading, ...] = ("index", "grey", "color")
_CLASS_KEYS = ("name", "value", "color", "from")


def stated_reading(keys: Mapping[str, Node]) -> Reading:
    """`read_by`, or else by colour if the classes' values are colours."""
    if "read_by" in keys:
        return keys["read_by"].choice(_READINGS)
    values = (item.mapping(_CLASS_KEYS, ["value"])["value"].text() for item in keys["classes"].items())
    return "color" if any(value.startswith("#") for value in values) else "index"


def read_classes(keys: Mapping[str, Node], ignored: Sequence[Node], reading: Reading, *, by_name: bool) -> Classes:
    """From the spec's top-level keys. The classes are put in the order of their values."""
    stated: dict[int, dict[str, Node]] = {}
    for item in keys["classes"].items():
        one = item.mapping(_CLASS_KEYS, ("name", "value"))
        if stated.setdefault(code_of(one["value"].value(reading)), one) is not one:
            raise one["value"].fault("is that of another class. To merge values, list them under one class's `from`.")
    if not 1 <= len(stated) <= MOST_CLASSES:
        raise keys["classes"].fault(f"must list from 1 to {MOST_CLASSES:,} classes.")

    items, sources = [], []
    for index, (code, one) in enumerate(sorted(stated.items())):
        value = value_of(code, reading)
        color = one["color"].color() if "color" in one else default_color(value, index)
        items.append(Class(name=one["name"].text(), value=value, color=color))
        sources += [(node, index) for node in one.get("from", one["name" if by_name else "value"]).items()]
    sources += [(node, IGNORE) for node in ignored]
    if by_name:
        table, drawn = _by_name(sources, sorted(stated))
    else:
        table, drawn = _by_value(sources, reading), {}

    classes = Classes(items=tuple(items), reading=reading, table=table, drawn=drawn)
    void = keys["write_void"].value(reading) if "write_void" in keys else default_void(classes)
    if code_of(void) in stated:
        raise keys["write_void"].fault("is the value of a class. Choose another.")
    flags = {name: keys[key].flag() for name, key in (("snap", "snap"), ("palette", "write_palette")) if key in keys}
    return classes.replace(void=void, **flags)


def default_color(value: Value, index: int) -> str:
    return value if isinstance(value, str) else display_color(index)


def default_void(classes: Classes) -> Value:
    targets = {code: code_of(classes.items[index].value) for code, index in classes.table.items() if index != IGNORE}
    stored = [] if classes.drawn else sorted(code for code in classes.table.keys() - targets if code > TRANSPARENT)
    return value_of(void_to_write(targets, stored, classes.reading), classes.reading)


def _by_value(sources: Sequence[tuple[Node, int]], reading: Reading) -> dict[int, int]:
    table: dict[int, int] = {}
    for node, index in sources:
        code = TRANSPARENT if node.text() == TRANSPARENT_WORD else code_of(node.value(reading))
        if table.setdefault(code, index) != index:
            raise node.fault(f"gives {node.text()} a second meaning. List it under one class, or under `ignore`.")
    return table


def _by_name(sources: Sequence[tuple[Node, int]], values: Sequence[int]) -> tuple[dict[int, int], dict[str, int]]:
    """The class of each code, and the code of each folded name.

    Runs store a hash of these, so they are numbered as inference does: a class's first name is drawn in its value.
    """
    table: dict[int, int] = {}
    drawn: dict[str, int] = {}
    spare = (code for code in count_from(1) if code not in values)
    for node, index in sources:
        key = fold(node.text())
        code = 0 if is_background(key) else drawn.get(key)
        if code is None:
            is_free = index != IGNORE and values[index] > 0 and values[index] not in table
            code = values[index] if is_free else next(spare)
        if code or (index != IGNORE and node.key != "`name`"):
            drawn[key] = code
        if table.setdefault(code, index) != index:
            raise node.fault(f"gives {node.text()} a second meaning. List it under one class, or under `ignore`.")
    if values[0] == 0 and 0 not in table:  # What no shape covers, unless `background` is listed elsewhere.
        table = {0: 0} | table
    return table, dict(sorted(drawn.items(), key=lambda item: item[1]))


def with_names_of_labels(spec: DatasetSpec, reader: PairReader) -> DatasetSpec:
    """With a code for each name as the labels spell it, and without the pairs that have a name of no class."""
    labels = {pair: sources.label for pair, sources in reader.sources(spec.pairs).items() if sources.label}
    _check_shapes(spec, labels, reader)
    drawn, table = dict(spec.classes.drawn), dict(spec.classes.table)
    used = sorted({name for label in labels.values() for name in label.names or ()})
    drawn = {fold(name): 0 for name in used if is_background(name)} | drawn
    if IGNORE_NAME in map(fold, used) and IGNORE_NAME not in drawn:
        drawn[IGNORE_NAME] = max(table) + 1
        table[drawn[IGNORE_NAME]] = IGNORE

    unlisted = {name for name in used if fold(name) not in drawn}
    by_file: dict[Path, set[str]] = defaultdict(set)
    for label in labels.values():
        by_file[label.path] |= unlisted.intersection(label.names or ())
    for path, names in by_file.items():
        if names:
            remedy = f"List them under `classes` or `ignore` in {spec.places['classes']}."
            if UNNAMED_OBJECT in names:
                remedy += " If a field names the classes, set `class_field` under `labels`."
            reader.notes.error(
                "values", f"This label has names of no known class: {some(sorted(names))}. {remedy}", path
            )
    pairs = tuple(pair for pair, label in labels.items() if unlisted.isdisjoint(label.names or ()))
    spelled = {name: drawn[fold(name)] for name in used if name not in unlisted}
    return replace(spec, pairs=pairs, classes=spec.classes.replace(table=table, drawn=drawn | spelled))


def _check_shapes(spec: DatasetSpec, labels: Mapping[Pair, Label], reader: PairReader) -> None:
    """A misspelt `class_field` would leave every shape without a label."""
    by_format: dict[LabelFormat, dict[tuple[LabelFile, ...], Path]] = defaultdict(dict)
    for pair in labels:
        if pair.label.format.name in FORMATS:
            by_format[pair.label.format][pair.label.files] = pair.image
    for settings, sets in by_format.items():
        parsed = [
            ([reader.shapes.file(Candidate(one.path), settings) for one in files], image)
            for files, image in sets.items()
        ]
        warn_of_inexact_shapes([file for files, _ in parsed for file in files], reader.notes)
        tables_of = FORMATS[settings.name].tables
        if not tables_of or not settings.class_field:
            continue
        tables = [table for files, image in parsed for table in tables_of(files, image) if table.rows]
        if tables and not any(table.values(name) for table in tables for name in settings.class_field):
            known = some(dict.fromkeys(column for table in tables for column in table.columns), 20) or "none"
            cause = f"no shape has a value in the `class_field` {some(settings.class_field)}. The fields are: {known}."
            raise FileError(spec.places["labels"], cause)
        warn_of_unnamed_shapes(tables, settings.class_field, reader.notes)


def class_table(spec: DatasetSpec, scanned: Iterable[SampleFacts]) -> ClassTable:
    """The spec's classes, for matching them to a model's. A name that only repeats a value is none."""
    classes = spec.classes
    held: set[int] = set()
    for facts in scanned:
        with suppress(ValueError):  # Counting names the file and the cause.
            held.update([] if facts.is_empty else classes.lookup(facts.mask.codes_as(classes.reading)).tolist())
    values = [code_of(item.value) for item in classes.items]
    has_places = any(pair.label.format.name == "yolo" for pair in spec.pairs)

    found = []
    for index, item in enumerate(classes.items):
        is_named = bool(classes.drawn) or item.name != default_name(values[index], values, classes.reading)
        codes = {code for code, at in classes.table.items() if at == index and code > TRANSPARENT}
        found.append(
            FoundClass(
                item.name if is_named else None,
                item.value,
                code_of(item.color),
                present=index in held,
                moved=not is_named and bool(codes - {values[index]}),
                is_place=has_places
                and item.name.isdecimal()
                and classes.table.get(classes.drawn.get(item.name, -1)) == index,
            )
        )
    names = {code: name for name, code in classes.drawn.items()}
    ignored = (code for code, index in classes.table.items() if index == IGNORE and code > TRANSPARENT)
    dropped = (FoundClass(names.get(code), value_of(code, classes.reading), 0, present=True) for code in ignored)
    return ClassTable(classes, tuple(found), tuple(dropped))
