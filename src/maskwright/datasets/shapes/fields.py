"""The attributes that shapes carry, and the class names that a field of them gives."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.datasets.text import fold, tidy, whole_number
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import IGNORE_NAME, UNNAMED_OBJECT

Row = dict[str, Any]


class Table(NamedTuple):
    """The attributes of the shapes of one file, or of one of its layers."""

    path: Path
    rows: Sequence[Row]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def values(self, column: str) -> list[str]:
        """Those that are filled in."""
        return [name for name in (class_name(row.get(column)) for row in self.rows) if name]


def class_name(value: Any) -> str:
    """`3` for 3.0, `tumour` for QuPath's `{"name": "tumour"}`, `a+b` for a list, and "" for no value."""
    if isinstance(value, dict):
        value = value.get("name") or value.get("names")
    if isinstance(value, list):
        return "+".join(filter(None, map(class_name, value)))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    number = whole_number(value)
    return tidy(str(value)) if number is None else str(number)


def plain(column: str) -> str:
    """A column's name as it compares: `Class_ID` is `classid`."""
    return re.sub(r"[\W_]", "", fold(column))


def class_names(tables: Sequence[Table], fields: Sequence[str]) -> list[list[str]]:
    """The class of each row of each table. Without `fields` all are one class; with them, a row without is no label."""
    if not fields:
        return [[UNNAMED_OBJECT] * len(table.rows) for table in tables]
    names = []
    for table in tables:
        column = next((column for column in fields if table.values(column)), "")
        names.append([class_name(row.get(column)) or IGNORE_NAME for row in table.rows])
    return names


def warn_of_unnamed_shapes(tables: Sequence[Table], fields: Sequence[str], notes: Notes) -> None:
    def has_gaps(table: Table) -> bool:
        return len(next(filter(None, map(table.values, fields)), ())) < len(table.rows)

    with_gaps = dict.fromkeys(table.path for table in tables if has_gaps(table))
    if with_gaps:
        notes.warn("classes", "Some shapes have no class, although others do. Their pixels get no label.", *with_gaps)
