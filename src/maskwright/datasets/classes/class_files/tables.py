"""Class files that are tables or lines of text."""

import re
from pathlib import Path

from maskwright.datasets.classes.class_files.columns import find_columns
from maskwright.datasets.classes.class_files.entries import Entry, entry_of_cells, entry_of_fields, is_key, parse_color
from maskwright.datasets.text import (
    ROWS_TO_FIND_A_HEADER,
    SPREADSHEET_ERROR,
    TABLE_SUFFIXES,
    parse_table,
    tidy,
    whole_number,
)

_COMMENT = re.compile(r'\s*"?#(?![0-9a-fA-F]{6}\b)')
_HEADING = re.compile(r"\A\s*((class|label)[ _]?names?|names?|classes|labels|[\w ]+:) *\n", re.IGNORECASE)
_COLOR_IN_BRACKETS = re.compile(r"[(\[] *(\d+)[, ]+(\d+)[, ]+(\d+) *[)\]]")
_LABEL_MAP_LINE = re.compile(r"(?P<name>[^:]+):(?P<color>\d+,\d+,\d+):[^:]*:[^:]*")
"""As CVAT writes it: `road:128,64,128::`."""
_BETWEEN_CELLS = re.compile(r"\s*(?:->|[:=,;|])\s*|\s+-\s+|\s+")

Row = list[str]


def entries_of_text(path: Path, text: str) -> list[Entry]:
    """By the first form that fits: CVAT's label map, a table with a header, keyed lines, names, or bare rows."""
    suffix = path.suffix.lower()
    text = without_remarks(text)
    if suffix == ".txt":
        text = _COLOR_IN_BRACKETS.sub(r"\1 \2 \3", text)  # The commas of `soil (0, 0, 0)` separate no columns.
    lines = [tidy(line) for line in text.split("\n") if line.strip()]

    label_map = [_LABEL_MAP_LINE.fullmatch(line) for line in lines]
    if all(label_map):
        return [entry_of_fields(match.groupdict()) for match in label_map if match]

    rows = parse_table(path, text)
    place = find_header(rows, suffix)
    if place is not None:
        header = rows[place]
        rows = [row for row in rows[place + 1 :] if row != header]  # Tables that were joined repeat it.
        if explains_its_rows(header):
            return _entries_under_header(header, rows)

    is_one_column = all(len(row) == 1 for row in rows)
    if is_one_column or suffix not in TABLE_SUFFIXES:
        split_lines = [split_line(line) for line in lines]
        if are_keyed(split_lines):
            return _entries_without_header(split_lines)
    if is_one_column:
        return [entry_of_fields({"name": name}) for (name,) in rows]
    return _entries_without_header(rows)


def without_remarks(text: str) -> str:
    """Without lines such as `# our classes`, and a first line such as `Classes:`. `#804080 road` is no remark."""
    lines = [line for line in text.split("\n") if not _is_comment(line)]
    return _HEADING.sub("", "\n".join(lines))


def _is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line)) and not SPREADSHEET_ERROR.match(line.lstrip(' \t"'))


def find_header(rows: list[Row], suffix: str) -> int | None:
    """The place of the first row that has a known title and no number or colour, such as `id,name`.

    A lone `label` is a header only over a spreadsheet's single column. Elsewhere it is a title, or a class.
    """
    is_single_column = suffix != ".txt" and all(_count_filled(row) == 1 for row in rows)
    for place, row in enumerate(rows[:ROWS_TO_FIND_A_HEADER]):
        is_wide_enough = _count_filled(row) > 1 or is_single_column
        if is_wide_enough and find_columns(row) and not any(map(is_key, row)):
            return place
    return None


def explains_its_rows(header: Row) -> bool:
    """`id,name` does. `Nummer,Name` has only one known title, so its rows are read by the form of their cells."""
    return len(find_columns(header)) > 1 or _count_filled(header) == 1


def split_line(line: str) -> Row:
    """The cells of `3 road`, `3: road`, `road = 3`, `3 -> 1` or `128 64 128 road`.

    Numbers inside a name stay in it. So do those at its end, as in `3 zone 1`, unless they are a colour.
    """
    cells = [cell for cell in _BETWEEN_CELLS.split(line) if cell]
    word_places = [place for place, cell in enumerate(cells) if not is_key(cell)]
    if not word_places:
        return cells
    start, end = word_places[0], word_places[-1] + 1
    before, name, after = cells[:start], cells[start:end], cells[end:]
    ends_in_a_color = len(after) >= 3 or parse_color(cells[-1]) is not None
    if before and not ends_in_a_color:
        return [*before, " ".join(name + after)]
    return [*before, " ".join(name), *after]


def are_keyed(lines: list[Row]) -> bool:
    """Whether each line has a value or colour. `zone 1` and `zone 2` are names that only end in a number."""
    if not all(len(cells) > 1 for cells in lines):
        return False
    first_cells = [cells[0] for cells in lines]
    return whole_number(first_cells[0]) is not None or len(set(first_cells)) > 1


def _entries_under_header(header: Row, rows: list[Row]) -> list[Entry]:
    for row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"the row {','.join(row)!r} has more cells than the header")
    columns = find_columns(header)
    return [
        entry_of_fields({field: row[place] for field, place in columns.items() if place < len(row)}) for row in rows
    ]


def _entries_without_header(rows: list[Row]) -> list[Entry]:
    if len(rows) == 1 and all(whole_number(cell) is None for cell in rows[0]):  # `road, tree, sky`
        return [entry_of_fields({"name": cell}) for cell in rows[0] if cell]
    entries = [entry_of_cells(row) for row in rows]
    for place, entry in enumerate(entries):
        if entry.has_key:
            return entries[place:]  # Above it are titles, or a header in words that are not known here.
    raise ValueError("its rows have several cells, but no value or colour; add a header row such as value,name")


def _count_filled(row: Row) -> int:
    return sum(1 for cell in row if cell)
