"""How mask files hold a label, where that is not one file with a value for each class."""

from dataclasses import dataclass
from pathlib import Path

from maskwright.schema.classes import Reading


@dataclass(frozen=True, slots=True)
class Layer:
    """A file whose set pixels are one class, or one object of it."""

    path: Path
    name: str


@dataclass(frozen=True, slots=True)
class Layers:
    """A file for each class or object. Where they overlap, the smaller region wins."""

    items: tuple[Layer, ...]


@dataclass(frozen=True, slots=True)
class Planes:
    """One file with a plane for each class. Where they overlap, the smaller region wins."""

    count: int
    complete: bool
    """Whether every pixel is in a plane. They then have the values 0, 1, ..., and else 1, 2, ... on a background."""

    @property
    def values(self) -> range:
        return range(self.count) if self.complete else range(1, self.count + 1)


@dataclass(frozen=True, slots=True)
class Legend:
    """One file whose values mean what the list beside it says, and other things in other folders."""

    names: tuple[tuple[int, str], ...]
    """Each code with its class."""
    reading: Reading


@dataclass(frozen=True, slots=True)
class Segments:
    """One file of named regions of a volume. Where they overlap, the smaller region wins."""

    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Numbered:
    """One file with a value for each object, on a background of 0. All are one class, with the value 1."""

    reading: Reading
    void: tuple[int, ...] = ()
    by_region: bool = False
    """Whether objects that do not touch share values, so that each connected region of a value is one."""


@dataclass(frozen=True, slots=True)
class Cutout:
    """A photo that is transparent around its object. The alpha is the mask: 255 where it is opaque, and else 0."""


@dataclass(frozen=True, slots=True)
class Empty:
    """No file, because the image holds nothing but background."""


MaskForm = Layers | Planes | Legend | Segments | Numbered | Cutout | Empty
