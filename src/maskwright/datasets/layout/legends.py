"""Class names that belong to one folder or one mask, because each numbers its classes anew."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from maskwright.datasets.classes.class_files import Entry, may_list_classes, read_class_file, without_ignore_line
from maskwright.datasets.text import fold
from maskwright.errors import FileError
from maskwright.rasters.labels import mask_kind
from maskwright.rasters.raster import open_raster
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import BACKGROUNDS, IGNORE_NAME, Reading
from maskwright.schema.mask_forms import Legend
from maskwright.schema.sample import Label
from maskwright.support.names import stem_of

_OWN_LIST_SUFFIXES = (".yaml", ".yml", ".txt")
_USUAL_VOID = 255


def with_legends(labels: Mapping[Path, Label], files: list[Path], notes: Notes) -> dict[Path, Label]:
    """Only where the lists contradict each other. Otherwise the set has one numbering, and is read as any other."""
    masks = {image: label.path for image, label in labels.items() if label.is_plain_mask}
    lists = _lists_of_files(masks, files) or _lists_of_folders(masks, files)
    if len(set(lists.values())) < 2:
        return dict(labels)
    reading = _reading(next(iter(masks.values())))
    legends = {path: _read_legend(path, reading) for path in set(lists.values())}
    if not contradict([legend for legend in legends.values() if legend]):
        return dict(labels)

    notes.assume("The class files number the classes differently, so each mask is read with the one beside it.")
    folders = {path.parent for path in legends}
    notes.consulted.update(legends, (path for path in files if path.parent in folders and may_list_classes(path)))
    read = {key: label for key, label in labels.items() if key not in masks}
    for key, mask in masks.items():
        legend = legends.get(lists[key]) if key in lists else None
        if legend:
            read[key] = replace(labels[key], form=legend)
        else:
            message = "Each mask has class names of its own, but no usable list lies beside this one. Add one."
            notes.error("classes", message, mask)
    return {key: read[key] for key in labels if key in read}


def _lists_of_folders(masks: Mapping[Path, Path], files: list[Path]) -> dict[Path, Path]:
    """For each mask, the class file in the nearest folder above it that has one. One named for classes comes first."""
    by_folder: dict[Path, Path] = {}
    for path in sorted(
        filter(may_list_classes, files), key=lambda path: not any(w in fold(stem_of(path)) for w in ("class", "label"))
    ):
        by_folder.setdefault(path.parent, path)
    if len(by_folder) < 2:
        return {}
    nearest = {key: next((by_folder[f] for f in mask.parents if f in by_folder), None) for key, mask in masks.items()}
    return {key: path for key, path in nearest.items() if path}


def _lists_of_files(masks: Mapping[Path, Path], files: list[Path]) -> dict[Path, Path]:
    """For each mask, the file of its name or its image's, if such files are lists that start with the background."""
    by_stem = defaultdict(list)
    for path in files:
        if path.suffix.lower() in _OWN_LIST_SUFFIXES:
            by_stem[fold(stem_of(path))].append(path)
    namesakes = {
        key: by_stem.get(fold(stem_of(mask))) or by_stem.get(fold(stem_of(key)), []) for key, mask in masks.items()
    }
    lists = {key: found[0] for key, found in namesakes.items() if len(found) == 1}
    first = _read_legend(next(iter(lists.values())), "index") if lists else None
    return lists if first and fold(first.names[0][1]) in BACKGROUNDS else {}


def _reading(mask: Path) -> Reading:
    try:
        with open_raster(mask) as raster:
            return "color" if mask_kind(raster) == "color" else "index"
    except FileError:
        return "index"


def _read_legend(path: Path, reading: Reading) -> Legend | None:
    try:
        entries = read_class_file(path)
    except FileError:
        return None
    if not all(entry.name for entry in entries):
        return None
    if reading == "color" and all(entry.color is not None for entry in entries):
        return Legend(tuple((entry.color or 0, _name(entry)) for entry in entries), "color")
    entries = without_ignore_line(entries)
    names = {place if entry.value is None else entry.value: _name(entry) for place, entry in enumerate(entries)}
    return Legend(tuple(({0: "background", _USUAL_VOID: IGNORE_NAME} | names).items()), "index")


def _name(entry: Entry) -> str:
    return IGNORE_NAME if entry.ignore else entry.name or ""


def contradict(legends: list[Legend]) -> bool:
    """`cat` as 1 and `dog` as 1 do, and so do `cat` as 1 and as 2. A list that only stops earlier does not."""
    pairs = {(code, fold(name)) for legend in legends for code, name in legend.names if fold(name) not in BACKGROUNDS}
    most_in_one = max((len(legend.names) - len({name for _, name in legend.names}) for legend in legends), default=0)
    repeated_names = len(pairs) - len({name for _, name in pairs})
    return len({code for code, _ in pairs}) < len(pairs) or repeated_names > most_in_one
