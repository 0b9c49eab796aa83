"""Finding two classes whose names differ only in left and right."""

import re
from collections.abc import Iterator, Sequence

_LEFT_WORDS = r"l|lt|lft|links|linke[rs]?|gauche|izquierd[ao]|esquerd[ao]|sinistr[ao]|sinister"
_RIGHT_WORDS = r"r|rt|rgt|rechts|rechte[rs]?|droite?|derech[ao]|direit[ao]|destr[ao]|dext(?:er|ra)"
_LEFT = re.compile(rf"left|左|\b(?:{_LEFT_WORDS})\b")
_RIGHT = re.compile(rf"right|右|\b(?:{_RIGHT_WORDS})\b")
"""`left` and `right` also count inside a word. That is safe, because `upright` pairs only with `upleft`."""
_SIDE = re.compile(f"(?P<left>{_LEFT.pattern})|{_RIGHT.pattern}")

_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)")
_PAIRED_PARTS = "eye|eyebrow|brow|ear|arm|hand|leg|foot|shoe|hip|knee|lung|kidney|wing"
_JOINED_INITIAL = re.compile(rf"([LR])([A-Z]{{1,2}})|(?i:([lr])({_PAIRED_PARTS}))")
"""As in `LV` and `lhand`. Any other first letter belongs to its word: `lamp` and `ramp` are no pair."""


def named_pairs(names: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The indices of each two names such as `left lung` and `right lung`, or `kidney_L` and `kidney_R`."""
    first_with: dict[tuple[str, ...], tuple[int, list[bool]]] = {}
    for index, name in enumerate(names):
        text = " ".join(_words(name)).casefold()
        sides = [bool(match["left"]) for match in _SIDE.finditer(text)]
        if not sides:
            continue
        other_words = tuple(sorted(_SIDE.sub(" ", text).split()))
        first, its_sides = first_with.setdefault(other_words, (index, sides))
        if sides != its_sides:
            yield first, index


def _words(name: str) -> Iterator[str]:
    for word in _WORD_BREAK.split(name):
        joined = _JOINED_INITIAL.fullmatch(word)
        yield from filter(None, joined.groups() if joined else [word])
