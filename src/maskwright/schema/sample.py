"""A sample: a window of an image and of its label, with the files that they come from."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from maskwright.schema.spec import Defective, Empty, LabelSpec, Layers, Legend, MaskForm, Segments
from maskwright.schema.splits import Footprint, SpatialSplit, SplitSide
from maskwright.schema.volume import Scan, Spacing
from maskwright.schema.window import Window

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""By the usual spellings."""
UNLABELLED = "unlabelled"
"""The split of images that have no label."""
GAP = "gap"
"""The split of images that show some of what held-out ones show. Only a refit trains on them."""
SPARSE_FRACTION = 0.15
"""Labels that cover less of a sample are sparse."""
USUAL_MICRONS = 0.5
"""Rules in microns take this for the pixels of a slide that states no size."""
_SAME_DOWNSAMPLE = 0.05
"""Scanners' 0.499 and 0.504 microns are both 20x, and resampling between them would only blur."""


@dataclass(frozen=True, slots=True)
class Shape:
    """One drawn object. `data` depends on `kind`; `io/rasterise.py` has the forms."""

    name: str
    kind: Literal["coco", "polygon", "relative", "ellipse", "line", "bitmap", "patch", "runs", "pixels", "geometry"]
    data: Any
    is_crowd: bool = False
    """Many objects in one shape. Its pixels have its class, and count for no object."""
    instance: int | None = None
    """Where an object can be of several shapes: its number, or 0 for none."""


@dataclass(frozen=True, slots=True)
class Label:
    """A mask file, or the shapes that a file holds for one image, bottom first."""

    path: Path
    shapes: tuple[Shape, ...] | None = None
    size: tuple[int, int] | None = None
    """The height and width that the file says the shapes were drawn on."""
    others: tuple[Path, ...] = ()
    """Further files that the label is made of."""
    form: MaskForm | None = None
    are_objects: bool = False
    """Whether its shapes, layers or values are separate objects."""
    is_model_made: bool = False
    """Whether some of it is a prediction."""
    is_corrected: bool = False
    """Whether someone has also painted on it."""
    spec: LabelSpec | None = field(default=None, compare=False)
    """What its shapes were read from."""
    is_partial: bool = False
    """Whether its background may hide a class, and so is no label."""
    is_bounded: bool = False
    """Whether its shapes come with the regions inside which everything is labelled."""

    @property
    def files(self) -> tuple[Path, ...]:
        """An empty label has no files: its `path` is its image."""
        return () if isinstance(self.form, Empty) else (self.path, *self.others)

    @property
    def is_plain_mask(self) -> bool:
        return self.shapes is None and self.form is None

    @property
    def names(self) -> list[str] | None:
        """The classes in it, if it gives them by name and not by value."""
        if self.shapes is not None:
            return [shape.name for shape in self.shapes]
        if isinstance(self.form, Layers):
            return [layer.name for layer in self.form.items]
        if isinstance(self.form, Segments):
            return list(self.form.names)
        return [name for _, name in self.form.names] if isinstance(self.form, Legend) else None

    @property
    def has_class_places(self) -> bool:
        """YOLO gives a class by its place in a list."""
        return self.shapes is not None and self.path.suffix.lower() == ".txt"


@dataclass(frozen=True, slots=True)
class Sources:
    """The files behind a sample."""

    images: tuple[Path, ...]
    """One file, or one for each band. A mask that is scored without its image has none."""
    label: Label | None = None
    band_names: tuple[str, ...] = ()
    """If there is a file for each band."""
    stands_for: Path | None = None
    """The path that those files would have as one."""
    spacing: Spacing | None = None
    """From `--spacing`, for a volume."""
    downsample: float | None = None
    """For a slide: `SampleReader` then reads its pixels and labels at this downsample, and not at level 0."""

    @property
    def path(self) -> Path:
        """What the image is called, in messages and in the names of its masks."""
        return self.stands_for or self.files[0]

    @property
    def has_objects(self) -> bool:
        return self.label is not None and self.label.are_objects

    @property
    def has_image_level_label(self) -> bool:
        return self.label is not None and isinstance(self.label.form, Defective)

    @property
    def label_files(self) -> tuple[Path, ...]:
        return self.label.files if self.label else ()

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.images, *self.label_files)


class Digest(NamedTuple):
    """Hashes of a sample's content. As text, they are joined by a dash."""

    image: str
    label: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        image, _, label = text.partition("-")
        return cls(image, label)

    def __str__(self) -> str:
        return f"{self.image}-{self.label}"


class Slide(NamedTuple):
    """What a whole slide or an OME-Zarr image says about its levels."""

    microns: float | None
    """On the side of a pixel of level 0."""
    downsamples: tuple[float, ...]
    """Of those that are stored."""

    def downsample_for(self, microns: float | None, downsample: float | None) -> float:
        """That which gives pixels of so many `microns`. If either side does not know, `downsample`, or else 1."""
        wanted = microns / self.microns if microns and self.microns else downsample or 1.0
        exact = (*self.downsamples, float(max(round(wanted), 1)))
        return next((one for one in exact if abs(one / wanted - 1) <= _SAME_DOWNSAMPLE), wanted)


class GroupMembership(NamedTuple):
    """How a sample is related to the others of its group."""

    original: str = ""
    """Shared by copies of one image."""
    unit: str = ""
    """Shared by those that count as one in an interval."""
    place: int | None = None
    """In a series or a mosaic, which may be parted if there is no other way to hold something out."""
    overlaps: frozenset[str] = frozenset()
    """The samples that cover some of the same ground."""
    near_copies: frozenset[str] = frozenset()
    """Those of other groups, which only groups that the user states can have."""


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """`SampleReader` reads it."""

    name: str
    """The image's path under the data's root, with forward slashes."""
    sources: Sources
    window: Window
    """The part of the sources that is this sample."""
    split: str
    digest: str
    """A `Digest`, as text."""
    pixels: np.ndarray
    """int64 labelled pixels by class."""
    appearance: np.ndarray
    """A short vector that is close for images that look alike."""
    group: str
    """Shared by copies of one image and by related files, which should stay on one side of a split."""
    bands: int = 3
    """That its files hold, which bounds how much of it is read at once."""
    smallest_object: int = 0
    """Its pixels, if the label has objects."""
    scan: Scan | None = None
    """If it is a volume. Its window then spans all slices, one below the other."""
    slide: Slide | None = None
    """If it is one. As read, its window and its counts are of level 0, and `at_level` gives it at another."""
    plane: int | None = None
    """If it is one slice of a volume as a model sees it: which."""
    membership: GroupMembership = field(default_factory=GroupMembership)
    fingerprint: str = ""
    footprint: Footprint | None = None
    cut: SpatialSplit | None = None
    """If it is a scene in parts. `with_cut` sets it."""
    sides: tuple[SplitSide, SplitSide] | None = None
    """If some of those are held out: the side that is trained on, and that one."""
    side: SplitSide | None = None
    """If it keeps only some of a scene's labels."""

    def on_side(self, side: SplitSide, split: str) -> "Sample":
        digest = f"{self.digest}-{side.digest()}"
        return replace(
            self, split=split, digest=digest, pixels=side.pixels(len(self.pixels)), cut=None, sides=None, side=side
        )

    @property
    def noun(self) -> str:
        """What messages call it."""
        return "volume" if self.scan else "image"

    @property
    def unit(self) -> Literal["pixel", "voxel"]:
        return "voxel" if self.scan else "pixel"

    @property
    def is_model_made(self) -> bool:
        return self.sources.label is not None and self.sources.label.is_model_made

    @property
    def has_anomaly(self) -> bool:
        """In data that is read for anomaly detection."""
        return self.sources.has_image_level_label or bool(self.pixels[1])

    @property
    def title(self) -> str:
        """Its name, and which part it is if it is one."""
        if self.side is None or len(self.side.parts) != 1:
            return self.name
        return f"{self.name}, {self.side.cut.kind} {self.side.parts[0]}"

    @property
    def image(self) -> Path:
        return self.sources.path

    @property
    def has_label(self) -> bool:
        return self.sources.label is not None

    @property
    def image_digest(self) -> str:
        return Digest.parse(self.digest).image

    @property
    def height(self) -> int:
        return self.window.height

    @property
    def width(self) -> int:
        return self.window.width


def class_pixels(samples: Iterable[Sample]) -> np.ndarray:
    """Their labelled pixels together, by class."""
    return np.sum([sample.pixels for sample in samples], axis=0)
