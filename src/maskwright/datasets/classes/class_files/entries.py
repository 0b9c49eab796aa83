"""One entry of a class file, from named fields or from bare cells. A faulty one raises ValueError."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maskwright.datasets.text import SPREADSHEET_ERROR, WITH_EXPONENT, fold, tidy, whole_number
from maskwright.schema.classes import IGNORE_NAME

_IGNORE_WORDS = ("ignore", "__ignore__", "ignored")
_YES_WORDS = ("true", "yes", "y", "1", "x")
_VALUE_BOUND = 2**31 - 2
"""Mask values are int32, whose lowest values are kept as marks, such as that of NaN."""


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
    """From the fields that `columns.find_columns` names. An empty field counts as absent."""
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
