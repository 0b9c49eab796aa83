"""Class files in JSON and YAML."""

import re
from collections.abc import Mapping
from typing import Any

from maskwright.datasets.classes.class_files.columns import find_columns
from maskwright.datasets.classes.class_files.entries import (
    Entry,
    entry_of_cells,
    entry_of_fields,
    is_nested,
    parse_color,
)
from maskwright.datasets.text import fold, whole_number

_KEYS_OF_CLASSES = ("classes", "names", "labels", "categories", "id2label", "class_names", "label_names", "label2id")
"""In order of preference."""
_MOST_WRAPPINGS = 3


def has_key_of_classes(text: str) -> bool:
    """Followed by a list or a mapping. This is for a file that does not parse."""
    return bool(re.search(rf"\b({'|'.join(_KEYS_OF_CLASSES)})\b\W?[ :]*[\[{{\n]", text, re.IGNORECASE))


def entries_of_tree(tree: Any) -> list[Entry]:
    classes = unwrap(tree)
    if isinstance(classes, Mapping):
        return [_entry_of_member(key, content) for key, content in classes.items()]
    if isinstance(classes, list):
        return [_entry_of_item(item) for item in classes]
    raise ValueError("it holds neither a list nor a mapping")


def unwrap(tree: Any) -> Any:
    """The part of a file that lists the classes: `[road, tree]` in `{nc: 2, names: [road, tree]}`."""
    for _ in range(_MOST_WRAPPINGS):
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
