"""Text, tables, JSON, YAML and XML as people and their programs save them."""

import csv
import io
import json
import math
import re
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from charset_normalizer import CharsetMatch, from_bytes
from defusedxml import DTDForbidden, ElementTree

from maskwright.errors import FileError
from maskwright.support.console import say
from maskwright.support.files import unopened

MAX_TEXT_BYTES = 128 << 20
TABLE_SUFFIXES = (".csv", ".tsv")
TREE_SUFFIXES = (".json", ".yaml", ".yml")
ROWS_TO_FIND_A_HEADER = 12
"""Titles and remarks may stand above it."""
WITH_EXPONENT = re.compile(r"(?P<units>[+-]?\d)(?:[.,](?P<decimals>\d{1,30}))?[eE]\+(?P<exponent>\d\d)")
SPREADSHEET_ERROR = re.compile(r"#(N/A|N/D|NV|NAME\?|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR|BEZUG|WERT)!)(?!\w)")
"""What a formula that has failed leaves in its cell."""

_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f\u200b]")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_END_OF_FILE_MARKS = "\x1a\0"

_SEPARATORS = "\t;|,"
"""In order of preference: in `road;1,0` the comma is a decimal point."""
_NO_SEPARATOR = "\x1f"
_LINES_LOOKED_AT = 200
_QUOTED = re.compile(r'"[^"]*"')
_TOO_DEEP = "nests deeper than can be read. Flatten it or export it again."


def fold(text: str) -> str:
    """A name as it compares: the same for any case and any Unicode normal form."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def tidy(cell: str) -> str:
    """Without odd spaces, control codes, and the wrapping that keeps a spreadsheet from changing a cell: `="01"`."""
    cell = " ".join(_INVISIBLE.sub("", cell).replace("\u2212", "-").split())
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def whole_number(text: object) -> int | None:
    """3 for `3`, `3.0`, `3,00`, `+03`, `'3` and `3.00E+00`; None for anything else."""
    if isinstance(text, list | dict):  # Spelling out YAML's nested aliases could fill the memory.
        return None
    cell = tidy(str(text))
    match = re.fullmatch(r"'?([+-]?\d{1,18})(?:[.,]0{1,2}|\.0{4,})?", cell)
    return int(match[1]) if match else _whole_with_exponent(cell)


def _whole_with_exponent(cell: str) -> int | None:
    """Only if every digit is shown: `2.55E+02` is 255, but `1.02E+03` may have been 1,024."""
    match = WITH_EXPONENT.fullmatch(cell)
    if not match:
        return None
    decimals, exponent = match["decimals"] or "", int(match["exponent"])
    if exponent > len(decimals) or decimals[exponent:].strip("0"):
        return None
    return int(match["units"] + decimals[:exponent])


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The whole file, with plain line ends. Its encoding is printed if it had to be guessed."""
    match = _decode(read_within(path, limit))
    text = _plain(str(match or ""))
    if match is None or "\0" in text:
        raise FileError(path, "is not text in an encoding that is read. Save it as UTF-8.")
    if not _is_certain(match):
        _say_once(f"{path} is read as {match.encoding}, which is a guess. If names look wrong, save it as UTF-8.")
    return text


def read_start(path: Path, size: int) -> str:
    """The text in the first `size` bytes, to recognise a format by. Empty if there is none."""
    try:
        with path.open("rb") as stream:
            start, is_cut = stream.read(size), bool(stream.read(1))
    except OSError:
        return ""
    while is_cut and not start[-2:].isascii():  # It must not end inside a character, of up to four bytes.
        start = start[:-4]
    return _plain(str(_decode(start) or ""))


def is_unicode(path: Path) -> bool:
    return is_unicode_text(read_within(path, MAX_TEXT_BYTES))


def is_unicode_text(data: bytes) -> bool:
    return _is_certain(_decode(data))


def read_within(path: Path, limit: int) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise FileError(path, f"is larger than the limit of {limit >> 20} MiB for this kind of file. Split it.")
        return path.read_bytes()
    except OSError as error:
        raise unopened(path, error) from None


def _decode(data: bytes) -> CharsetMatch | None:
    """Only one character is rated, so valid UTF-8 always wins. Rated whole, one short list in eight lost to a code page."""
    return from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, steps=1, chunk_size=1).best()


def _is_certain(match: CharsetMatch | None) -> bool:
    """Whether the text is UTF-8, or has a byte order mark. Any other encoding is a guess."""
    return match is not None and (match.bom or match.encoding in ("ascii", "utf_8"))


@lru_cache
def _say_once(text: str) -> None:
    say(text)


def _plain(text: str) -> str:
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip(_END_OF_FILE_MARKS)


def parse_tree(path: Path, text: str) -> Any:
    """JSON or YAML, by the file's suffix."""
    return parse_json(path, text) if path.suffix.lower() == ".json" else parse_yaml(path, text)


def parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise FileError(path, _TOO_DEEP) from None
    except ValueError as error:
        raise FileError(path, f"is not valid JSON ({error}). Fix it or export it again.") from None


def parse_yaml(path: Path, text: str) -> Any:
    """Every scalar stays text, so that a class called `no` or `on` keeps its name."""
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except RecursionError:
        raise FileError(path, _TOO_DEEP) from None
    except yaml.YAMLError as error:
        raise FileError(path, f"is not valid YAML ({' '.join(str(error).split())}). Fix it.") from None


def parse_xml(path: Path, text: str) -> Element:
    try:
        return ElementTree.fromstring(text, forbid_dtd=True)
    except DTDForbidden:
        raise FileError(path, "has a DOCTYPE, which is not read. Export it again.") from None
    except ElementTree.ParseError as error:
        raise FileError(path, f"is not valid XML ({error}). Export it again.") from None


def parse_table(path: Path, text: str) -> list[list[str]]:
    """The rows that are not empty, as tidy cells. A first line such as Excel's `sep=;` declares the separator."""
    declared = re.match(r'"?sep=(.)"?\n', text)
    if declared:
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _separator_of(text)
    try:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [[tidy(cell) for cell in row] for row in reader]
    except csv.Error as error:
        raise FileError(path, f"is not a readable table ({error}). Save it as CSV again.") from None
    return [row for row in rows if any(row)]


def _separator_of(text: str) -> str:
    """The mark that is on the most lines, and on over half: one `person, rider` among names makes no second column."""
    lines = [_QUOTED.sub("", line) for line in text.split("\n")[:_LINES_LOOKED_AT] if line.strip()]
    lines_with = {mark: sum(mark in line for line in lines) for mark in _SEPARATORS}
    commonest = max(_SEPARATORS, key=lines_with.__getitem__)
    return commonest if lines_with[commonest] > len(lines) / 2 else _NO_SEPARATOR
