"""nnU-Net's regions: a `dataset.json` whose classes are each several values of one label map."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from maskwright.data import notes
from maskwright.data.infer.class_files import MAX_CLASS_FILE_BYTES
from maskwright.data.overlaps import overlapping_classes
from maskwright.data.text import fold, parse_tree, read_text, whole_number
from maskwright.errors import FileError, some
from maskwright.schema.classes import Class, Classes, display_color

_IGNORE_KEY = "ignore"


class Regions(NamedTuple):
    path: Path
    values: dict[str, list[int]]
    """By name, in the order in which they are painted."""
    written: list[int]
    """The value that each is painted with."""
    ignored: list[int]


def find_regions(class_files: Sequence[Path]) -> Regions | None:
    """Lists of three numbers are colours in other class files, so nnU-Net's own keys must be there."""
    found = []
    for path in class_files:
        tree = None
        with suppress(FileError):  # It is read again as a class file, which names the cause.
            tree = parse_tree(path, read_text(path, MAX_CLASS_FILE_BYTES)) if path.suffix.lower() == ".json" else None
        if not isinstance(tree, Mapping) or not isinstance(labels := tree.get("labels"), Mapping):
            continue
        has_lists = any(isinstance(values, list) for values in labels.values())
        if has_lists and tree.keys() & {"regions_class_order", "channel_names"}:
            found.append(_regions(path, labels, tree.get("regions_class_order")))
    if any(other[1:] != found[0][1:] for other in found):
        raise notes.stop("classes", "These class files disagree. Choose one with --classes.", *(f.path for f in found))
    notes.consult(*(one.path for one in found))
    return next(iter(found), None)


def _regions(path: Path, labels: Mapping[str, object], order: object) -> Regions:
    def numbers(name: str, content: object) -> list[int]:
        values = [whole_number(one) for one in (content if isinstance(content, list) else [content])]
        if not values or not all(value is not None and 0 <= value < 2**16 for value in values):
            raise FileError(path, f"gives {name} other values than whole numbers from 0 to 65,535. Fix them.")
        return [value for value in values if value is not None]

    values = {str(name): numbers(name, content) for name, content in labels.items()}
    ignored = values.pop(_IGNORE_KEY, [])
    values = {name: own for name, own in values.items() if any(own)}
    written = list(range(1, len(values) + 1)) if order is None else numbers("regions_class_order", order)
    if len(written) != len(values):
        raise FileError(path, f"has {len(values)} regions, and {len(written)} values in regions_class_order. Fix it.")
    return Regions(path, values, written, ignored)


def classes_of_regions(regions: Regions, ignore: Sequence[str]) -> Classes:
    """`ignore` has values that mean no label, and names of regions to leave out."""
    void = [value for value in map(whole_number, ignore) if value is not None]
    dropped = {fold(text) for text in ignore if whole_number(text) is None}
    if unknown := dropped.difference(map(fold, regions.values)):
        message = (
            f"--ignore {some(sorted(unknown))} is no value or region here. Choose from {some(regions.values, 30)}."
        )
        raise notes.stop("ignore", message)
    written = dict(zip(regions.values, regions.written, strict=True))
    kept = [name for name in regions.values if fold(name) not in dropped]
    items = [Class(name=name, value=written[name], color=display_color(place)) for place, name in enumerate(kept, 1)]
    members = {
        code: [index for index, name in enumerate(kept) if code in regions.values[name]]
        for values in regions.values.values()
        for code in values
    }
    shown = some((f"{name} ({' + '.join(map(str, regions.values[name]))})" for name in kept), 12)
    notes.assume(f"The classes are the regions of {notes.name(regions.path)}: {shown}.")
    ignored = dict.fromkeys([*regions.ignored, *void])
    return overlapping_classes(Classes(items=(), table={}), items, {**members, **ignored}, is_label_map=True)
