"""Reading a spec file. docs/spec.md describes its keys."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from maskwright.datasets.scan.bands import find_band
from maskwright.datasets.shapes.formats import FORMATS
from maskwright.datasets.spec_classes import read_classes, stated_reading
from maskwright.datasets.spec_pairs import NAMED_FORMATS, label_format, path_pattern, read_pairs
from maskwright.datasets.spec_patterns import select_names
from maskwright.datasets.spec_yaml import Node
from maskwright.datasets.splits.groups import as_lists, group_keys
from maskwright.errors import FileError, count
from maskwright.rasters.composed import open_image
from maskwright.rasters.images import band_count, value_type
from maskwright.rasters.scaling import PLAIN, scaling_of
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import Classes, code_of
from maskwright.schema.mask_forms import Numbered
from maskwright.schema.spec import DatasetSpec, Groups, LabelFormat, Names, Pair
from maskwright.schema.volume import Spacing
from maskwright.support.files import check_version

SPEC_FORMAT = 1
_KEYS = (
    *("format", "root", "labels", "pairs", "bands", "spacing"),
    *("classes", "ignore", "read_by", "snap", "write_palette", "write_void"),
    *("splits", "groups", "copies", "series", "mosaics"),
)
_SPLIT_NAMES = ("train", "val", "test", "unlisted")
_MOST_BANDS = 1 << 16


def read_spec(path: Path) -> tuple[DatasetSpec, Notes]:
    """A fault in the file raises. A missing file of a pair is an error in the notes, and that pair is left out."""
    top = Node.of_file(path)
    _check_format(top)
    keys = top.mapping(_KEYS, ("pairs", "classes"))
    root = path.parent
    if "root" in keys:
        root = Path(os.path.normpath(root / os.path.expanduser(path_pattern(keys["root"]))))
        if not root.is_dir():
            raise keys["root"].fault(f"is {root}, which is no folder. Give the data's folder, from that of the spec.")
    notes = Notes(root)

    pairs, classes = _pairs_and_classes(keys, notes)
    spacing = _spacing(keys["spacing"]) if "spacing" in keys else None
    bands, ct_bands = _bands(keys.get("bands"), pairs)
    names = _ImageNames(
        sorted(notes.name(pair.image) for pair in pairs), sorted(map(notes.name, notes.left_out)), notes
    )
    places = dict.fromkeys(_KEYS, str(path)) | {key.text(): key.place for key, _ in top.entries()}
    splits = _splits(keys["splits"], names) if "splits" in keys else {}
    return DatasetSpec(root, pairs, bands, classes, splits, _related(keys, names), spacing, ct_bands, places), notes


def _check_format(top: Node) -> None:
    stated = None if top.is_text else next((value for key, value in top.entries() if key.text() == "format"), None)
    if stated is None:
        remedy = f"If it is one, add the line `format: {SPEC_FORMAT}`. Otherwise pass the data's folder."
        raise FileError(top.place, f"this file has no key `format`, as a spec has. {remedy}")
    check_version(top.path, stated.whole(1, 1 << 30), SPEC_FORMAT)


def _pairs_and_classes(keys: Mapping[str, Node], notes: Notes) -> tuple[tuple[Pair, ...], Classes]:
    """The labels' format decides whether `from` and `ignore` hold values or names."""
    reading = stated_reading(keys)
    ignored = keys["ignore"].items() if "ignore" in keys else []
    usual = label_format(keys.get("labels"), reading, ())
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
        if own.name != "none" and kind_of(own) != kind_of(usual):
            remedy = "Convert these labels, or state their format in the `labels` at the top."
            raise node.fault(
                f"has the format {own.name}, which does not go with the spec's format {usual.name}. {remedy}"
            )
        return own

    for key in ("read_by", "snap"):
        if key in keys and usual.name != "mask" and (key, usual.name) != ("read_by", "numbered"):
            raise keys[key].fault(f"has no meaning for the format {usual.name}. Delete it.")
    classes = read_classes(
        keys, ignored, reading if usual.name == "mask" else "index", by_name=kind_of(usual) == "names"
    )
    return read_pairs(keys["pairs"], format_of, notes), classes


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
    total = keys["count"].whole(1, _MOST_BANDS) if "count" in keys else first.count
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
    return Bands(count=total, dtype=dtype, names=names, chosen=chosen, scaling=scaling), frozenset(positions("ct"))


class _ImageNames(NamedTuple):
    names: list[str]
    """Sorted."""
    left_out: list[str]
    """Those that are excluded or lack a file, also sorted."""
    notes: Notes

    def select(self, node: Node) -> Names:
        """Those that a name or a pattern, or a list of them, stands for."""
        found: list[str] = []
        for item in node.items():
            fitting = select_names(path_pattern(item), self.names)
            if not fitting and not select_names(path_pattern(item), self.left_out):
                raise item.fault(
                    f"is {item.text()}, which fits no image of `pairs`, such as {self.names[0]}. Mend or delete it."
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
        return tuple(map(names.select, keys[key].items())) if key in keys else ()

    groups = _by_expression(keys["groups"], names) if "groups" in keys and keys["groups"].is_text else lists("groups")
    return Groups(groups, lists("copies"), lists("series"), lists("mosaics"))


def _by_expression(node: Node, names: _ImageNames) -> tuple[Names, ...]:
    try:
        expression = re.compile(node.text())
    except re.error as error:
        raise node.fault(f"is no regular expression: {error}. An example is 'patient[0-9]+'.") from None
    if not any(map(expression.search, names.names)):
        raise node.fault(f"matches no image's path, such as {names.names[0]}. Mend the regular expression.")
    return as_lists(group_keys(node.text(), names.names, names.notes), names.names)
