"""Which column names the class, for shapes that carry a row of attributes."""

import re
from collections.abc import Collection, Iterator, Sequence

from maskwright.data import notes
from maskwright.data.formats.base import Row, Table, class_name, plain, warn_of_unnamed_shapes
from maskwright.data.text import whole_number
from maskwright.errors import some
from maskwright.schema.classes import UNNAMED_OBJECT
from maskwright.schema.spec import FILE_NAME, ONE_CLASS

USUAL = (
    *("class", "classname", "classification", "label", "category", "landcover", "classid", "classvalue"),
    *("classifica", "classvalu", "categoryname", "categoryid", "labelname"),
)
"""In order of preference. A shapefile cuts `classification` and `class_value` short."""
_SHAPEFILE_NAME_LENGTH = 10
_FEW_VALUES = 32
"""So few different values may be classes even if none of them repeats."""
_MAX_DISTINCT_FRACTION = 0.75
"""An identifier repeats now and then, where an object was cut in two. Classes repeat more."""
_CLASS_WORD = re.compile("class|type|label|categ|kind|cover|landuse|species|crop|code")
_IDENTIFIER = re.compile(r"(id|index|idx|number|num|nr)\d*$|^no$")
_OTHER_FACT = re.compile(
    r"area|perim|leng|height|width|elev|date|time|score|confid|prob|truncat|occlu|difficult|crowd|locked|levels"
    r"|zorder|version|source|author|user|annotator|comment|note|path|url|^(x|y|z|lat|lon|len|fold|split|usage)$"
)
_NO_CLASS_VALUE = re.compile(r"-?\d*\.\d+(e[-+]?\d+)?|\d{4}[-/]\d\d[-/]\d\d.*|.*\.(tiff?|png|jpe?g|jp2)", re.I)
"""A measurement, a date or a file's name."""


def choose_class_field(tables: Sequence[Table], asked: str | None, usual: Sequence[str] = USUAL) -> tuple[str, ...]:
    """The columns that name the classes, best first: what `--class-field` asked for, or else usual ones."""
    wanted = [asked] if asked else usual
    taken = list(dict.fromkeys(filter(None, (class_column(table.rows, wanted) for table in tables))))
    if not taken:
        _accept_one_class([table for table in tables if table.rows], asked)
        return ()
    message = f"The class of a shape comes from its field {' or '.join(map(repr, taken))}."
    others = [] if asked else _other_choices(taken, tables)
    if others:
        message += f" --class-field can name another: {some(_with_examples(column, tables) for column in others)}."
    notes.assume(message)
    fields = tuple(dict.fromkeys(_in_order_of(wanted, taken)))
    warn_of_unnamed_shapes(tables, fields)
    return fields


def _other_choices(taken: list[str], tables: Sequence[Table]) -> list[str]:
    """Without the columns that only repeat one that was taken."""

    def values(column: str) -> list[list[str]]:
        return [table.values(column) for table in tables]

    return [column for column in possible_columns(tables) if values(column) not in map(values, taken)]


def _accept_one_class(tables: Sequence[Table], asked: str | None) -> None:
    """Stops if a column was asked for, or if one could hold the classes."""
    if not tables or asked == FILE_NAME:
        return
    if asked == ONE_CLASS:
        notes.assume(f"The shapes are all one class, `{UNNAMED_OBJECT}`.")
        return
    paths = dict.fromkeys(table.path for table in tables)
    if asked:
        filled = dict.fromkeys(column for table in tables for column in table.columns if table.values(column))
        found = some((_with_examples(column, tables) for column in filled), 20) or "no field that is filled in"
        raise notes.stop("classes", f"No shape has a value in a field {asked!r}. The shapes have {found}.", *paths)
    possible = possible_columns(tables)
    if possible:
        choices = [f"--class-field {_quoted(column)} for {_examples(column, tables)}" for column in possible]
        choices.append(f"or, if all shapes are one class, --class-field {ONE_CLASS}")
        message = f"No field has a usual name for the class, such as `class`. Pass {'; '.join(choices)}."
        raise notes.stop("ambiguous", message, *paths)
    notes.assume(f"No field looks like a class, so the shapes are all one class, `{UNNAMED_OBJECT}`.")


def class_column(rows: Sequence[Row], wanted: Sequence[str] = USUAL) -> str | None:
    """The first of the `wanted` columns that any row fills in: `Label`, if `class` is empty everywhere."""
    candidates = _in_order_of(wanted, dict.fromkeys(column for row in rows for column in row))
    return next((column for column in candidates if any(class_name(row.get(column)) for row in rows)), None)


def _in_order_of(wanted: Sequence[str], columns: Collection[str]) -> Iterator[str]:
    """The columns that are a spelling of a wanted name."""
    for name in wanted:
        spellings = plain(name), plain(name[:_SHAPEFILE_NAME_LENGTH])
        yield from sorted((column for column in columns if plain(column) in spellings), key=name.__ne__)


def possible_columns(tables: Sequence[Table]) -> list[str]:
    """The columns that could hold classes, the likeliest first."""
    columns = dict.fromkeys(column for table in tables for column in table.columns)
    possible = [column for column in columns if could_be_classes(column, [table.values(column) for table in tables])]
    return sorted(possible, key=lambda column: not _CLASS_WORD.search(plain(column)))


def could_be_classes(column: str, values_by_table: Sequence[Sequence[str]]) -> bool:
    """`type` with pool and court could, and so could `id` with 1, 1, 2, 2. `id` with 1, 2, 3 and `area` could not."""
    distinct = {value for values in values_by_table for value in values}
    if len(distinct) < 2 or all(_NO_CLASS_VALUE.fullmatch(value) or value == "0" for value in distinct):
        return False
    name = plain(column)
    if _CLASS_WORD.search(name):
        return True
    if _OTHER_FACT.search(name) or _are_measurements(distinct):
        return False
    # A file for each tile has one object in several files, so only repeats within a file count.
    once_each = sum(len(set(values)) for values in values_by_table)
    if once_each <= _MAX_DISTINCT_FRACTION * sum(map(len, values_by_table)):
        return True
    return len(distinct) <= _FEW_VALUES and not _IDENTIFIER.search(name) and not _are_numbered_names(distinct)


def _are_measurements(values: set[str]) -> bool:
    """Numbers, of which some have a fraction."""
    fractions = {value for value in values if whole_number(value) is None}
    return bool(fractions) and all(map(_NO_CLASS_VALUE.fullmatch, fractions))


def _are_numbered_names(values: set[str]) -> bool:
    """`plot 1` and `plot 2`, but not `1` and `2`."""
    patterns = {re.sub(r"\d+", "", value) for value in values}
    return len(patterns) == 1 and patterns != {""}


def _examples(column: str, tables: Sequence[Table]) -> str:
    return some(dict.fromkeys(value[:30] for table in tables for value in table.values(column)), 4)


def _with_examples(column: str, tables: Sequence[Table]) -> str:
    return f"{column} ({_examples(column, tables)})"


def _quoted(column: str) -> str:
    return column if re.fullmatch(r"[\w:.-]+", column) else f'"{column}"'
