"""Class files in all their forms: lists, tables, JSON and YAML."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maskwright.data.infer import path_words
from maskwright.data.text import (
    ROWS_TO_FIND_A_HEADER,
    SPREADSHEET_ERROR,
    TABLE_SUFFIXES,
    TREE_SUFFIXES,
    WITH_EXPONENT,
    fold,
    parse_table,
    parse_tree,
    read_text,
    tidy,
    whole_number,
)
from maskwright.errors import FileError
from maskwright.schema.classes import IGNORE_NAME, MAX_CLASSES

_TITLES = {
    "name": "name classname labelname names title class label category classes description",
    "value": (
        "value pixelvalue maskvalue greylevel graylevel greyvalue grayvalue classvalue labelvalue "
        "id classid labelid categoryid index classindex idx code pixel grey gray from number"
    ),
    "color": "color colour hex hexcolor hexcode rgb colorcode colourcode rgbvalues",
    "red": "r red",
    "green": "g green",
    "blue": "b blue",
    "to": "to new newvalue newid mapto mergeinto",
    "ignore": "ignore ignored",
}
"""For each field, in order of preference."""
_NUMBER_ENDINGS = ("id", "index", "idx", "value")
_TITLES_OF_NAME_OR_NUMBER = ("class", "label", "category")
_IGNORE_WORDS = ("ignore", "__ignore__", "ignored")
_YES_WORDS = ("true", "yes", "y", "1", "x")
_VALUE_BOUND = 2**31 - 2
"""Mask values are int32, whose lowest values are kept as marks, such as that of NaN."""
_COMMENT = re.compile(r'\s*"?#(?![0-9a-fA-F]{6}\b)')
_HEADING = re.compile(r"\A\s*((class|label)[ _]?names?|names?|classes|labels|[\w ]+:) *\n", re.IGNORECASE)
_COLOR_IN_BRACKETS = re.compile(r"[(\[] *(\d+)[, ]+(\d+)[, ]+(\d+) *[)\]]")
_LINES_OF_PROGRAMS = (
    re.compile(r"(?P<name>[^:]+):(?P<color>\d+,\d+,\d+):[^:]*:[^:]*"),
    re.compile(r'(?P<value>\d+) (?P<color>\d+ \d+ \d+) [\d.,]+ [01] [01] ["“]?(?P<name>.*?)["”]?'),
    re.compile(r"(?P<value>\d+) (?P<name>\S+) (?P<color>\d+ \d+ \d+) \d+"),
)
"""CVAT's `road:128,64,128::`, ITK-SNAP's `1 255 0 0 1 1 1 "liver"`, and FreeSurfer's and Slicer's `1 liver 255 0 0 0`."""
_BETWEEN_CELLS = re.compile(r"\s*(?:->|[:=,;|])\s*|\s+-\s+|\s+")
Row = list[str]
_KEYS_OF_CLASSES = ("classes", "names", "labels", "categories", "id2label", "class_names", "label_names", "label2id")
"""In order of preference."""
_MAX_WRAPPINGS = 3
MAX_CLASS_FILE_BYTES = 4 << 20
_MAX_ENTRIES = 4 * MAX_CLASSES
"""More than there may be classes, because entries can be merged or ignored."""
_MAX_SIDE_FILES = 64
_USUAL_STEM = re.compile(
    r"_?(class|label)(e?s)?[ _-]?(names?|dict(_seg)?|map(ping)?|colou?rs?|list|info|ids?|index|desc\w*)?|_darknet|obj|"
    r"categories|codes|config|colou?r[ _-]?map|palette|legend|id2label|objectinfo\d*|data(set)?|meta|"
    r"(\w+_)?class(es)?_to_\w*(colou?r|id|idx|index)s?|(itk.?)?snap.?label.*"
)
_SUFFIXES_WITH_ANY_STEM = (".yaml", ".yml", ".ctbl")
_SUFFIXES_WITH_A_USUAL_STEM = (".txt", ".csv", ".tsv", ".json", ".names", ".labels", ".label")


def find_columns(header: list[str]) -> dict[str, int]:
    """The place of each field that the header has. In `id,name,Mask value (8 bit)`, the value is the last.

    Without a column `value` there may be a column `number`, which gives the value only where it holds a number.
    """
    titles = [re.sub(r"\(.*\)|[\W_]", "", fold(cell)) for cell in header]
    columns = {}
    for field, known in _TITLES.items():
        places = [titles.index(title) for title in known.split() if title in titles]
        if places:
            columns[field] = places[0]
    if "value" not in columns:
        place = _number_column(titles, taken=set(columns.values()))
        if place is not None:
            columns["number"] = place
    return columns


def _number_column(titles: list[str], taken: set[int]) -> int | None:
    """The only title that ends like a number's, as in `name,trainId`; else the spare one, as in `class,name`."""
    numbered = [place for place, title in enumerate(titles) if title.endswith(_NUMBER_ENDINGS) and place not in taken]
    if len(numbered) == 1:
        return numbered[0]
    spare = (titles.index(title) for title in _TITLES_OF_NAME_OR_NUMBER if title in titles)
    return next((place for place in spare if place not in taken), None)


@dataclass(frozen=True)
class Entry:
    """One line of a class file. With neither `value` nor `color`, its place in the file stands for its value."""

    name: str | None = None
    value: int | None = None
    color: int | None = None
    to: int | str | None = None
    ignore: bool = False

    @property
    def has_key(self) -> bool:
        """Whether the entry itself says which pixels it is about."""
        return self.value is not None or self.color is not None


def without_ignore_line(entries: list[Entry]) -> list[Entry]:
    """LabelMe's lists start with `__ignore__`, which has the number -1 and so takes no place."""
    return entries[1:] if entries[0].name == IGNORE_NAME and entries[0].value is None else entries


def parse_color(value: Any) -> int | None:
    """0x804080 for `#804080`, `0x804080`, `128 64 128`, `rgb(128, 64, 128)` and [128, 64, 128]; else None."""
    if isinstance(value, list):
        return _color_of_channels(value)
    if not isinstance(value, str):
        return None
    text = tidy(value).lower()
    hexadecimal = re.fullmatch(r"(?:#|0x)([0-9a-f]{6})(?:ff)?", text)
    if hexadecimal:
        return int(hexadecimal[1], 16)
    without_brackets = re.sub(r"^(rgb)?[\[(]|[\])]$", "", text).strip()
    return _color_of_channels(re.split(r"[ ,;]+", without_brackets))


def _color_of_channels(channels: list[Any]) -> int | None:
    if len(channels) != 3:
        return None
    color = 0
    for level in map(whole_number, channels):
        if level is None or not 0 <= level <= 255:
            return None
        color = color * 256 + level
    return color


def is_key(cell: str) -> bool:
    """Whether a cell is something that a mask holds: `3` and `#804080` are, and `road` is not."""
    return whole_number(cell) is not None or parse_color(cell) is not None


def is_nested(value: Any) -> bool:
    return isinstance(value, list | Mapping)


def entry_of_fields(fields: Mapping[str, Any]) -> Entry:
    """From the fields that `find_columns` names. An empty field counts as absent."""
    fields = {field: content for field, content in fields.items() if content not in (None, "")}
    if any(is_nested(fields.get(field)) for field in ("name", "to", "ignore", "number")):
        raise ValueError("an entry is a list where a name or number belongs")
    for field in ("name", "value", "number", "color", "to"):
        if isinstance(fields.get(field), str):
            _refuse_spoiled_cell(fields[field])
    name = tidy(str(fields["name"])) if "name" in fields else None
    value, color = _value_and_color(fields, name or "an entry")
    if name is None and value is None and color is None:
        raise ValueError("an entry has no name, value or colour")
    if says_ignore(fields):
        return Entry(name, value, color, ignore=True)
    return Entry(name, value, color, to=_target(fields))


def _refuse_spoiled_cell(cell: str) -> None:
    """What a spreadsheet has put in place of a name or a number. A row without a header has its cells joined."""
    error = SPREADSHEET_ERROR.search(cell)
    if error:
        raise ValueError(f"{error[0]} is a spreadsheet's error; type the name or value in its place")
    for word in cell.split():
        if WITH_EXPONENT.fullmatch(word) and whole_number(word) is None:
            raise ValueError(f"{word} is rounded or no whole number; format the column as plain numbers")


def says_ignore(fields: Mapping[str, Any]) -> bool:
    """A class that is called `__ignore__`, is moved to `ignore`, or has `yes` in the column `ignore`."""
    name, to = (fold(tidy(str(fields.get(field, "")))) for field in ("name", "to"))
    return name in _IGNORE_WORDS or to in _IGNORE_WORDS or fold(str(fields.get("ignore"))) in _YES_WORDS


def _target(fields: Mapping[str, Any]) -> int | str | None:
    if "to" not in fields:
        return None
    target = tidy(str(fields["to"]))
    number = whole_number(target)
    return target if number is None else number


def _value_and_color(fields: Mapping[str, Any], name: str) -> tuple[int | None, int | None]:
    """A `value` may be a colour. A colour that cannot be read is no fault where a value says which pixels are meant."""
    written_color = _written_color(fields)
    color = parse_color(written_color)
    if "value" in fields:
        value_as_color = parse_color(fields["value"])
        if value_as_color is not None:
            return None, value_as_color
        value = whole_number(fields["value"])
        if value is None or abs(value) >= _VALUE_BOUND:
            raise ValueError(f"the value of {name} is neither a whole number nor a colour")
        return value, color
    value = whole_number(fields.get("number"))
    if written_color is not None and color is None and value is None:
        raise ValueError(f"the colour of {name} is not #rrggbb or three numbers to 255")
    return value, color


def _written_color(fields: Mapping[str, Any]) -> Any:
    if "red" in fields:
        return [fields.get(channel) for channel in ("red", "green", "blue")]
    color = fields.get("color")
    if isinstance(color, str) and re.fullmatch(r"[0-9a-fA-F]{6}", color):
        return f"#{color}"  # Only in a column of colours is `804080` no number.
    return color


def entry_of_cells(cells: list[str]) -> Entry:
    """A row without a header, in any order: `3,road`, `road,128,64,128`, `3,road,#804080`, or the move `3,1`."""
    cells = [cell for cell in cells if cell]
    words = [cell for cell in cells if not is_key(cell)]
    numbers = [cell for cell in cells if whole_number(cell) is not None]
    colors = [cell for cell in cells if parse_color(cell) is not None]
    fields: dict[str, Any] = {"name": " ".join(words)}
    if colors:
        fields["color"] = colors[0]
    elif len(numbers) in (3, 4):
        fields["color"] = numbers[-3:]
        numbers = numbers[:-3]
    if len(numbers) == 1:
        fields["value"] = numbers[0]
    elif len(numbers) == 2 and not words:
        fields["value"], fields["to"] = numbers
    elif numbers:
        raise ValueError(f"the numbers in {' '.join(cells)!r} need a header row, such as value,name,to")
    return entry_of_fields(fields)


def entries_of_text(path: Path, text: str) -> list[Entry]:
    """By the first form that fits: a program's own lines, a table with a header, keyed lines, names, or bare rows."""
    suffix = path.suffix.lower()
    text = without_remarks(text)
    if suffix == ".txt":
        text = _COLOR_IN_BRACKETS.sub(r"\1 \2 \3", text)  # The commas of `soil (0, 0, 0)` separate no columns.
    lines = [tidy(line) for line in text.split("\n") if line.strip()]

    for pattern in _LINES_OF_PROGRAMS:
        if all(matches := [pattern.fullmatch(line.replace('"Clear Label"', "background")) for line in lines]):
            return [entry_of_fields(match.groupdict()) for match in matches if match]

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


def has_key_of_classes(text: str) -> bool:
    """Followed by a list or a mapping. This is for a file that does not parse."""
    return bool(re.search(rf"\b({'|'.join(_KEYS_OF_CLASSES)})\b\W?[ :]*[\[{{\n]", text, re.IGNORECASE))


def entries_of_tree(tree: Any) -> list[Entry]:
    classes = unwrap(tree)
    if isinstance(classes, Mapping):
        return [_entry_of_member(key, content) for key, content in classes.items()]
    if isinstance(classes, list):
        return [_entry_of_item(item) for item in classes]
    raise ValueError("it contains neither a list nor a mapping")


def unwrap(tree: Any) -> Any:
    """The part of a file that lists the classes: `[road, tree]` in `{nc: 2, names: [road, tree]}`."""
    for _ in range(_MAX_WRAPPINGS):
        if not isinstance(tree, Mapping):
            break
        parts = {fold(str(key)): content for key, content in tree.items() if is_nested(content)}
        keys = [key for key in _KEYS_OF_CLASSES if key in parts]
        if not keys:
            break
        tree = parts[keys[0]]
    return tree


def _entry_of_member(key: Any, content: Any) -> Entry:
    """`road: {id: 3}`, or `road: 3`."""
    if isinstance(content, Mapping):
        return entry_of_fields({_field_by_form(key): key} | _fields_of_record(content))
    return entry_of_pair(key, content)


def _entry_of_item(item: Any) -> Entry:
    """`road`, `[3, road]`, `{road: 3}` or `{id: 3, name: road}`."""
    if isinstance(item, list):
        return entry_of_cells([str(cell) for cell in item if not is_nested(cell)])
    if not isinstance(item, Mapping):
        return entry_of_fields({"name": item})
    fields = _fields_of_record(item)
    if len(item) == 1 and not fields:
        [(key, content)] = item.items()
        return entry_of_pair(key, content)
    return entry_of_fields(fields)


def entry_of_pair(key: Any, content: Any) -> Entry:
    """`3: road` and `road: 3` name a value. Two of a kind, as in `3: 1` or `bus: vehicle`, are a move."""
    if content in (None, ""):
        raise ValueError(f"{key!r} has no value (in YAML, put a colour in quotes)")
    key_field, content_field = _field_by_form(key), _field_by_form(content)
    if key_field == content_field:
        content_field = "to"
    return entry_of_fields({key_field: key, content_field: content})


def _field_by_form(cell: Any) -> str:
    if parse_color(cell) is not None:
        return "color"
    if is_nested(cell):
        raise ValueError("an entry is a list where a name, number or colour belongs")
    return "name" if whole_number(cell) is None else "value"


def _fields_of_record(record: Mapping[Any, Any]) -> dict[str, Any]:
    contents = list(record.values())
    columns = find_columns([str(key) for key in record])
    return {field: contents[place] for field, place in columns.items()}


def side_files(files: list[Path], root: Path) -> list[Path]:
    """The files whose names say that they list classes, nearest to the root first."""
    found = filter(may_list_classes, files)
    return sorted(found, key=lambda path: len(path_words.folders(path, root)))[:_MAX_SIDE_FILES]


def may_list_classes(path: Path) -> bool:
    """`classes.txt` and `class_dict.csv` may, and so may any YAML file: YOLO's is named after its data set."""
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES_WITH_ANY_STEM:
        return True
    return suffix in _SUFFIXES_WITH_A_USUAL_STEM and _USUAL_STEM.fullmatch(fold(path.stem)) is not None


def read_class_file(path: Path) -> list[Entry]:
    """One or more entries in the file's order. Either all of them have a value or colour, or none has."""
    text = read_text(path, MAX_CLASS_FILE_BYTES)
    try:
        if path.suffix.lower() in TREE_SUFFIXES:
            entries = entries_of_tree(parse_tree(path, text))
        else:
            entries = entries_of_text(path, text)
        _check(entries)
    except ValueError as error:
        raise FileError(path, f"is not a usable list of classes: {error}. docs/data.md shows the forms.") from None
    entries = _with_void_targets_ignored(entries)
    if entries[0].has_key:
        return list(dict.fromkeys(entries))
    return entries  # A repeated name keeps its place, because the places are the values.


def is_void_target(target: int, targets: Collection[int]) -> bool:
    """Whether a move to `target` means "no label": -1 always, and 255 beside small numbers, as in 0, 1, 255.

    Among 0, 255 or 0, 128, 255 it is a grey level, and so a class.
    """
    if target != 255:
        return target < 0
    others = [other for other in targets if other != 255]
    return len(others) >= 2 and max(others) < 128


def _with_void_targets_ignored(entries: list[Entry]) -> list[Entry]:
    targets = {entry.to for entry in entries if isinstance(entry.to, int)}
    void = {target for target in targets if is_void_target(target, targets)}
    return [replace(entry, to=None, ignore=True) if entry.to in void else entry for entry in entries]


def _check(entries: list[Entry]) -> None:
    if not entries:
        raise ValueError("it names no class")
    if len(entries) > _MAX_ENTRIES:
        raise ValueError(f"it has {len(entries):,} entries, and the limit is {_MAX_ENTRIES:,}")
    without_key = [entry for entry in entries if not entry.has_key]
    if 0 < len(without_key) < len(entries):
        raise ValueError(f"{without_key[0].name!r} has no value or colour, although other entries do")
    by_value: dict[int, Entry] = {}
    for entry in entries:
        if entry.value is None:
            continue
        first = by_value.setdefault(entry.value, entry)
        if first != entry:
            raise ValueError(
                f"the value {entry.value} is both {first.name or first.to!r} and {entry.name or entry.to!r}"
            )
