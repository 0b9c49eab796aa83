"""Reading a spec file: its classes, bands, splits and groups. docs/spec.md describes the keys."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count as count_from
from pathlib import Path
from typing import NamedTuple

from maskwright.data import notes
from maskwright.data.align import ClassTable, FoundClass, default_name, void_to_write
from maskwright.data.facts import SampleFacts
from maskwright.data.formats.base import Candidate, warn_of_inexact_shapes, warn_of_unnamed_shapes
from maskwright.data.formats.shapes import FORMATS
from maskwright.data.loader import WITHOUT_FILES, PairReader
from maskwright.data.overlaps import as_overlapping
from maskwright.data.scan import find_band
from maskwright.data.spec.nodes import Node
from maskwright.data.spec.pairs import NAMED_FORMATS, fields_in, label_format, path_pattern, read_pairs, select_names
from maskwright.data.splits.groups import as_lists, group_keys
from maskwright.data.text import fold
from maskwright.errors import FileError, count, some
from maskwright.io.codes import lookup
from maskwright.io.images import PLAIN, band_count, open_image, scaling_of, value_type
from maskwright.schema.classes import (
    BACKGROUNDS,
    IGNORE,
    IGNORE_NAME,
    MAX_CLASSES,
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
from maskwright.schema.spec import Bands, DatasetSpec, Groups, LabelFile, LabelFormat, Legend, Names, Numbered, Pair
from maskwright.schema.volume import Spacing
from maskwright.support.files import check_version

TRANSPARENT_WORD = "transparent"
"""Stands for a mask's transparent pixels among its values."""
_READINGS: tuple[Reading, ...] = ("index", "grey", "color")
_CLASS_KEYS = ("name", "value", "color", "from")
SPEC_FORMAT = 1
_KEYS = (
    *("format", "root", "labels", "pairs", "bands", "spacing"),
    *("overlapping", "classes", "ignore", "read_by", "snap", "write_palette", "write_void"),
    *("splits", "groups", "copies", "series", "mosaics", "partial_labels"),
)
_SPLIT_NAMES = ("train", "val", "test", "unlisted")
_MAX_BANDS = 1 << 16


def stated_reading(keys: Mapping[str, Node]) -> Reading:
    """`read_by`, or else by colour if the classes' values are colours."""
    if "read_by" in keys:
        return keys["read_by"].choice(_READINGS)
    items = [item.mapping(_CLASS_KEYS, ["value"]) for item in keys["classes"].items()]
    values = [one["value"] for one in items]
    if _overlapping(keys):
        values += [node for one in items if "from" in one for node in one["from"].items()]
    return "color" if any(value.text().startswith("#") for value in values) else "index"


def _overlapping(keys: Mapping[str, Node]) -> bool | None:
    return keys["overlapping"].flag() if "overlapping" in keys else None


def read_classes(
    keys: Mapping[str, Node], ignored: Sequence[Node], reading: Reading, *, by_name: bool, is_label_map: bool = False
) -> Classes:
    """From the spec's top-level keys. The classes are put in the order of their values, unless they may overlap.

    Then their values are numbers, also where the masks hold colours.
    """
    overlapping = bool(_overlapping(keys))

    def value_in(one: Mapping[str, Node]) -> Value:
        return one["value"].value("index" if overlapping and not one["value"].text().startswith("#") else reading)

    stated: dict[int, dict[str, Node]] = {}
    for item in keys["classes"].items():
        one = item.mapping(_CLASS_KEYS, ("name", "value"))
        if stated.setdefault(code_of(value_in(one)), one) is not one:
            raise one["value"].fault("is that of another class. To merge values, list them under one class's `from`.")
    if not 1 <= len(stated) <= MAX_CLASSES:
        raise keys["classes"].fault(f"must list from 1 to {MAX_CLASSES:,} classes.")

    items: list[Class] = []
    sources = []
    codes = list(stated) if overlapping else sorted(stated)
    for index, one in enumerate(map(stated.__getitem__, codes)):
        value = value_in(one)
        color = (
            one["color"].color() if "color" in one else default_color(value, index + (overlapping and 0 not in codes))
        )
        if any(item.name == one["name"].text() for item in items):
            raise one["name"].fault("is that of another class. To merge values, list them under one class's `from`.")
        items.append(Class(name=one["name"].text(), value=value, color=color))
        sources += [(node, index) for node in one.get("from", one["name" if by_name else "value"]).items()]
    sources += [(node, IGNORE) for node in ignored]
    if by_name:
        members, drawn = _by_name(sources, codes, overlapping=overlapping)
    else:
        members, drawn = _by_value(sources, reading, overlapping=overlapping), {}

    table = {code: indices[0] for code, indices in members.items()}
    flags = {name: keys[key].flag() for name, key in (("snap", "snap"), ("palette", "write_palette")) if key in keys}
    classes = Classes(items=tuple(items), reading=reading, table=table, drawn=drawn).replace(**flags)
    if overlapping:
        sets = {code: None if indices == [IGNORE] else indices for code, indices in members.items()}
        return as_overlapping(classes, is_label_map=is_label_map, members=sets)
    void = keys["write_void"].value(reading) if "write_void" in keys else default_void(classes)
    if code_of(void) in stated:
        raise keys["write_void"].fault("is the value of a class. Choose another.")
    return classes.replace(void=void)


def default_color(value: Value, index: int) -> str:
    return value if isinstance(value, str) else display_color(index)


def default_void(classes: Classes) -> Value:
    targets = {code: code_of(classes.items[index].value) for code, index in classes.table.items() if index != IGNORE}
    stored = [] if classes.drawn else sorted(code for code in classes.table.keys() - targets if code > TRANSPARENT)
    return value_of(void_to_write(targets, stored, classes.reading), classes.reading)


def _add(indices: list[int], index: int, node: Node, *, overlapping: bool) -> None:
    """One more meaning of a code."""
    if index not in indices:
        indices.append(index)
    if len(indices) > 1 and (IGNORE in indices or not overlapping):
        regions = "" if IGNORE in indices else " For classes that overlap, add `overlapping: true`."
        raise node.fault(f"gives {node.text()} a second meaning. List it under one class, or under `ignore`.{regions}")


def _by_value(sources: Sequence[tuple[Node, int]], reading: Reading, *, overlapping: bool) -> dict[int, list[int]]:
    table: dict[int, list[int]] = {}
    for node, index in sources:
        code = TRANSPARENT if node.text() == TRANSPARENT_WORD else code_of(node.value(reading))
        _add(table.setdefault(code, []), index, node, overlapping=overlapping)
    return table


def _by_name(
    sources: Sequence[tuple[Node, int]], values: Sequence[int], *, overlapping: bool
) -> tuple[dict[int, list[int]], dict[str, int]]:
    """The classes of each code, and the code of each folded name.

    Runs store a hash of these, so they are numbered as inference does: a class's first name is drawn in its value.
    """
    table: dict[int, list[int]] = {}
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
        _add(table.setdefault(code, []), index, node, overlapping=overlapping)
    # What no shape covers, unless `background` is listed elsewhere.
    if 0 in values[: None if overlapping else 1] and 0 not in table:
        table = {0: [values.index(0)]} | table
    return table, dict(sorted(drawn.items(), key=lambda item: item[1]))


def with_names_of_labels(spec: DatasetSpec, reader: PairReader) -> DatasetSpec:
    """With a code for each name as the labels spell it, and without the pairs that have a name of no class."""
    labels = {pair: sources.label for pair, sources in reader.sources(spec.pairs).items() if sources.label}
    _check_shapes(spec, labels, reader)
    drawn, table = dict(spec.classes.drawn), dict(spec.classes.table)
    used = sorted({name for label in labels.values() for name in label.names or ()})
    _check_background(spec, used)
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
            notes.error("values", f"This label has names of no known class: {some(sorted(names))}. {remedy}", path)
    pairs = tuple(pair for pair, label in labels.items() if unlisted.isdisjoint(label.names or ()))
    spelled = {name: drawn[fold(name)] for name in used if name not in unlisted}
    return replace(spec, pairs=pairs, classes=spec.classes.replace(table=table, drawn=drawn | spelled))


def _check_background(spec: DatasetSpec, used: Iterable[str]) -> None:
    """With `{name: cat, value: 0}`, all that no shape covers would be a cat."""
    classes = spec.classes
    index = classes.table.get(0, IGNORE)
    if index == IGNORE or classes.overlap or any(map(is_background, (classes.items[index].name, *classes.drawn))):
        return
    for name in used:
        if classes.table.get(classes.drawn.get(fold(name), -1)) == index:
            cause = (
                f"the shapes called {name} are in the class of the value 0, and so would be all that no shape covers."
            )
            remedy = "Give 0 to a class `background`, or list `background` under `ignore`, so that it has no label."
            raise FileError(spec.places["classes"], f"{cause} {remedy}")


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
        warn_of_inexact_shapes([file for files, _ in parsed for file in files])
        tables_of = FORMATS[settings.name].tables
        if not tables_of or not settings.class_field:
            continue
        tables = [table for files, image in parsed for table in tables_of(files, image) if table.rows]
        if tables and not any(table.values(name) for table in tables for name in settings.class_field):
            known = some(dict.fromkeys(column for table in tables for column in table.columns), 20) or "none"
            cause = f"no shape has a value in the `class_field` {some(settings.class_field)}. The fields are: {known}."
            raise FileError(spec.places["labels"], cause)
        warn_of_unnamed_shapes(tables, settings.class_field)


def class_table(spec: DatasetSpec, scanned: Iterable[SampleFacts]) -> ClassTable:
    """The spec's classes, for matching them to a model's. A name that only repeats a value is none."""
    classes = spec.classes
    held: set[int] = set()
    for facts in scanned:
        with suppress(ValueError):  # Counting names the file and the cause.
            held.update([] if facts.is_empty else lookup(classes, facts.codes_as(classes.reading)).tolist())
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


def read_spec(path: Path) -> DatasetSpec:
    """A fault in the file raises. A missing file of a pair is an error in the notes, and that pair is left out.

    From then on, the notes name files from the spec's root.
    """
    top = Node.of_file(path)
    _check_format(top)
    keys = top.mapping(_KEYS, ("pairs", "classes"))
    root = path.parent
    if "root" in keys:
        root = Path(os.path.normpath(root / os.path.expanduser(path_pattern(keys["root"]))))
        if not root.is_dir():
            raise keys["root"].fault(f"is {root}, which is no folder. Give the data's folder, from that of the spec.")
    notes.current().root = root

    pairs, classes = _pairs_and_classes(keys)
    spacing = _spacing(keys["spacing"]) if "spacing" in keys else None
    bands, ct_bands = _bands(keys.get("bands"), pairs)
    names = _ImageNames(
        sorted(notes.name(pair.image) for pair in pairs), sorted(map(notes.name, notes.current().left_out))
    )
    places = dict.fromkeys(_KEYS, str(path)) | {key.text(): key.place for key, _ in top.entries()}
    splits = _splits(keys["splits"], names) if "splits" in keys else {}
    partial = frozenset(names.select(keys["partial_labels"]) if "partial_labels" in keys else ())
    return DatasetSpec(
        root,
        pairs,
        bands,
        classes,
        splits,
        _related(keys, names),
        spacing,
        ct_bands,
        places,
        partial,
        _overlapping(keys),
    )


def _check_format(top: Node) -> None:
    stated = None if top.is_text else top.get("format")
    if stated is None:
        remedy = f"If it is one, add the line `format: {SPEC_FORMAT}`. Otherwise pass the data's folder."
        raise FileError(top.place, f"this file has no key `format`, as a spec has. {remedy}")
    check_version(top.path, stated.whole(1, 1 << 30), SPEC_FORMAT)


def _pairs_and_classes(keys: Mapping[str, Node]) -> tuple[tuple[Pair, ...], Classes]:
    """The labels' format decides whether `from` and `ignore` hold values or names."""
    reading = stated_reading(keys)
    ignored = keys["ignore"].items() if "ignore" in keys else []
    usual = label_format(keys.get("labels"), reading, ())
    stated = (item.get("labels") for item in keys["pairs"].items())
    if usual.name == "mask" and any(label_format(node, reading, ()).name in FORMATS for node in stated):
        if _overlapping(keys):
            raise keys["overlapping"].fault("cannot be used with both masks and shapes. Convert one kind to the other.")
        return _masks_and_shapes(keys, ignored, reading)
    if usual.name == "numbered":  # The other ignored values are taken out before the objects become one class.
        void = sorted({code_of(node.value(reading)) for node in ignored} - {0})
        ignored = [node for node in ignored if code_of(node.value(reading)) == 0]
        usual = label_format(keys.get("labels"), reading, tuple(void))

    def kind_of(settings: LabelFormat) -> str:
        return "names" if settings.name in (*FORMATS, *NAMED_FORMATS) else settings.name

    def format_of(node: Node | None) -> LabelFormat:
        if node is None:
            return usual
        own = label_format(node, reading, usual.form.void if isinstance(usual.form, Numbered) else ())
        if own.name not in WITHOUT_FILES and kind_of(own) != kind_of(usual):
            remedy = "Convert these labels, or state their format in the `labels` at the top."
            raise node.fault(
                f"has the format {own.name}, which cannot be combined with the spec's format {usual.name}. {remedy}"
            )
        return own

    for key in ("read_by", "snap"):
        if key in keys and usual.name != "mask" and (key, usual.name) != ("read_by", "numbered"):
            raise keys[key].fault(f"has no meaning for the format {usual.name}. Delete it.")
    classes = read_classes(
        keys,
        ignored,
        reading if usual.name == "mask" else "index",
        by_name=kind_of(usual) == "names",
        is_label_map=usual.name == "mask",
    )
    return read_pairs(keys["pairs"], format_of), classes


def _masks_and_shapes(
    keys: Mapping[str, Node], ignored: Sequence[Node], reading: Reading
) -> tuple[tuple[Pair, ...], Classes]:
    """`from` and `ignore` hold the masks' values, and shapes have the classes' names. The masks are read as a legend."""
    values = [node for node in ignored if not is_background(node.text())]
    classes = read_classes(keys, values, reading, by_name=False)
    if classes.snap:
        raise keys["snap"].fault(
            "cannot be combined with shapes beside the masks. Clean them with `check --write-masks`."
        )
    uncovered = classes.background if len(values) == len(ignored) else IGNORE
    names = dict(enumerate(classes.names)) | {IGNORE: IGNORE_NAME}
    spare = (code for code in count_from(1) if code not in classes.table and code != code_of(classes.void))
    codes = {index: code for code, index in sorted(classes.table.items(), reverse=True) if code > 0}
    codes = {index: 0 if is_background(name) else codes.get(index) or next(spare) for index, name in names.items()}
    table = {code: index for index, code in codes.items()} | {0: uncovered}
    drawn = {fold(names[index]): code for index, code in codes.items()}
    if len(drawn) < len(names) or len(set(codes.values())) < len(names):
        raise keys["classes"].fault("has names that shapes cannot tell apart. Rename one.")
    if uncovered != IGNORE:
        names[uncovered] = BACKGROUNDS[0]
    elif 0 in codes.values():
        raise keys["ignore"].fault("has the background, which is a class. Take it out of one of the two.")
    legend = Legend(tuple((code, names[index]) for code, index in classes.table.items() if code > TRANSPARENT), reading)

    def format_of(node: Node | None) -> LabelFormat:
        own = label_format(node, reading, ())
        if own.name not in ("mask", "none", *FORMATS):
            raise (node or keys["pairs"]).fault("cannot be used with both masks and shapes. Convert these labels.")
        return LabelFormat("legend", legend) if own.name == "mask" else own

    return read_pairs(keys["pairs"], format_of), classes.replace(table=table, drawn=drawn)


def _spacing(node: Node) -> Spacing:
    slices, rows, columns = node.numbers(3)
    if min(slices, rows, columns) <= 0:
        raise node.fault("has a side that is not above 0. Give millimetres, from slice to slice first: [2, 0.5, 0.5].")
    return slices, rows, columns


def bands_of_first_image(pairs: Iterable[Pair]) -> Bands:
    """Of the first that can be opened."""
    faults = []
    for pair in pairs:
        names = [name for name, _ in pair.band_files]
        try:
            with open_image([path for _, path in pair.band_files] or [pair.image], names) as image:
                total, stated = band_count(image), scaling_of(image)
                scaling = None if stated is None else tuple(map(tuple, stated.tolist()))
                return Bands(
                    count=total,
                    dtype=value_type(image),
                    names=image.band_names,
                    chosen=tuple(range(total)),
                    scaling=() if scaling and set(scaling) == {PLAIN} else scaling,
                )
        except FileError as error:
            faults.append(error)
    raise faults[0]


def _bands(node: Node | None, pairs: Sequence[Pair]) -> tuple[Bands, frozenset[int]]:
    """With the positions of those that are CT. What is not stated is as in the first image."""
    first = bands_of_first_image(pairs)
    if node is None:
        return first, frozenset()
    keys = node.mapping(("count", "dtype", "names", "scaling", "use", "ct"))
    total = keys["count"].whole(1, _MAX_BANDS) if "count" in keys else first.count
    names, scaling = (first.names, first.scaling) if total == first.count else ((), None)
    if "names" in keys:
        names = tuple(item.text() for item in keys["names"].items())
    if "scaling" in keys:
        scaling = tuple((scale, offset) for scale, offset in (item.numbers(2) for item in keys["scaling"].items()))
    for key, stated in (("names", names), ("scaling", scaling)):
        if stated and len(stated) != total:
            raise keys.get(key, node).fault(
                f"has {count(len(stated), 'item')}. Give one for each of the {total} bands."
            )

    def positions(key: str) -> Iterator[int]:
        for item in keys[key].items() if key in keys else ():
            position = find_band(item.text(), total, names)
            if position is None:
                choices = f"1 to {total}" + (f", or {', '.join(names)}" if names else "")
                raise item.fault(f"is {item.text()}, which is no band of these images. Choose from {choices}.")
            yield position

    dtype = keys["dtype"].text() if "dtype" in keys else first.dtype
    chosen = tuple(positions("use")) or tuple(range(total))
    if len(set(chosen)) < len(chosen):
        raise keys["use"].fault("has a band twice. Keep one.")
    return Bands(count=total, dtype=dtype, names=names, chosen=chosen, scaling=scaling), frozenset(positions("ct"))


class _ImageNames(NamedTuple):
    names: list[str]
    """Sorted."""
    left_out: list[str]
    """Those that are excluded or lack a file, also sorted."""

    def select(self, node: Node) -> Names:
        """Those that a name or a pattern, or a list of them, stands for."""
        found: list[str] = []
        for item in node.items():
            fitting = select_names(path_pattern(item), self.names)
            if not fitting and not select_names(path_pattern(item), self.left_out):
                raise item.fault(
                    f"is {item.text()}, which matches no image of `pairs`, such as {self.names[0]}. Fix or delete it."
                )
            found += fitting
        return tuple(dict.fromkeys(found))


def _splits(node: Node, names: _ImageNames) -> dict[str, str]:
    splits: dict[str, str] = {}
    for split, listed in node.mapping(_SPLIT_NAMES).items():
        for name in names.select(listed):
            if splits.setdefault(name, split) != split:
                raise listed.fault(f"has {name}, which is in `{splits[name]}` too. Keep it in one.")
    return splits


def _related(keys: Mapping[str, Node], names: _ImageNames) -> Groups:
    def lists(key: str) -> tuple[Names, ...]:
        if key in keys and keys[key].is_text:
            raise keys[key].fault("must be a list, with an item for each set of images. Start each with `- `.")
        sets = keys[key].items() if key in keys else []
        for item in sets:
            if item.is_text and not fields_in(path_pattern(item)):
                raise item.fault(f"has {item.text()} as a set of its own. Put each set's images in brackets: [a, b].")
        return tuple(map(names.select, sets))

    pattern = keys["groups"].text() if "groups" in keys and keys["groups"].is_text else None
    groups = lists("groups") if pattern is None else _by_expression(keys["groups"], names)
    return Groups(groups, lists("copies"), lists("series"), lists("mosaics"), pattern)


def _by_expression(node: Node, names: _ImageNames) -> tuple[Names, ...]:
    try:
        expression = re.compile(node.text())
    except re.error as error:
        raise node.fault(f"is no regular expression: {error}. An example is 'patient[0-9]+'.") from None
    if not any(map(expression.search, names.names)):
        raise node.fault(f"matches no image's path, such as {names.names[0]}. Fix the regular expression.")
    return as_lists(group_keys(node.text(), names.names), names.names)
