"""The dataset spec: how a data set is read, as plain data. Inference makes one, or a person writes one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import model_validator

from maskwright.schema.classes import Classes, Reading
from maskwright.schema.record import Record
from maskwright.schema.volume import Spacing

_COLOR_NAMES = (("red", "green", "blue"), ("r", "g", "b"), ("b4", "b3", "b2"), ("b04", "b03", "b02"))
ONE_CLASS, FILE_NAME, FOLDER_NAME = "none", "file", "folder"
"""Values of `--class-field` that name no column: all shapes are one class, or a label's path has its class."""
Names = tuple[str, ...]
"""Of images: their paths under the spec's root, with forward slashes."""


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


@dataclass(frozen=True, slots=True)
class Defective(Empty):
    """No file, and an image-level label: it holds something, but no pixel says where."""


MaskForm = Layers | Planes | Legend | Segments | Numbered | Cutout | Empty


def color_positions(names: tuple[str, ...]) -> list[int]:
    """Where the bands named red, green and blue are, or nothing."""
    lower = [name.lower() for name in names]
    return next(([lower.index(color) for color in colors] for colors in _COLOR_NAMES if set(colors) <= set(lower)), [])


def shown_bands(names: tuple[str, ...], count: int) -> list[int]:
    """Those that an image shows as red, green and blue."""
    return color_positions(names) or ([0, 1, 2] if count >= 3 else [0, 0, 0])


class Bands(Record):
    """What the training files held, and the bands chosen from them."""

    count: int
    dtype: str
    names: tuple[str, ...] = ()
    """The description of every band in the files, if they have them."""
    chosen: tuple[int, ...]
    """Positions among the files' bands, from 0."""
    scaling: tuple[tuple[float, float], ...] | None = None
    """The scale and offset of every band in the files, or nothing if all are 1 and 0. None if they are not known."""

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.scaling and len(self.scaling) != self.count:
            raise ValueError("scaling needs a scale and an offset for each band")
        return self

    def without_scaling(self) -> Self:
        """As the stored hashes of how data was read have them."""
        return self.replace(scaling=None)

    @property
    def is_photo(self) -> bool:
        """Whether these are 8-bit grey or colour images, such as pretrained encoders know."""
        return self.dtype == "uint8" and len(self.chosen) in (1, 3)

    @property
    def chosen_names(self) -> tuple[str, ...]:
        return tuple(self.names[band] for band in self.chosen) if self.names else ()

    def __str__(self) -> str:
        return f"{', '.join(self.chosen_names) or len(self.chosen)} as bands of {self.dtype}"


def is_spec(path: Path) -> bool:
    """Whether a command's data is a spec file, and not a folder."""
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


@dataclass(frozen=True, slots=True)
class LabelFormat:
    """A label format, with all that its files do not say themselves."""

    name: str = "mask"
    form: Planes | Legend | Numbered | Cutout | None = None
    """Of one mask file that does not simply hold a value for each class."""
    objects: bool = False
    """Whether its shapes, layers or values are separate instances."""
    class_field: tuple[str, ...] = ()
    """The attributes that name a shape's class. In each file, the first that is filled in counts."""
    run_column: str = ""
    run_starts: Literal["0", "1", "gaps"] = "1"
    """The number of the first pixel, or that each start counts from the end of the run before."""
    run_order: Literal["columns", "rows", "unknown"] = "columns"


class LabelFile(NamedTuple):
    path: Path
    class_name: str | None = None
    """If all of the file is one class."""


@dataclass(frozen=True, slots=True)
class LabelSpec:
    """Where one image's label is."""

    format: LabelFormat
    files: tuple[LabelFile, ...]
    key: str | None = None
    """The image's name in a file that labels many."""


@dataclass(frozen=True, slots=True)
class Pair:
    image: Path
    label: LabelSpec
    band_files: tuple[tuple[str, Path], ...] = ()
    """Each band's name and file, if it has one of its own. `image` is then only what the image is called."""

    def __hash__(self) -> int:
        """A label can have thousands of files, and the image tells pairs apart well enough."""
        return hash(self.image)


@dataclass(frozen=True)
class Groups:
    """Related images. One that is named nowhere stands alone."""

    groups: tuple[Names, ...] = ()
    """Each stays in one split."""
    copies: tuple[Names, ...] = ()
    """Each shows one image."""
    series: tuple[Names, ...] = ()
    """Slices or frames, in their order."""
    mosaics: tuple[Names, ...] = ()
    """Adjoining tiles, in their order across the map."""
    pattern: str | None = field(default=None, compare=False)
    """The regular expression that a spec file gave `groups` by, which also places unlabelled images."""


@dataclass(frozen=True)
class DatasetSpec:
    root: Path
    pairs: tuple[Pair, ...]
    bands: Bands
    classes: Classes
    splits: Mapping[str, str] = field(default_factory=dict)
    """By image name: the data's own splits. An image in none is trained on."""
    related: Groups = field(default_factory=Groups)
    spacing: Spacing | None = None
    """Of every volume, in its file's own order."""
    ct_bands: frozenset[int] = frozenset()
    """Of volumes: positions among the files' bands."""
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For messages: the file and line of each key, if the spec was read from a file."""
    partial_labels: frozenset[str] = frozenset()
    """The names of the images that were never labelled for some class. Their background is no label."""
    overlapping: bool | None = field(default=None, compare=False)
    """Whether a pixel can have several classes, if that was said. `classes` has the result."""
