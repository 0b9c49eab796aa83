"""What the scan keeps of a sample: enough to decide classes, bands and splits without reading it again."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from maskwright.rasters.base import Raster
from maskwright.rasters.labels import Kind, convert, mask_kind
from maskwright.schema.bands import Bands
from maskwright.schema.classes import MOST_CLASSES, TRANSPARENT, Reading
from maskwright.schema.sample import Digest, Label, Sources
from maskwright.schema.traces import Footprint
from maskwright.schema.volume import Scan
from maskwright.support.runlength import histogram

_MOST_CODES = 2 * MOST_CLASSES
"""Past this many in one mask, the rarest are noise, or this is no mask of classes."""


def _no_counts() -> np.ndarray:
    return np.zeros(0, np.int64)


def _interior(codes: np.ndarray) -> np.ndarray:
    """The codes of the pixels whose four neighbours have the same code."""
    centre = codes[1:-1, 1:-1]
    same = (centre == codes[:-2, 1:-1]) & (centre == codes[2:, 1:-1])
    same &= (centre == codes[1:-1, :-2]) & (centre == codes[1:-1, 2:])
    return centre[same]


@dataclass(slots=True)
class MaskFacts:
    path: Path
    kind: Kind = "number"
    palette: np.ndarray | None = None
    nodata: float | None = None
    lossy: bool = False
    format: str = ""
    codes: np.ndarray = field(default_factory=_no_counts)
    """As stored, and sorted."""
    counts: np.ndarray = field(default_factory=_no_counts)
    """The pixels of each code."""
    interior: np.ndarray = field(default_factory=_no_counts)
    """Those of them that are not on an edge."""
    object_codes: np.ndarray = field(default_factory=_no_counts)
    """The code of each object, if the label tells them apart."""
    overlap: int = 0
    """The pixels that lie in two of its layers or planes."""

    @classmethod
    def of(cls, mask: Raster) -> Self:
        """With nothing counted yet."""
        return cls(mask.path, mask_kind(mask), mask.palette, mask.nodata, mask.lossy, mask.format)

    @property
    def visible_codes(self) -> np.ndarray:
        """Without the codes for transparent and missing pixels."""
        return self.codes[self.codes > TRANSPARENT]

    def codes_as(self, reading: Reading) -> np.ndarray:
        """`codes` as a set with this reading has them. ValueError says why the file does not fit it."""
        return convert(self.codes, self.kind, self.palette, reading, lossy=self.lossy)

    def add(self, codes: np.ndarray) -> None:
        """Count one more block of the mask."""
        found, counts = histogram(codes)
        found_inside, counts_inside = histogram(_interior(codes))
        interior = np.zeros_like(counts)
        interior[np.searchsorted(found, found_inside)] = counts_inside

        self.codes, places = np.unique(np.concatenate([self.codes, found]), return_inverse=True)
        self.counts = np.bincount(places, np.concatenate([self.counts, counts])).astype(np.int64)
        self.interior = np.bincount(places, np.concatenate([self.interior, interior])).astype(np.int64)
        if len(self.codes) > _MOST_CODES:
            kept = np.sort(np.argsort(-self.counts, kind="stable")[:_MOST_CODES])
            self.codes, self.counts, self.interior = self.codes[kept], self.counts[kept], self.interior[kept]


@dataclass(frozen=True, slots=True)
class ImageFacts:
    height: int
    width: int
    bands: int
    band_names: tuple[str, ...]
    dtype: str
    turned: bool
    """By its EXIF orientation."""
    alpha: bool
    missing: int
    """Pixels with no data."""
    moments: np.ndarray
    """The count, mean, variance, low end and high end [5, bands] of a grid of its valid pixels."""
    thumbnail: np.ndarray
    """float16 [32, 32]: the bands' mean, standardised."""
    scaling: np.ndarray | None = None
    """Each band's scale and offset, if the file can state them."""
    scan: Scan | None = None
    footprint: Footprint | None = None


@dataclass(frozen=True, slots=True, eq=False)
class SampleFacts:
    sources: Sources
    picture: ImageFacts
    mask: MaskFacts
    digest: str
    """As in `Sample`."""

    @property
    def image(self) -> Path:
        return self.sources.path

    @property
    def label(self) -> Label:
        assert self.sources.label is not None
        return self.sources.label

    @property
    def is_empty(self) -> bool:
        """Whether the image has no label file, and is all background."""
        return not self.label.files

    def holds_for(self, bands: Bands | None) -> bool:
        """Whether this scan of all bands is one of the chosen bands too. It may not be if the image has gaps."""
        return not (bands and self.picture.missing and len(set(bands.chosen)) < self.picture.bands)

    @property
    def image_digest(self) -> str:
        return Digest.parse(self.digest).image

    @property
    def thumbnail(self) -> np.ndarray:
        return self.picture.thumbnail
