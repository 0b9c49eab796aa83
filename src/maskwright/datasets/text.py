"""Text, tables and JSON as people and their programs save them."""

import codecs
import csv
import io
import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.errors import FileError

MOST_JSON_BYTES = 2 << 30
MOST_TEXT_BYTES = 128 << 20
MOST_NESTING = 64

_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')


def decode(data: bytes, *, partial: bool = False) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8", "ignore" if partial else "strict")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")


def read_text(path: Path, limit: int = MOST_TEXT_BYTES) -> str:
    try:
        if path.stat().st_size > limit:
            raise FileError(path, f"is larger than the limit of {limit >> 20} MiB for this kind of file. Split it.")
        return decode(path.read_bytes())
    except OSError as error:
        raise FileError(path, f"cannot be opened ({error.strerror}). Check the path and its permissions.") from None


def parse_json(path: Path, text: str) -> Any:
    marks = np.frombuffer(_STRING.sub("", text).encode("ascii", "ignore"), np.uint8) | 32  # [ and ] become { and }
    brackets = marks[(marks == 123) | (marks == 125)]
    if len(brackets) and np.cumsum(124 - brackets.astype(np.int32)).max() > MOST_NESTING:
        raise FileError(path, f"nests deeper than the limit of {MOST_NESTING} levels. Export it again.")
    try:
        return json.loads(text)
    except ValueError as error:
        raise FileError(path, f"is not valid JSON ({error}). Mend it or export it again.") from None


def read_json(path: Path) -> Any:
    return parse_json(path, read_text(path, MOST_JSON_BYTES))


def parse_yaml(path: Path, text: str) -> Any:
    """Every scalar stays text, so that a class called `no` or `on` keeps its name."""
    import yaml

    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_NESTING:
                raise FileError(path, f"nests deeper than the limit of {MOST_NESTING} levels. Flatten it.")
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise FileError(path, f"is not valid YAML ({' '.join(str(error).split())}). Mend it.") from None


def tidy(cell: str) -> str:
    """Without odd spaces, and without the wrapping that keeps a spreadsheet from changing a cell."""
    cell = " ".join(cell.replace("\u200b", "").replace("\u2212", "-").split())
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def rows(path: Path, text: str) -> list[list[str]]:
    """The non-empty rows of a table, with whichever of the usual separators most of its lines have."""
    separator = None
    if declared := re.match(r'"?sep=(.)"?\n', text):
        separator, text = declared[1], text[declared.end() :]
    if separator is None:
        lines = [_STRING.sub("", line).strip(" ") for line in text.split("\n")[:200] if line.strip()]
        separator = max("\t;|,", key=lambda mark: sum(mark in line for line in lines))
        if 2 * sum(separator in line for line in lines) <= len(lines):
            separator = "\x1f"
    try:
        table = [
            [tidy(c) for c in row] for row in csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        ]
    except csv.Error as error:
        raise FileError(path, f"is not a readable table ({error}). Save it as CSV again.") from None
    return [row for row in table if any(row)]


def whole_number(text: object) -> int | None:
    """3 for `3`, `3.0`, `3,00`, `+03` and `'3`; None for anything else."""
    match = re.fullmatch(r"'?([+-]?\d{1,18})(?:[.,]0{1,2}|\.0{4,})?", tidy(str(text)))
    return int(match[1]) if match else None


def fold(text: str) -> str:
    """A name as it compares: the same for any case and any Unicode normal form."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()
