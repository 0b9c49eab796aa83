"""What the name of a label file says beyond its image's: a class, a number, or who made it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold
from maskwright.support.names import stem_of

_NO_CLASS = re.compile(
    r"(annotat(or|er|ed)|observer|rater|reader|expert|labell?er|user|doctor|grader|version|batch|round|fold)s?|"
    r"consensus|staple|final|old|new|copy|fixed|corrected|refined|auto|fov|roi|ignore|weights?|polygons?|shapes?|"
    r"ho|v|bbox(es)?|scribbles?|nodata|void|cent(er|re)lines?|skeletons?|dist(ance)?s?"
)
"""Words for who made a label, which version it is, or which aid to the real label."""
_NO_PART_OF_A_NAME = path_words.KNOWN - path_words.SECONDARY
"""`road_edge` is another class than `road`."""
_HASH = re.compile(r"(?=.*\d)[0-9a-f]{8,}")
_LEAST_TO_COUNT_AS_MANY = 8


class PartName(NamedTuple):
    """For `masks/red_car/a_2.png` of the image `a.png`: `red_car`, and (`2`,)."""

    name: str
    numbers: tuple[str, ...]
    words: frozenset[str]
    """All of its own words, the usual ones too."""

    @property
    def with_numbers(self) -> str:
        return "_".join(filter(None, (self.name, *self.numbers)))

    @property
    def could_be_a_class(self) -> bool:
        """`eye`, `l_eye` and `b` could. `1stHO`, `observer_b` and nothing at all could not."""
        return bool(self.name) and not any(_NO_CLASS.fullmatch(fold(word)) for word in self.name.split("_"))


def name_parts(files: Mapping[Path, Sequence[Path]], root: Path) -> dict[tuple[Path, Path], PartName]:
    """By image and label file, for the label `files` of each image. What all of the names share is left out."""
    marks = {(image, path): _marks(path, image, root) for image, paths in files.items() for path in paths}
    shared = set.intersection(*({fold(word) for word in words if not word.isdecimal()} for words in marks.values()))
    parts = {}
    for key, words in marks.items():
        numbers = [word for word in words if word.isdecimal() or _HASH.fullmatch(word)]
        telling = [word for word in words if word not in numbers and fold(word) not in shared | _NO_PART_OF_A_NAME]
        parts[key] = PartName("_".join(dict.fromkeys(telling)), tuple(numbers), frozenset(map(fold, words)))
    if _are_random(parts):
        return {key: PartName("", (part.with_numbers,), part.words & shared) for key, part in parts.items()}
    return parts


def _marks(path: Path, image: Path, root: Path) -> list[str]:
    """The words of a label's path that its image's path does not have as often."""
    in_image = Counter(map(_comparable, _words(image, root)))
    marks = []
    for word in _words(path, root):
        if in_image[_comparable(word)]:
            in_image[_comparable(word)] -= 1
        else:
            marks.append(word)
    return marks


def _words(path: Path, root: Path) -> list[str]:
    """In their own case. Those of the stem come first, because it repeats the image's name most surely."""
    words: list[str] = []
    for name in (stem_of(path), *path_words.folders(path, root)):
        for chunk in path_words.chunks(name):
            parts = path_words.words(chunk)
            is_whole = _HASH.fullmatch(chunk) or len(parts) == 1
            words += [chunk] if is_whole else parts
    return words


def _comparable(word: str) -> str:
    return word.lstrip("0") if word.isdecimal() else fold(word)


def _are_random(parts: Mapping[tuple[Path, Path], PartName]) -> bool:
    """Classes recur from image to image. Names that hardly ever do are identifiers."""
    images = {image for image, _ in parts}
    names = {part.name for part in parts.values()}
    return len(images) > 1 and len(parts) >= _LEAST_TO_COUNT_AS_MANY and len(names) > 0.9 * len(parts)
