"""What every format of shapes is given, and what it must answer."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.text import parse_json, read_text, tidy
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape

_MOST_BYTES = 2 << 30
_MOST_BITMAP_PIXELS = 16384**2


@dataclass
class Candidate:
    """A file that may hold shapes. It is read and parsed at most once, however many formats look at it."""

    path: Path
    is_named_like_an_image: bool

    @cached_property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @cached_property
    def text(self) -> str:
        return read_text(self.path, _MOST_BYTES)

    @cached_property
    def json(self) -> Any:
        return parse_json(self.path, self.text)

    def may_be_json_with(self, *keys: str) -> bool:
        """Whether to parse the file: a broken `a.json` beside `a.png` is an error, a broken `settings.json` is not."""
        if self.suffix == ".geojson":
            return True
        if self.suffix != ".json":
            return False
        return self.is_named_like_an_image or any(f'"{key}"' in self.text for key in keys)


class ShapeFormat(ABC):
    """One format, for the time that one folder is read.

    `claims` and `read` may raise FileError, or the KeyError, ValueError and the like that a malformed file causes.
    Either becomes an error of the audit that names the file.
    """

    def __init__(self, files: list[Path], drawings: Drawings, notes: Notes, class_field: str | None) -> None:
        self.class_field = class_field
        """What `--class-field` names."""
        self.files = files
        """All of the folder's files, for a format that cannot be known by one of them."""
        self.drawings = drawings
        self.notes = notes
        self._passed_over: dict[str, Counter[Path]] = defaultdict(Counter)

    @abstractmethod
    def claims(self, file: Candidate) -> bool:
        """Whether the file is in this format. Every file is offered, so look at the suffix first."""

    @abstractmethod
    def read(self, file: Candidate) -> None:
        """Add a claimed file's labels to `self.drawings`, and say in `self.notes` what was assumed."""

    def comes_second(self, file: Candidate) -> bool:
        """Whether a claimed file gives way to other labels of the folder. People convert such exports, and keep both."""
        return False

    def finish(self) -> None:
        """Apply the rules that need all files to be read. Most formats have none."""
        return

    def pass_over(self, noun: str, path: Path) -> None:
        """Count something that covers no area, such as a `point`, for one warning at the end."""
        self._passed_over[noun][path] += 1

    def report_passed_over(self) -> None:
        for noun, by_file in self._passed_over.items():
            message = f"Left out {count(by_file.total(), noun)}, with no area to draw. To use such a mark, outline it."
            self.notes.warn("shapes", message, *by_file)


def as_model_made(labels: dict[str, Label]) -> dict[str, Label]:
    return {name: replace(label, is_model_made=True) for name, label in labels.items()}


def check_bitmap_size(name: str, height: int, width: int) -> None:
    """A few bytes can claim any size, and a drawn mask is held whole."""
    if height * width > _MOST_BITMAP_PIXELS:
        raise ValueError(f"a mask of {name} has {height}x{width} pixels, and the limit is {_MOST_BITMAP_PIXELS:,}")


def required_name(value: Any) -> str:
    """A class name, in a format where every shape must have one."""
    name = "" if value is None else tidy(str(value))
    if not name:
        raise ValueError("a class has no name")
    return name


def small_over_large(shapes_with_areas: Iterable[tuple[Shape, float]]) -> tuple[Shape, ...]:
    """The drawing order for a format that has none: a car stays visible on the road that was outlined after it."""
    largest_first = sorted(shapes_with_areas, key=lambda shape_and_area: shape_and_area[1], reverse=True)
    return tuple(shape for shape, _ in largest_first)
