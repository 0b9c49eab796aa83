"""The forms of a split list: a file for one split, a column for each split, a column of splits, or JSON and YAML."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.datasets.layout import path_words
from maskwright.datasets.splits.names import SPLIT_WORDS
from maskwright.datasets.text import (
    ROWS_TO_FIND_A_HEADER,
    TABLE_SUFFIXES,
    TREE_SUFFIXES,
    fold,
    parse_table,
    parse_tree,
    read_text,
    tidy,
)

_SPLIT_COLUMN_TITLES = ("split", "set", "subset", "partition", "phase")

Row = list[str]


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
