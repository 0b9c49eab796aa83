"""The data's own splits: from folders, lists or file names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.globs import select
from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.text import fold, parse_json, parse_table, parse_yaml, read_text, tidy
from maskwright.errors import FileError, count, some
from maskwright.rasters.raster import SUFFIXES
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".json", ".yaml", ".yml")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "phase")
_WORDS = {
    **path_words.SPLITS,
    "eval": "val",
    "evaluation": "val",
    "dev": "val",
    "holdout": "test",
    "tr": "train",
    "te": "test",
}
_LOOSE = re.compile(r"(training|train|validation|valid|val|testing|test)(.*)")
Listed = list[tuple[str, list[list[str]]]]
"""Each split with its rows. One cell of a row names an image."""


def own_splits(pairs: dict[Path, Label], files: list[Path], chosen: str | None, notes: Notes) -> dict[Path, str]:
    """The split of each image that the data puts in one. `chosen` is the glob of --split-lists."""
    root = notes.root
    if chosen not in (None, "none"):
        if listed := _from_lists(pairs, select(root, files, chosen or "", "--split-lists"), notes):
            return listed
        raise notes.stop("split", f"--split-lists {chosen} names no image of a split. docs/data.md shows the forms.")
    splits = {}
    for image, label in pairs.items():
        shared_file = label.shapes is not None and path_words.split_named(label.path.stem)
        if (
            found := path_words.split_of_folders(image, root)
            or path_words.split_of_folders(label.path, root)
            or shared_file
        ):
            splits[image] = found
    loose = _siblings({folder for image in pairs for folder in path_words.folders(image, root)})
    splits = {
        image: loose[name] for image in pairs for name in path_words.folders(image, root) if name in loose
    } | splits
    if len(set(splits.values())) > 1:
        notes.assume("The splits are the data's own, from its folder names.")
        return splits
    if chosen is None and (listed := _from_lists(pairs, _likely_lists(pairs, files, root), notes)):
        return listed
    by_name = {image: path_words.split_named(image.stem) for image in pairs}
    if all(by_name.values()) and len(set(by_name.values())) > 1:
        notes.assume("The splits are the data's own, from its file names.")
        return {image: split for image, split in by_name.items() if split}
    return splits


def _loose_split(name: str) -> tuple[str, str] | None:
    """The split that a name such as `traincrop` or `DUTS-TE` may stand for, and the rest of the name."""
    words = list(path_words.all_words(name))
    found = []
    for place, word in enumerate(words):
        if word in _WORDS:
            found.append((_WORDS[word], "".join(words[:place] + words[place + 1 :])))
        elif match := _LOOSE.fullmatch(word):
            found.append((_WORDS[match[1]], "".join([*words[:place], match[2], *words[place + 1 :]])))
    return found[0] if len(found) == 1 else None


def _siblings(candidates: set[str]) -> dict[str, str]:
    """The split of each name that has a twin for training and one for another split."""
    by_rest: dict[str, dict[str, str]] = defaultdict(dict)
    for name in candidates:
        if found := _loose_split(name):
            by_rest[found[1]][name] = found[0]
    return {n: s for twins in by_rest.values() if {"train"} < set(twins.values()) for n, s in twins.items()}


def _likely_lists(pairs: dict[Path, Label], files: list[Path], root: Path) -> list[Path]:
    labels, stems = {label.path for label in pairs.values()}, {path.stem for path in files if is_raster(path)}
    texts = [p for p in files if p.suffix.lower() in _LIST_SUFFIXES and p not in labels and p.stem not in stems]
    lists = [
        path
        for path in texts
        if _loose_split(path.stem)
        or "split" in fold(path.stem)
        or (path.suffix.lower() in (".csv", ".tsv", ".yaml", ".yml") and len(path_words.folders(path, root)) <= 1)
    ]
    return [path for path in lists if "segmentation" in path_words.words_in(path.parent / "x", root)] or lists


def _from_lists(pairs: dict[Path, Label], lists: list[Path], notes: Notes) -> dict[Path, str]:
    if not lists:
        return {}
    finder, twins = _Finder(pairs, notes.root), _siblings({path.stem for path in lists})
    splits: dict[Path, str] = {}
    used: dict[Path, None] = {}
    clashes = set()
    for path in lists:
        own = path_words.split_named(path.stem) or twins.get(path.stem)
        is_meant = own is not None or "split" in fold(path.stem)
        try:
            listed = _read_list(path, own)
        except FileError as error:
            if is_meant:
                notes.error("split", f"This split list {error.cause}", path)
            continue
        unknown = []
        for split, table in listed:
            for place, (cell, fits) in enumerate(finder.best_column(table)):
                if len(fits) > 1:
                    raise notes.stop(
                        "split", f"{cell!r} could be several images. List it with its folder.", path, *fits
                    )
                found = fits or finder.under(cell)
                clashes |= {image for image in found if splits.setdefault(image, split) != split}
                used |= {path: None} if found else {}
                unknown += [cell] if not found and (place or own is None) else []  # The first row may be a header.
        if path not in used and is_meant:
            notes.warn("split", "This looks like a split list, but names no labelled image. It is not used.", path)
        elif path in used and unknown:
            notes.warn("split", f"{count(len(unknown), 'name')} here fit no labelled image: {some(unknown)}.", path)
    shown = some(map(notes.name, used))
    if clashes:
        remedy = "Choose lists with --split-lists GLOB, or use none with --split-lists none."
        raise notes.stop("split", f"{shown} put these images in two splits. {remedy}", *sorted(clashes))
    if used:
        notes.assume(f"The splits are the data's own, from {shown}.")
    if "train" in splits.values() and (unlisted := [image for image in pairs if image not in splits]):
        notes.warn("split", f"{count(len(unlisted), 'labelled image')} in no split list will not be used.", *unlisted)
        splits |= dict.fromkeys(unlisted, "unlisted")
    return splits


def _read_list(path: Path, own: str | None) -> Listed:
    """`own` is the split that the file's name stands for."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".json", ".yaml", ".yml"):
        return list(_from_tree((parse_json if suffix == ".json" else parse_yaml)(path, text), own))
    table = parse_table(path, text)
    if suffix not in (".csv", ".tsv"):
        lines = [tidy(line) for line in text.split("\n") if line.strip()]
        table = [[cell.strip("\"'") for cell in (line, *re.split(r"[\s,;]+", line))] for line in lines]
    table = [row for row in table if not row[0].startswith("#")]
    if own:
        return [(own, table)]
    header = next((row for row in table[:12] if sum(fold(cell) in _WORDS for cell in row) > 1), None)
    if header:  # A column for each split.
        body = table[table.index(header) + 1 :]
        columns = [(at, _WORDS[fold(cell)]) for at, cell in enumerate(header) if fold(cell) in _WORDS]
        return [(split, [row[at : at + 1] for row in body if any(row[at : at + 1])]) for at, split in columns]
    named = (at for row in table[:12] for at, cell in enumerate(row) if fold(cell) in _SPLIT_COLUMNS)
    column = next(named, None)
    by_split = defaultdict(list)
    for row in table:
        for cell in row if column is None else row[column : column + 1]:
            if fold(cell) in (path_words.SPLITS if column is None else _WORDS):
                by_split[_WORDS[fold(cell)]].append([other if other != cell else "" for other in row])
    return list(by_split.items())


def _from_tree(tree: Any, own: str | None) -> Iterator[tuple[str, list[list[str]]]]:
    def table(items: list[Any]) -> list[list[str]]:
        cells = (item.values() if isinstance(item, Mapping) else [item] for item in items)
        return [[str(cell) if isinstance(cell, str | int) else "" for cell in row] for row in cells]

    if isinstance(tree, list) and own:
        yield own, table(tree)
    elif isinstance(tree, list) and tree and isinstance(tree[0], Mapping):  # Folds, of which the first is taken.
        yield from _from_tree(tree[0], None)
    elif isinstance(tree, Mapping):
        for key, value in tree.items():
            if split := _WORDS.get(fold(str(key))) or (isinstance(value, list) and path_words.split_named(str(key))):
                yield split, table(value if isinstance(value, list) else [value])
            elif isinstance(value, str) and fold(value) in _WORDS:
                yield _WORDS[fold(value)], [[str(key)]]


class _Finder:
    """The images that a list's text may mean."""

    def __init__(self, pairs: dict[Path, Label], root: Path) -> None:
        self._pairs = pairs
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_number: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image, label in pairs.items():
            for stem in {fold(image.stem), fold(label.path.stem)}:
                self._by_stem[stem].append(image)
            if len(numbers := re.findall(r"\d+", image.stem)) == 1:
                self._by_number[numbers[0].lstrip("0")].append(image)
            folders = tuple(map(fold, path_words.folders(image, root)))
            for depth in range(1, len(folders) + 1):
                self._by_folder[folders[:depth]].append(image)

    def best_column(self, table: list[list[str]]) -> list[tuple[str, list[Path]]]:
        """The cells of the one column that names images, each with what it fits. A column of row numbers comes last."""
        width = min(max(map(len, table), default=0), 16)
        columns = [[row[at] if at < len(row) else "" for row in table] for at in range(width)]
        found = [[(cell, self._find(cell)) for cell in column if cell] for column in columns]

        def worth(at: int) -> tuple[bool, bool, bool, int]:
            hits = [cell for cell, fits in found[at] if fits]
            numbers = all(cell.isdecimal() for cell in hits)
            unnamed = numbers and at == 0 and not columns[0][0]
            return bool(hits), not numbers, not unnamed, len(hits)

        return found[max(range(width), key=worth)] if width else []

    def under(self, cell: str) -> list[Path]:
        """The images in a folder, as `data.yaml` names it. A folder that holds all of them is no split."""
        parts = tuple(part for part in PurePosixPath(fold(cell.replace("\\", "/"))).parts if part != "..")
        images = self._by_folder.get(parts, [])
        return images if len(images) < len(self._pairs) else []

    def _find(self, cell: str) -> list[Path]:
        entry = PurePosixPath(fold(cell.replace("\\", "/")))
        stem = entry.stem if entry.suffix in SUFFIXES or entry.suffix in (".txt", ".json") else entry.name
        number = re.fullmatch(r"'?(\d+)(\.0+)?", stem)  # A spreadsheet drops leading zeros.
        fits = self._by_stem.get(stem) or (self._by_number.get(number[1].lstrip("0"), []) if number else [])
        wanted = set(entry.parts[:-1])
        shared = [len(wanted & set(map(fold, (*image.parts, *self._pairs[image].path.parts)))) for image in fits]
        return [image for image, score in zip(fits, shared, strict=True) if score == max(shared)]
