"""Lists of classes, in the forms that tools and people write."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold, parse_json, parse_table, parse_yaml, read_text, tidy, whole_number
from maskwright.errors import FileError
from maskwright.schema.classes import MOST_CLASSES

_MOST_BYTES = 4 << 20
_COLUMNS = {
    "name": "name classname labelname names title class label category classes description",
    "value": "value pixelvalue maskvalue greylevel graylevel greyvalue grayvalue classvalue labelvalue id classid labelid categoryid index classindex idx code pixel "
    "grey gray from number",
    "color": "color colour hex hexcolor hexcode rgb colorcode colourcode rgbvalues",
    "red": "r red",
    "green": "g green",
    "blue": "b blue",
    "to": "to new newvalue newid mapto mergeinto",
    "ignore": "ignore ignored",
}
_LISTS = ("classes", "names", "labels", "categories", "id2label", "class_names", "label2id")
_SIDE_NAME = re.compile(
    r"_?(class|label)(e?s)?[ _-]?(names?|dict(_seg)?|map(ping)?|colou?rs?|list|info|ids?|index)?|_darknet|obj|"
    r"categories|codes|config|colou?r[ _-]?map|palette|legend|id2label|objectinfo\d*|data(set)?|meta"
)
_IGNORED = ("ignore", "__ignore__", "ignored")
_YES = ("true", "yes", "y", "1", "x")


@dataclass(frozen=True)
class Entry:
    """One line of a class file. With neither `value` nor `color`, its place in the file stands for its value."""

    name: str | None = None
    value: int | None = None
    color: int | None = None
    to: int | str | None = None
    ignore: bool = False


def side_files(files: list[Path], root: Path) -> list[Path]:
    """The files whose names say that they list classes, nearest to the root first."""
    kinds = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".names", ".labels")
    found = (
        path
        for path in files
        if path.suffix.lower() in kinds and (_SIDE_NAME.fullmatch(fold(path.stem)) or path.suffix.lower() in kinds[4:6])
    )
    return sorted(found, key=lambda path: len(path_words.folders(path, root)))[:64]


def parse_color(value: Any) -> int | None:
    if isinstance(value, str):
        if match := re.fullmatch(r"(?:#|0x)([0-9a-f]{6})(?:ff)?", tidy(value).lower()):
            return int(match[1], 16)
        value = re.split(r"[ ,;]+", re.sub(r"^(rgb)?[\[(]|[\])]$", "", tidy(value).lower()).strip())
    parts = [whole_number(part) for part in value] if isinstance(value, list) and len(value) == 3 else [None]
    if any(part is None or not 0 <= part <= 255 for part in parts):
        return None
    return int.from_bytes(bytes(parts))  # type: ignore[arg-type]


def read_class_file(path: Path) -> list[Entry]:
    text = read_text(path, _MOST_BYTES)
    suffix = path.suffix.lower()
    try:
        if suffix in (".json", ".yaml", ".yml"):
            entries = list(_from_tree((parse_json if suffix == ".json" else parse_yaml)(path, text)))
        else:
            entries = _from_text(path, text)
        _check(entries)
        moves = {entry.to for entry in entries if isinstance(entry.to, int)}
        void = {to for to in moves if to < 0} | (
            {255} if len(moves) > 2 and max(moves) == 255 > 2 * sorted(moves)[-2] else set()
        )
        entries = [replace(entry, to=None, ignore=True) if entry.to in void else entry for entry in entries]
    except ValueError as error:
        raise FileError(path, f"is not a usable list of classes: {error}. docs/data.md shows the forms.") from None
    return list(dict.fromkeys(entries)) if entries[0].value is not None or entries[0].color is not None else entries


def _check(entries: list[Entry]) -> None:
    if not entries:
        raise ValueError("it names no class")
    if len(entries) > 4 * MOST_CLASSES:
        raise ValueError(f"it has {len(entries):,} entries, and the limit is {4 * MOST_CLASSES:,}")
    keyed = [entry for entry in entries if entry.value is not None or entry.color is not None]
    if keyed and (loose := [entry for entry in entries if entry not in keyed]):
        raise ValueError(f"{loose[0].name!r} has no value or colour, although other entries do")
    seen: dict[object, Entry] = {}
    for entry in keyed:
        if entry.value is not None and (other := seen.setdefault(entry.value, entry)) != entry:
            raise ValueError(
                f"the value {entry.value} is both {other.name or other.to!r} and {entry.name or entry.to!r}"
            )


def _from_tree(tree: Any, depth: int = 0) -> Iterator[Entry]:
    if isinstance(tree, Mapping):
        lists = {fold(str(key)): value for key, value in tree.items() if isinstance(value, list | Mapping)}
        if depth < 3 and (key := next((name for name in _LISTS if name in lists), None)):
            yield from _from_tree(lists[key], depth + 1)
            return
        for key, value in tree.items():
            yield (
                _from_fields({**_meaning(key), **_fields(value)})
                if isinstance(value, Mapping)
                else _from_pair(key, value)
            )
    elif isinstance(tree, list):
        for item in tree:
            if isinstance(item, list):
                yield _from_cells([str(cell) for cell in item if not isinstance(cell, list | Mapping)])
            elif isinstance(item, Mapping) and len(item) == 1 and not _fields(item):
                yield _from_pair(*next(iter(item.items())))
            else:
                yield _from_fields(_fields(item) if isinstance(item, Mapping) else {"name": item})
    else:
        raise ValueError("it holds neither a list nor a mapping")


def _meaning(cell: Any) -> dict[str, Any]:
    """What a cell is, from its form alone."""
    if parse_color(cell) is not None:
        return {"color": cell}
    if isinstance(cell, list | Mapping):
        raise ValueError("an entry is a list where a name, number or colour belongs")
    return {"name": cell} if whole_number(cell) is None else {"value": cell}


def _from_pair(key: Any, value: Any) -> Entry:
    if value in (None, ""):
        raise ValueError(f"{key!r} has no value (in YAML, put a colour in quotes)")
    first, second = _meaning(key), _meaning(value)
    return _from_fields({**first, "to": value} if first.keys() == second.keys() else first | second)


def _column_names(header: list[str]) -> dict[str, int]:
    plain = [re.sub(r"\(.*\)|[\W_]", "", fold(cell)) for cell in header]
    found = {
        field: next((plain.index(w) for w in words.split() if w in plain), None) for field, words in _COLUMNS.items()
    }
    columns = {field: place for field, place in found.items() if place is not None}
    ends_like = [
        at
        for at, word in enumerate(plain)
        if word.endswith(("id", "index", "idx", "value")) and at not in columns.values()
    ]
    if "value" not in columns and len(ends_like) == 1:
        columns["number"] = ends_like[0]
    elif "value" not in columns:  # `class,name` and `label,name`: the first holds the number.
        spare = [
            plain.index(w) for w in ("class", "label", "category") if w in plain and plain.index(w) != found["name"]
        ]
        columns |= {"number": spare[0]} if spare else {}
    return columns


def _fields(item: Mapping[Any, Any]) -> dict[str, Any]:
    values = list(item.values())
    return {field: values[place] for field, place in _column_names([str(key) for key in item]).items()}


def _from_fields(fields: Mapping[str, Any]) -> Entry:
    fields = {key: value for key, value in fields.items() if value not in (None, "")}
    if any(isinstance(fields.get(key), list | Mapping) for key in ("name", "to", "ignore", "number")):
        raise ValueError("an entry is a list where a name or number belongs")
    name = tidy(str(fields["name"])) if "name" in fields else None
    raw_color = [fields.get(part) for part in ("red", "green", "blue")] if "red" in fields else fields.get("color")
    if isinstance(raw_color, str) and re.fullmatch(r"[0-9a-fA-F]{6}", raw_color):
        raw_color = f"#{raw_color}"
    color, value = parse_color(raw_color), None
    if "value" in fields and parse_color(fields["value"]) is not None:
        color = parse_color(fields["value"])
    elif "value" in fields:
        value = None if isinstance(fields["value"], list | Mapping) else whole_number(fields["value"])
        if value is None or abs(value) >= 2**31 - 2:
            raise ValueError(f"the value of {name or 'an entry'} is neither a whole number nor a colour")
    elif "number" in fields:
        value = whole_number(fields["number"])
    if raw_color is not None and color is None and value is None:
        raise ValueError(f"the colour of {name or 'an entry'} is not #rrggbb or three numbers to 255")
    if name is None and value is None and color is None:
        raise ValueError("an entry has no name, value or colour")
    to = tidy(str(fields["to"])) if "to" in fields else None
    ignore = fold(name or "") in _IGNORED or fold(to or "") in _IGNORED or fold(str(fields.get("ignore"))) in _YES
    return Entry(name, value, color, None if ignore else to if whole_number(to) is None else whole_number(to), ignore)


def _from_cells(cells: list[str]) -> Entry:
    """A row without a header: a name, with a value, a colour or both, in any order."""
    cells = [cell for cell in cells if cell]
    numbers = [cell for cell in cells if whole_number(cell) is not None]
    colors = [cell for cell in cells if parse_color(cell) is not None]
    text = [cell for cell in cells if cell not in numbers and cell not in colors]
    fields: dict[str, Any] = {"name": " ".join(text), "color": colors[0] if colors else None}
    if len(numbers) in (3, 4) and not colors:
        fields["color"], numbers = numbers[-3:], numbers[:-3]
    if len(numbers) > 2 or (len(numbers) == 2 and text):
        raise ValueError(f"the numbers in {' '.join(cells)!r} need a header row, such as value,name,to")
    return _from_fields(fields | dict(zip(("value", "to"), numbers, strict=False)))


def _from_text(path: Path, text: str) -> list[Entry]:
    text = "\n".join(line for line in text.split("\n") if not re.match(r'\s*"?#(?![0-9a-fA-F]{6}\b)', line))
    text = re.sub(r"\A\s*((class|label)[ _]?names?|names?|classes|labels|[\w ]+:) *\n", "", text, flags=re.IGNORECASE)
    if path.suffix.lower() == ".txt":  # `soil (0, 0, 0)`
        text = re.sub(r"[(\[] *(\d+)[, ]+(\d+)[, ]+(\d+) *[)\]]", r"\1 \2 \3", text)
    lines = [tidy(line) for line in text.split("\n") if line.strip()]
    cvat = [re.fullmatch(r"([^:]+):(\d+,\d+,\d+):[^:]*:[^:]*", line) for line in lines]
    if all(cvat):
        return [_from_fields({"name": match[1], "color": match[2]}) for match in cvat if match]
    table = parse_table(path, text)
    for start, row in enumerate(table[:12]):
        columns = _column_names(row)
        filled = sum(map(bool, row))
        is_header = not any(whole_number(cell) is not None or parse_color(cell) is not None for cell in row)
        alone = filled == 1 and path.suffix.lower() != ".txt" and all(sum(map(bool, r)) == 1 for r in table)
        if columns and is_header and (filled > 1 or alone):
            body = [cells for cells in table[start + 1 :] if cells != row]
            if filled > 1 and len(columns) == 1:
                table = body
                break
            if wide := next((cells for cells in body if any(cells[len(row) :])), None):
                raise ValueError(f"the row {','.join(wide)!r} has more cells than the header")
            return [_from_fields({k: cells[at] for k, at in columns.items() if at < len(cells)}) for cells in body]
    if all(len(row) == 1 for row in table) or path.suffix.lower() not in (".csv", ".tsv"):
        split = [_split_line(line) for line in lines]
        if all(len(cells) > 1 for cells in split) and _are_numbered(split):
            table = split
        elif all(len(row) == 1 for row in table):
            return [_from_fields({"name": row[0]}) for row in table]
    if len(table) == 1 and all(whole_number(cell) is None for cell in table[0]):
        return [_from_fields({"name": cell}) for cell in table[0] if cell]
    entries = [_from_cells(row) for row in table]
    keyed = [entry.value is not None or entry.color is not None for entry in entries]
    if not any(keyed):
        raise ValueError("its rows have several cells, but no value or colour; add a header row such as value,name")
    return entries[keyed.index(True) :]  # Titles, or a header in words that are not known here.


def _split_line(line: str) -> list[str]:
    """`3 road`, `3: road`, `road = 3`, `3 -> 1` or `128 64 128 road`. Numbers inside a name stay in it."""
    cells = [cell for cell in re.split(r"\s*(?:->|[:=,;|])\s*|\s+-\s+|\s+", line) if cell]
    is_key = [whole_number(cell) is not None or parse_color(cell) is not None for cell in cells]
    if all(is_key):
        return cells
    first, last = is_key.index(False), len(cells) - is_key[::-1].index(False)
    if first and len(cells) - last < 3 and parse_color(cells[-1]) is None:
        last = len(cells)
    return [*cells[:first], " ".join(cells[first:last]), *cells[last:]]


def _are_numbered(lines: list[list[str]]) -> bool:
    """False for names that only end in a number, such as `zone 1` and `zone 2`."""
    return whole_number(lines[0][0]) is not None or len({cells[0] for cells in lines}) > 1
