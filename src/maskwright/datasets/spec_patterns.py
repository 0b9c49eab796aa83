"""Patterns of paths in a spec.

`{word}` and `*` stand for any part of one file's or folder's name, and the same `{word}` for the same text. `{{`, `}}`
and `{*}` are those characters themselves.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path

from maskwright.datasets.layout.listing import is_litter
from maskwright.errors import FileError

Fields = dict[str, str]
"""What each `{word}` stands for."""
CLASS = "class"
"""The field that names the class of a label file."""
_TOKEN = re.compile(r"(\{\{|\}\}|\{\*\}|\{[^\W\d]\w*\}|\*)")
_ESCAPES = {"{": "{{", "}": "}}", "*": "{*}"}
_ESCAPED = {escaped: character for character, escaped in _ESCAPES.items()}


def escape(text: str) -> str:
    return text.translate(str.maketrans(_ESCAPES))


def fields_in(pattern: str) -> set[str]:
    """The words of its fields, and `*` if it has that."""
    return {token.strip("{}") for token in _TOKEN.findall(pattern) if token not in _ESCAPED}


def fill(pattern: str, fields: Fields) -> str:
    """The pattern with these fields settled."""
    return _TOKEN.sub(lambda token: escape(fields[token[0][1:-1]]) if token[0][1:-1] in fields else token[0], pattern)


def literal(pattern: str) -> str:
    return _TOKEN.sub(lambda token: _ESCAPED.get(token[0], token[0]), pattern)


def matching(pattern: str, names: Sequence[str]) -> Iterator[tuple[str, Fields]]:
    """Among sorted names. Where a name fits in several ways, the earlier fields take as much as they can."""
    parts, start, seen = [], None, set()
    pieces = _TOKEN.split(pattern)
    for place, piece in enumerate(pieces):
        if place % 2 == 0 or piece in _ESCAPED:
            parts.append(re.escape(_ESCAPED[piece] if place % 2 else piece))
            continue
        start = literal("".join(pieces[:place])) if start is None else start
        word = piece.strip("{}")
        parts.append("[^/]*" if piece == "*" else f"(?P={word})" if word in seen else f"(?P<{word}>[^/]+)")
        seen.add(word)
    start = literal(pattern) if start is None else start
    expression = re.compile("".join(parts))
    for index in range(bisect_left(names, start), len(names)):
        if not names[index].startswith(start):
            return
        if match := expression.fullmatch(names[index]):
            yield names[index], match.groupdict()


class Folders:
    """Finds the paths that fit a pattern, and lists each folder once. Hidden and system files fit no field."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names: dict[Path, list[str]] = {}

    def path(self, pattern: str) -> Path:
        """Of a pattern without fields."""
        return Path(os.path.normpath(self.root / literal(pattern)))

    def find(self, pattern: str) -> list[tuple[Path, Fields]]:
        """Those that exist, sorted."""
        levels = pattern.split("/")
        first = next((depth for depth, level in enumerate(levels) if fields_in(level)), None)
        if first is None:
            return [(path, {})] if os.path.lexists(path := self.path(pattern)) else []
        start = "".join(f"{level}/" for level in levels[:first])
        found = [
            (path, fields | later)
            for name, fields in matching(levels[first], self._list(self.path(start)))
            for path, later in self.find(
                start + "/".join([escape(name), *(fill(one, fields) for one in levels[first + 1 :])])
            )
        ]
        return sorted(found, key=lambda item: str(item[0]))

    def _list(self, folder: Path) -> list[str]:
        if folder not in self._names:
            try:
                names = os.listdir(folder) if folder.is_dir() else []
            except OSError as error:
                raise FileError(folder, f"cannot be listed ({error.strerror}). Check its permissions.") from None
            self._names[folder] = sorted(name for name in names if not is_litter(name))
        return self._names[folder]


def select_names(pattern: str, names: Sequence[str]) -> list[str]:
    """The sorted names that fit, in the order in which people count: `f2` before `f10`."""

    def counted(name: str) -> list[tuple[int, str]]:
        return [(int(run), "") if run.isdecimal() else (-1, run) for run in re.findall(r"\d+|\D+", name)]

    return sorted((name for name, _ in matching(pattern, names)), key=counted)
