"""The nodes of a spec's YAML. Every scalar is text until its key gives it a type, and every error names a line."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml

from maskwright.data.text import read_text, whole_number
from maskwright.errors import FileError
from maskwright.schema.classes import HEX_COLOR, TRANSPARENT, Reading, Value

_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_BARE_COLOR = re.compile(r"""(?m)^[^'"#\n]*(?:[:-][ \t]|[\[,{])[ \t]*(#[0-9a-fA-F]{6})\b""")
_Choice = TypeVar("_Choice", bound=str)


@dataclass(frozen=True)
class Node:
    path: Path
    node: yaml.Node
    key: str
    """What messages call it."""

    @classmethod
    def of_file(cls, path: Path) -> "Node":
        text = read_text(path)
        if bare := _BARE_COLOR.search(text):
            line = text.count("\n", 0, bare.start(1)) + 1
            raise FileError(f"{path}, line {line}", f"{bare[1]} starts a comment in YAML. Write '{bare[1]}' in quotes.")
        try:
            node = yaml.compose(text, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            remedy = "Indent with spaces, and put quotes around text that has `{`, `*`, `#` or `:` in it."
            raise FileError(
                f"{path}, line {mark.line + 1 if mark else 1}", f"is not YAML ({error.problem}). {remedy}"
            ) from None
        except (yaml.YAMLError, RecursionError):
            raise FileError(path, "is not YAML. Save it as plain text.") from None
        if node is None:
            raise FileError(path, "is empty. `maskwright check FOLDER --write-spec FILE` writes a spec.")
        return cls(path, node, "the spec")

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.node.start_mark.line + 1}"

    @property
    def is_text(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode)

    def fault(self, cause: str) -> FileError:
        return FileError(self.place, f"{self.key} {cause}")

    def entries(self) -> list[tuple["Node", "Node"]]:
        """The keys and values of a mapping."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.fault("must be a mapping. Write `key: value` for each of its keys.")
        found = {}
        for key_node, value in self.node.value:
            key = Node(self.path, key_node, "a key")
            if key.text() in found:
                raise key.fault(f"is given twice: `{key.text()}`. Keep one.")
            found[key.text()] = key, Node(self.path, value, f"`{key.text()}`")
        return list(found.values())

    def get(self, name: str) -> "Node | None":
        return next((value for key, value in self.entries() if key.text() == name), None)

    def mapping(self, known: Collection[str], required: Collection[str] = ()) -> dict[str, "Node"]:
        found = {}
        for key, value in self.entries():
            if key.text() not in known:
                raise FileError(key.place, f"{self.key} has no key `{key.text()}`. Its keys are {', '.join(known)}.")
            found[key.text()] = value
        for name in required:
            if name not in found:
                raise self.fault(f"lacks the key `{name}`. Add it.")
        return found

    def items(self) -> list["Node"]:
        """Of a list. Anything else is a list of one."""
        if not isinstance(self.node, yaml.SequenceNode):
            return [self]
        return [Node(self.path, node, f"an item of {self.key}") for node in self.node.value]

    def text(self) -> str:
        if not self.is_text:
            raise self.fault("must be one piece of text. If it starts with `{` or `[`, put it in quotes.")
        if not self.node.value.strip():
            raise self.fault("is empty. Give it a value, or delete it.")
        return str(self.node.value)

    def choice(self, choices: Collection[_Choice]) -> _Choice:
        chosen = next((choice for choice in choices if choice == self.text().lower()), None)
        if chosen is None:
            raise self.fault(f"is `{self.text()}`. Choose from {', '.join(choices)}.")
        return chosen

    def flag(self) -> bool:
        return _FLAGS[self.choice(_FLAGS)]

    def whole(self, low: int, high: int) -> int:
        """Always decimal, so `010` is ten."""
        number = whole_number(self.text())
        if number is None or not low <= number <= high:
            raise self.fault(f"is `{self.text()}`. Give a whole number from {low:,} to {high:,}.")
        return number

    def numbers(self, length: int) -> tuple[float, ...]:
        with suppress(ValueError):
            numbers = tuple(float(item.text()) for item in self.items())
            if len(numbers) == length and all(map(math.isfinite, numbers)):
                return numbers
        raise self.fault(f"must be a list of {length} numbers. Write them in brackets, with commas between them.")

    def color(self) -> str:
        if not HEX_COLOR.fullmatch(self.text()):
            raise self.fault(f"is `{self.text()}`. Give a colour such as '#804080', in quotes.")
        return self.text().lower()

    def value(self, reading: Reading) -> Value:
        """As a mask that is read in this way holds it."""
        return self.color() if reading == "color" else self.whole(TRANSPARENT + 1, 2**31 - 1)
