"""The data's own splits: from folders, lists or file names, in that order."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from maskwright.data import notes
from maskwright.data.infer import path_words
from maskwright.data.infer.globs import select
from maskwright.data.listing import is_raster
from maskwright.data.text import (
    ROWS_TO_FIND_A_HEADER,
    TABLE_SUFFIXES,
    TREE_SUFFIXES,
    fold,
    parse_table,
    parse_tree,
    read_text,
    tidy,
)
from maskwright.errors import FileError, count, some
from maskwright.io.opening import MEDICAL_SUFFIXES, SUFFIXES
from maskwright.schema.sample import Label
from maskwright.schema.spec import Empty
from maskwright.support.files import stem_of, suffix_of

SPLIT_WORDS = {
    **path_words.SPLITS,
    "eval": "val",
    "evaluation": "val",
    "dev": "val",
    "holdout": "test",
    "tr": "train",
    "te": "test",
}
_STARTS_WITH_A_SPLIT = re.compile(r"(?P<word>training|train|validation|valid|val|testing|test)(?P<tail>.*)")
_SPLIT_COLUMN_TITLES = ("split", "set", "subset", "partition", "phase")
Row = list[str]
_MAX_COLUMNS = 16
_LISTED_SUFFIXES = (*SUFFIXES, *MEDICAL_SUFFIXES, ".txt", ".json")
"""Those of images and labels. Any other dot is part of the stem, as in `scan.v2`."""
_SUFFIXES = (".txt", ".lst", ".list", *TABLE_SUFFIXES, *TREE_SUFFIXES)
_SUFFIXES_WITH_ANY_STEM = (*TABLE_SUFFIXES, ".yaml", ".yml")


class Hint(NamedTuple):
    split: str
    rest: str
    """The name without the word for the split."""


def split_hint(name: str) -> Hint | None:
    """The split that `traincrop` or `DUTS-TE` may stand for. `train_val` has two, and so gives no hint."""
    words = path_words.all_words(name)
    hints = []
    for place, word in enumerate(words):
        before, after = "".join(words[:place]), "".join(words[place + 1 :])
        match = _STARTS_WITH_A_SPLIT.fullmatch(word)
        if word in SPLIT_WORDS:
            hints.append(Hint(SPLIT_WORDS[word], before + after))
        elif match:
            hints.append(Hint(SPLIT_WORDS[match["word"]], before + match["tail"] + after))
    return hints[0] if len(hints) == 1 else None


def splits_of_twins(names: Iterable[str]) -> dict[str, str]:
    """The splits of names that differ only in their hint, if one is for training: `traincrop` and `testcrop`.

    `valley` has no twin `trainley`, so it is no split.
    """
    by_rest: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        hint = split_hint(name)
        if hint:
            by_rest[hint.rest][name] = hint.split
    splits: dict[str, str] = {}
    for twins in by_rest.values():
        hinted = set(twins.values())
        if "train" in hinted and len(hinted) > 1:
            splits |= twins
    return splits


class Section(NamedTuple):
    """The rows of one split. One cell of each names an image, or a folder of images."""

    split: str
    """Or a word in a column of splits that stands for none."""
    rows: list[Row]


def read_split_list(path: Path, file_split: str | None) -> list[Section]:
    """`file_split` is the split that the file's name stands for, as `val` for `val_ids.txt`."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in TREE_SUFFIXES:
        return sections_of_tree(parse_tree(path, text), file_split)
    if suffix in TABLE_SUFFIXES:
        rows = parse_table(path, text)
    else:
        rows = [cells_of_line(line) for line in text.split("\n") if line.strip()]
    rows = [row for row in rows if not row[0].startswith("#")]
    if file_split:
        return [Section(file_split, rows)]
    return sections_by_column(rows) or sections_by_row(rows)


def cells_of_line(line: str) -> Row:
    """The whole line and then its parts, because `a b.jpg` is one name and `a.jpg a.png` is two."""
    line = tidy(line)
    return [cell.strip("\"'") for cell in (line, *re.split(r"[\s,;]+", line))]


def sections_by_column(rows: list[Row]) -> list[Section]:
    """Under a header such as `train,val`, each column lists one split. Empty if there is no such header."""
    for place, row in enumerate(rows[:ROWS_TO_FIND_A_HEADER]):
        splits = {column: SPLIT_WORDS[fold(cell)] for column, cell in enumerate(row) if fold(cell) in SPLIT_WORDS}
        if len(splits) > 1:
            body = rows[place + 1 :]
            return [Section(split, _only_column(body, column)) for column, split in splits.items()]
    return []


def sections_by_row(rows: list[Row]) -> list[Section]:
    """Each row names its split, as in `01.jpg,train`. Words such as `dev` count only under a title such as `split`."""
    column = _split_column(rows)
    by_split = defaultdict(list)
    for row in rows:
        if column is None:
            words = [cell for cell in row if fold(cell) in path_words.SPLITS]
        else:
            words = [cell for cell in row[column : column + 1] if fold(cell) in SPLIT_WORDS]
        for word in words:
            without_word = ["" if cell == word else cell for cell in row]  # Or `train` could be taken for a folder.
            by_split[SPLIT_WORDS[fold(word)]].append(without_word)
    sections = [Section(split, split_rows) for split, split_rows in by_split.items()]
    return sections if column is None else sections + _under_unknown_words(rows, column, has_splits=bool(sections))


def _under_unknown_words(rows: list[Row], column: int, *, has_splits: bool) -> list[Section]:
    """A column `phase` or `set` without any word for a split is about something else."""
    by_word = defaultdict(list)
    for row in rows:
        if any(row[column : column + 1]) and fold(row[column]) not in SPLIT_WORDS:
            by_word[row[column]].append([*row[:column], "", *row[column + 1 :]])
    if not has_splits and "split" not in map(fold, by_word):
        return []
    return [Section(word, found) for word, found in by_word.items() if fold(word) not in _SPLIT_COLUMN_TITLES]


def sections_of_tree(tree: Any, file_split: str | None) -> list[Section]:
    """`[a, b]` in a file for one split, `{train: [a], val: [b]}`, `{a: train}`, or folds, of which the first counts."""
    if isinstance(tree, list) and file_split:
        return [Section(file_split, _rows_of_items(tree))]
    if isinstance(tree, list) and tree:
        tree = tree[0]
    if not isinstance(tree, Mapping):
        return []
    sections = []
    for key, content in tree.items():
        split = _split_of_key(str(key), content)
        if split:
            items = content if isinstance(content, list) else [content]
            sections.append(Section(split, _rows_of_items(items)))
        elif isinstance(content, str) and fold(content) in SPLIT_WORDS:
            sections.append(Section(SPLIT_WORDS[fold(content)], [[str(key)]]))
    return sections


def _split_of_key(key: str, content: Any) -> str | None:
    """`train` is a split. `train_files` is one if it holds a list, which the setting `train_size: 8` does not."""
    if fold(key) in SPLIT_WORDS:
        return SPLIT_WORDS[fold(key)]
    return path_words.split_named(key) if isinstance(content, list) else None


def _rows_of_items(items: list[Any]) -> list[Row]:
    rows = []
    for item in items:
        cells = item.values() if isinstance(item, Mapping) else [item]
        rows.append([str(cell) if isinstance(cell, str | int) else "" for cell in cells])
    return rows


def _split_column(rows: list[Row]) -> int | None:
    for row in rows[:ROWS_TO_FIND_A_HEADER]:
        for column, cell in enumerate(row):
            if fold(cell) in _SPLIT_COLUMN_TITLES:
                return column
    return None


def _only_column(rows: list[Row], column: int) -> list[Row]:
    return [[row[column]] for row in rows if column < len(row) and row[column]]


class Match(NamedTuple):
    cell: str
    images: list[Path]


class _Merit(NamedTuple):
    """How likely a column is the one that names the images. Earlier fields count first."""

    names_an_image: bool
    is_more_than_numbers: bool
    is_no_row_index: bool
    images_named: int


class ImageLookup:
    def __init__(self, pairs: dict[Path, Label], root: Path) -> None:
        self._pairs = pairs
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_number: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image, label in pairs.items():
            for stem in {fold(stem_of(image)), fold(stem_of(label.path))}:
                self._by_stem[stem].append(image)
            numbers = re.findall(r"\d+", stem_of(image))
            if len(numbers) == 1:
                self._by_number[numbers[0].lstrip("0")].append(image)
            folders = tuple(map(fold, path_words.folders(image, root)))
            for depth in range(1, len(folders) + 1):
                self._by_folder[folders[:depth]].append(image)

    def best_column(self, rows: list[list[str]]) -> list[Match]:
        """The filled cells of the column that names images: the second in `3,01.jpg`, even if `03.jpg` exists.

        Among columns of numbers, a first column without a title comes last: it is the row index that pandas writes.
        """
        width = min(max(map(len, rows), default=0), _MAX_COLUMNS)
        best: list[Match] = []
        best_merit = None
        for column in range(width):
            cells = [row[column] if column < len(row) else "" for row in rows]
            matches = [Match(cell, self.named(cell)) for cell in cells if cell]
            merit = _merit(matches, is_untitled_first_column=column == 0 and not cells[0])
            if best_merit is None or merit > best_merit:
                best, best_merit = matches, merit
        return best

    def named(self, cell: str) -> list[Path]:
        """By the stem of the image or its label, or else by its only number: a spreadsheet turns `007` into `7`.

        Between namesakes, the folders in the cell decide.
        """
        listed = _as_path(cell)
        stem = stem_of(listed) if suffix_of(listed) in _LISTED_SUFFIXES else listed.name
        images = self._by_stem.get(stem) or self._numbered(stem)
        shared = {image: self._count_shared_folders(listed, image) for image in images}
        most = max(shared.values(), default=0)
        return [image for image in images if shared[image] == most]

    def in_folder(self, cell: str) -> list[Path]:
        """The images under a folder, as in `train: ../north/images`. A folder that holds all of them is no split."""
        folders = tuple(part for part in _as_path(cell).parts if part != "..")
        images = self._by_folder.get(folders, [])
        return images if len(images) < len(self._pairs) else []

    def _numbered(self, stem: str) -> list[Path]:
        number = re.fullmatch(r"'?(\d+)(\.0+)?", stem)
        return self._by_number.get(number[1].lstrip("0"), []) if number else []

    def _count_shared_folders(self, listed: PurePosixPath, image: Path) -> int:
        parts = map(fold, (*image.parts, *self._pairs[image].path.parts))
        return len(set(listed.parts[:-1]).intersection(parts))


def _merit(matches: list[Match], *, is_untitled_first_column: bool) -> _Merit:
    hits = [match.cell for match in matches if match.images]
    are_numbers = all(cell.isdecimal() for cell in hits)
    return _Merit(
        names_an_image=bool(hits),
        is_more_than_numbers=not are_numbers,
        is_no_row_index=not (are_numbers and is_untitled_first_column),
        images_named=len(hits),
    )


def _as_path(cell: str) -> PurePosixPath:
    return PurePosixPath(fold(cell.replace("\\", "/")))


def likely_lists(pairs: dict[Path, Label], files: list[Path], root: Path) -> list[Path]:
    """The files to try as split lists. Those in a folder such as `ImageSets/Segmentation` displace all others."""
    labels = {label.path for label in pairs.values()}
    raster_stems = {path.stem for path in files if is_raster(path)}
    others = (path for path in files if path not in labels and path.stem not in raster_stems)
    lists = [path for path in others if may_list_splits(path, root)]
    for_segmentation = [path for path in lists if "segmentation" in path_words.words_in_folders(path, root)]
    return for_segmentation or lists


def may_list_splits(path: Path, root: Path) -> bool:
    """`val_ids.txt` and `splits.json` may, and so may any table or YAML file at most one folder deep."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        return False
    if split_hint(path.stem) or "split" in fold(path.stem):
        return True
    return suffix in _SUFFIXES_WITH_ANY_STEM and len(path_words.folders(path, root)) <= 1


def splits_from_lists(pairs: dict[Path, Label], lists: list[Path]) -> dict[Path, str]:
    """The split of each listed image. Beside a list for training, the other images get the split `unlisted`."""
    if not lists:
        return {}
    lookup = ImageLookup(pairs, notes.root())
    twins = splits_of_twins(path.stem for path in lists)
    splits_by_image: dict[Path, set[str]] = defaultdict(set)
    used = []
    for path in lists:
        file_split = path_words.split_named(path.stem) or twins.get(path.stem)
        placements = _read_and_report(path, file_split, lookup)
        if placements:
            used.append(path)
        for image, split in placements:
            splits_by_image[image].add(split)
    if not used:
        return {}

    shown = some(map(notes.name, used))
    in_two_splits = sorted(image for image, splits in splits_by_image.items() if len(splits) > 1)
    if in_two_splits:
        remedy = "Choose lists with --split-lists GLOB, or use none with --split-lists none."
        raise notes.stop("split", f"{shown} put these images in two splits. {remedy}", *in_two_splits)
    notes.consult(*used)
    notes.assume(f"The splits are the data's own, from {shown}.")

    splits = {image: split for image, (split,) in splits_by_image.items()}
    unlisted = [image for image in pairs if image not in splits]
    if unlisted and "train" in splits.values():
        notes.warn("split", f"{count(len(unlisted), 'labelled image')} in no split list will not be used.", *unlisted)
        splits |= dict.fromkeys(unlisted, "unlisted")
    return splits


class _Placement(NamedTuple):
    image: Path
    split: str


def _read_and_report(path: Path, file_split: str | None, lookup: ImageLookup) -> list[_Placement]:
    """What one list says. That `train.txt` is of no use is reported; `metadata.csv` was only tried."""
    is_named_as_a_list = file_split is not None or "split" in fold(path.stem)
    try:
        sections = read_split_list(path, file_split)
    except FileError as error:
        if is_named_as_a_list:
            notes.error("split", f"This split list {error.cause}", path)
        return []
    strange = [s.split for s in sections if s.split not in SPLIT_WORDS and _names_an_image(s, lookup)]
    if strange:
        message = (
            f"No split is called {some(map(repr, strange))}, so those rows are not used. Write train, val or test."
        )
        notes.warn("split", message, path)
    sections = [section for section in sections if section.split in SPLIT_WORDS]
    placements, unknown = _look_up(sections, path, lookup, may_start_with_a_header=file_split is not None)
    if placements and unknown:
        notes.warn("split", f"No labelled image matches {count(len(unknown), 'name')} here: {some(unknown)}.", path)
    if not placements and not strange and is_named_as_a_list:
        notes.warn("split", "This looks like a split list, but names no labelled image. It is not used.", path)
    return placements


def _names_an_image(section: Section, lookup: ImageLookup) -> bool:
    return any(fits for _, fits in lookup.best_column(section.rows))


def _look_up(
    sections: list[Section], path: Path, lookup: ImageLookup, *, may_start_with_a_header: bool
) -> tuple[list[_Placement], list[str]]:
    """The images that a list names, and the names in it that fit none."""
    placements: list[_Placement] = []
    unknown = []
    for section in sections:
        for place, (cell, fits) in enumerate(lookup.best_column(section.rows)):
            if len(fits) > 1:
                raise notes.stop("split", f"{cell!r} could be several images. List it with its folder.", path, *fits)
            images = fits or lookup.in_folder(cell)
            placements += [_Placement(image, section.split) for image in images]
            may_be_the_header = may_start_with_a_header and place == 0
            if not images and not may_be_the_header:
                unknown.append(cell)
    return placements, unknown


def own_splits(
    pairs: dict[Path, Label], files: list[Path], chosen: str | None, *, anomaly: bool = False
) -> dict[Path, str]:
    """The split of each image that the data puts in one. `chosen` is the glob of --split-lists."""
    root = notes.root()
    if chosen is not None and chosen != "none":
        by_list = splits_from_lists(pairs, select(root, files, chosen, "--split-lists"))
        if not by_list:
            raise notes.stop(
                "split", f"--split-lists {chosen} names no image of a split. docs/data.md shows the forms."
            )
        return by_list

    by_folder = splits_from_folders(pairs, root)
    if not anomaly and _trains_on_nothing(by_folder, pairs):
        notes.assume(
            "No image in the training folders has a label file, so the folders are not taken for splits. --anomaly takes them so."
        )
        by_folder = {}
    if len(set(by_folder.values())) > 1:
        notes.assume("The splits are the data's own, from its folder names.")
        return by_folder

    if chosen is None:
        by_list = splits_from_lists(pairs, likely_lists(pairs, files, root))
        if by_list:
            return by_list

    by_name = splits_from_file_names(list(pairs))
    if by_name:
        notes.assume("The splits are the data's own, from its file names.")
        return by_name
    return by_folder


def _trains_on_nothing(splits: dict[Path, str], pairs: dict[Path, Label]) -> bool:
    """A set for anomaly detection trains on flawless parts alone, from which no class can be learned."""
    training = [pairs[image] for image, split in splits.items() if split == "train"]
    return bool(training) and all(isinstance(label.form, Empty) for label in training)


def splits_from_folders(pairs: dict[Path, Label], root: Path) -> dict[Path, str]:
    """By the image's folders, the label's folders, the name of a file of shapes (`val.json`), or a twin folder."""
    images_under = Counter(folder for image in pairs for folder in set(path_words.folders(image, root)))
    common = {folder for folder, images in images_under.items() if images == len(pairs)}
    twins = splits_of_twins(images_under)
    splits = {}
    for image, label in pairs.items():
        split = path_words.split_of_folders(image, root, common) or path_words.split_of_folders(label.path, root)
        if not split and label.shapes is not None:
            split = path_words.split_named(stem_of(label.path))
        if not split:
            nearest_first = reversed(path_words.folders(image, root))
            split = next((twins[folder] for folder in nearest_first if folder in twins), None)
        if split:
            splits[image] = split
    return splits


def splits_from_file_names(images: list[Path]) -> dict[Path, str]:
    """`01_training.tif` beside `21_test.tif`. Every name must tell a split: one `test_tube.jpg` makes none."""
    splits = {}
    for image in images:
        split = path_words.split_named(stem_of(image))
        if not split:
            return {}
        splits[image] = split
    return splits if len(set(splits.values())) > 1 else {}
