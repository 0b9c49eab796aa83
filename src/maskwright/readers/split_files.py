"""The data's own splits: from folders, file names or lists."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from maskwright.errors import FileError, count, some
from maskwright.rasters.raster import SUFFIXES
from maskwright.readers import names
from maskwright.readers.listing import fold
from maskwright.readers.text import read_json, read_text, rows, tidy
from maskwright.schema.catalog import Label, Notes

_LIST_WORDS = names.KNOWN | {"list", "lists", "file", "files", "names", "split", "splits", "data", "pairs"}
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "phase")


def own_splits(pairs: dict[Path, Label], files: list[Path], notes: Notes) -> dict[Path, str]:
    """The split of each image that the data puts in one."""
    splits = {}
    for image, label in pairs.items():
        shared_file = label.shapes is not None and names.split_named(label.path.stem)
        found = (
            names.split_of_folders(image, notes.root) or names.split_of_folders(label.path, notes.root) or shared_file
        )
        if found:
            splits[image] = found
    if len(set(splits.values())) > 1:
        notes.assume("The splits are the data's own, from its folder names.")
        return splits
    if listed := _from_lists(pairs, files, notes):
        return listed
    by_name = {image: names.split_named(image.stem) for image in pairs}
    if all(by_name.values()) and len(set(by_name.values())) > 1:
        notes.assume("The splits are the data's own, from its file names.")
        return {image: split for image, split in by_name.items() if split}
    return splits


def _from_lists(pairs: dict[Path, Label], files: list[Path], notes: Notes) -> dict[Path, str]:
    labels = {label.path for label in pairs.values()}
    lists = [path for path in files if path not in labels and _is_list(path)]
    lists = [path for path in lists if "segmentation" in names.path_words(path.parent / "x", notes.root)] or lists
    if not lists:
        return {}
    index = defaultdict(list)
    for image, label in pairs.items():
        for stem in {fold(image.stem), fold(label.path.stem)}:
            index[stem].append(image)
            index[stem.lstrip("0") + "#"] += [image] * stem.isdecimal()
    splits: dict[Path, str] = {}
    used, clashes = [], set()
    for path in lists:
        try:
            entries = list(_entries(path))
        except FileError as error:
            notes.error("split", f"This split list {error.cause}", path)
            continue
        unknown = []
        for cells, split in entries:
            fits = _find(cells, index, pairs)
            if len(fits) > 1:
                raise notes.stop(
                    "split", f"{cells[0]!r} could be several images. List it with its folder.", path, *fits
                )
            if not fits:
                unknown.append(cells[0])
            elif splits.setdefault(fits[0], split) != split:
                clashes.add(fits[0])
        used += [path] * (len(unknown) < len(entries))
        if unknown and (
            len(unknown) > 1 or unknown[0] != entries[0][0][0] or len(entries) == 1
        ):  # One may be a header.
            notes.warn(
                "split", f"{count(len(unknown), 'name')} in this list fit no labelled image: {some(unknown)}.", path
            )
    if clashes:
        raise notes.stop(
            "split", f"{some(map(notes.name, used))} put these images in two splits. Mend the lists.", *sorted(clashes)
        )
    if used:
        notes.assume(f"The splits are the data's own, from {some(map(notes.name, used))}.")
    if "train" in splits.values() and (unlisted := [image for image in pairs if image not in splits]):
        notes.warn("split", f"{count(len(unlisted), 'labelled image')} in no split list will not be used.", *unlisted)
        splits |= dict.fromkeys(unlisted, "unlisted")
    return splits


def _is_list(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".csv", ".tsv", ".lst", ".list", ".json"):
        return False
    words = set(names.all_words(path.stem))
    if words & {"split", "splits", "metadata"} and not words & names.SPLITS.keys():
        return True
    return suffix != ".json" and names.split_named(path.stem) is not None and words <= _LIST_WORDS


def _entries(path: Path) -> Iterator[tuple[list[str], str]]:
    """The cells of each line that may name an image, with its split."""
    if path.suffix.lower() == ".json":
        content = read_json(path)
        for key, listed in content.items() if isinstance(content, dict) else ():
            if (split := names.split_named(key)) and isinstance(listed, list):
                yield from (([str(name)], split) for name in listed)
        return
    text = read_text(path)
    table = rows(path, text)
    if split := names.split_named(path.stem):
        if path.suffix.lower() not in (".csv", ".tsv"):
            table = [
                [tidy(line).strip("\"'"), *re.split(r"[\s,;]+", line.strip())]
                for line in text.split("\n")
                if line.strip()
            ]
        yield from ((row, split) for row in table if not row[0].startswith("#"))
        return
    header = next((row for row in table[:12] if any(fold(cell) in _SPLIT_COLUMNS for cell in row)), None)
    column = next((at for at, cell in enumerate(header or ()) if fold(cell) in _SPLIT_COLUMNS), None)
    for row in table[table.index(header) + 1 if header else 0 :]:
        said = row[column : column + 1] if column is not None else [cell for cell in row if fold(cell) in names.SPLITS]
        if said and (split := names.split_named(said[0])) and (cells := [c for c in row if c and c != said[0]]):
            yield sorted(cells, key=lambda cell: PurePosixPath(cell).suffix.lower() not in SUFFIXES), split


def _find(cells: list[str], index: dict[str, list[Path]], pairs: dict[Path, Label]) -> list[Path]:
    for cell in sorted(filter(None, cells), key=str.isdecimal):  # A bare number may be a row's.
        entry = PurePosixPath(fold(cell.replace("\\", "/")))
        stem = entry.stem if entry.suffix in SUFFIXES or entry.suffix in (".txt", ".json") else entry.name
        number = re.fullmatch(r"'?(\d+)(\.0)?", stem)  # A spreadsheet drops leading zeros.
        fits = index.get(stem) or (index.get(number[1].lstrip("0") + "#", []) if number else [])
        if fits:
            wanted = set(entry.parts[:-1])
            shared = [len(wanted & {fold(part) for part in (*image.parts, *pairs[image].path.parts)}) for image in fits]
            return [image for image, score in zip(fits, shared, strict=True) if score == max(shared)]
    return []
