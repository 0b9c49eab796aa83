"""CSV files of shapes, whose cells can be very long."""

import csv
from collections.abc import Collection
from typing import NamedTuple

from maskwright.datasets.shapes.base import Candidate
from maskwright.datasets.shapes.fields import plain
from maskwright.datasets.text import parse_table

_LONGEST_CELL = 1 << 30
_CELL_CUT_BY_EXCEL = 32_767


class Records(NamedTuple):
    header: list[str]
    rows: list[dict[str, str]]

    def rows_by_plain_names(self) -> list[dict[str, str]]:
        return [{plain(column): cell for column, cell in row.items()} for row in self.rows]


def read_records(file: Candidate, known_columns: Collection[str]) -> Records:
    """The rows under the header, which is the first row with one of the `known_columns` among others."""
    usual_limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        rows = parse_table(file.path, file.text)
    finally:
        csv.field_size_limit(usual_limit)
    for place, header in enumerate(rows):
        if sum(map(bool, header)) > 1 and any(plain(cell) in known_columns for cell in header):
            return Records(header, [_record(header, row) for row in rows[place + 1 :] if row != header])
    raise ValueError("the table has no header, or its columns cannot be told apart")


def _record(header: list[str], row: list[str]) -> dict[str, str]:
    if any(row[len(header) :]):
        raise ValueError(f"the row of {row[0][:40]!r} has more cells than the header")
    if any(len(cell) == _CELL_CUT_BY_EXCEL for cell in row):
        raise ValueError(f"a cell in the row of {row[0][:40]!r} was cut at a spreadsheet's limit")
    return dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
