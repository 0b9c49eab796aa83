"""The dataset spec: how a data set is read, as plain data. Inference makes one, or a person writes one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from maskwright.schema.bands import Bands
from maskwright.schema.classes import Classes
from maskwright.schema.mask_forms import Cutout, Legend, Numbered, Planes
from maskwright.schema.volume import Spacing

Names = tuple[str, ...]
"""Of images: their paths under the spec's root, with forward slashes."""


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


@dataclass(frozen=True)
class Groups:
    """Related images. One that is named nowhere stands alone."""

    groups: tuple[Names, ...] = ()
    """Each stays in one split."""
    copies: tuple[Names, ...] = ()
    """Each shows one picture."""
    series: tuple[Names, ...] = ()
    """Slices or frames, in their order."""
    mosaics: tuple[Names, ...] = ()
    """Adjoining tiles, in their order across the map."""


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
