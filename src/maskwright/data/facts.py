"""What the scan keeps of each pair: statistics of its image and counts of its label, and their form in the cache."""

import json
import math
from binascii import a2b_base64, b2a_base64
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from maskwright.io.combinations import Codes
from maskwright.io.geo import footprint_of
from maskwright.io.images import OUTLIERS, band_count, band_ranges, non_values, on_grid, scaling_of, value_type
from maskwright.io.masks import Kind, convert, mask_kind
from maskwright.io.preprocessing import sample_of
from maskwright.io.raster import Raster
from maskwright.io.sample_reader import SampleReader, Stored
from maskwright.io.volume import VolumeRaster
from maskwright.schema.classes import MAX_CLASSES, TRANSPARENT, Reading
from maskwright.schema.sample import Digest, Label, Slide, Sources
from maskwright.schema.spec import Bands
from maskwright.schema.splits import Footprint
from maskwright.schema.volume import Scan
from maskwright.schema.window import Window
from maskwright.support.codecs import runs, totals

_MAX_CODES = 2 * MAX_CLASSES
"""Past this many in one mask, the rarest are noise, or this is no mask of classes."""
_THUMBNAIL_SIDE = 32
_MAX_FOREGROUND = 1 << 22
_QUANTILES = np.linspace(0, 1, 201)
_LOW_PERCENT = 1
_LEVELS = np.arange(256.0)


def _no_counts() -> np.ndarray:
    return np.zeros(0, np.int64)


def _is_interior(codes: np.ndarray) -> np.ndarray:
    """Where a pixel's four neighbours have its code."""
    is_interior = np.zeros(codes.shape, bool)
    across, down = codes[1:-1, 1:] == codes[1:-1, :-1], codes[1:, 1:-1] == codes[:-1, 1:-1]
    is_interior[1:-1, 1:-1] = across[:, 1:] & across[:, :-1] & down[1:] & down[:-1]
    return is_interior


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
    overlaps: Sequence[Sequence[int]] = ()
    """Where one region was drawn over another: the upper one's code, the lower one's, and how many pixels."""
    combinations: Sequence[Codes] = ()
    """If it was read with classes that overlap, and can show that. `codes` are then places in this list."""
    smallest_object: int = 0
    """Its pixels, if there is one."""
    is_enlarged: bool = False

    @classmethod
    def of(cls, mask: Raster) -> Self:
        """With nothing counted yet."""
        return cls(mask.path, mask_kind(mask), mask.palette, mask.nodata, mask.lossy, mask.format)

    def code_counts(self) -> Iterator[tuple[int, int]]:
        """Codes with their pixels. One that is in several combinations comes several times."""
        for code, pixels in zip(self.codes.tolist(), self.counts.tolist(), strict=True):
            for member in self.combinations[code] if self.combinations and code >= 0 else (code,):
                yield member, pixels

    @property
    def visible_codes(self) -> np.ndarray:
        """Without the codes for transparent and missing pixels."""
        return self.codes[self.codes > TRANSPARENT]

    def codes_as(self, reading: Reading) -> np.ndarray:
        """`codes` as a set with this reading has them. ValueError says why the file does not fit it."""
        return convert(self.codes, self.kind, self.palette, reading, lossy=self.lossy)

    def add(self, codes: np.ndarray) -> None:
        """Count one more block of the mask."""
        flat = codes.ravel()
        starts, lengths = runs(flat, is_interior := _is_interior(codes).ravel())
        found = totals(flat[starts], lengths, lengths * is_interior[starts])
        if len(self.codes):
            found = totals(*np.concatenate([found, [self.codes, self.counts, self.interior]], 1))
        self.codes, self.counts, self.interior = found
        if len(self.codes) > _MAX_CODES and not self.combinations:
            kept = np.sort(np.argsort(-self.counts, kind="stable")[:_MAX_CODES])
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
    slide: Slide | None = None
    footprint: Footprint | None = None


@dataclass(frozen=True, slots=True, eq=False)
class SampleFacts:
    sources: Sources
    raster: ImageFacts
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

    def codes_as(self, reading: Reading) -> np.ndarray:
        """Those of its label. The codes of names are the same in any reading."""
        is_named = self.sources.label is not None and self.sources.label.names is not None
        return self.mask.codes if is_named else self.mask.codes_as(reading)

    @property
    def is_empty(self) -> bool:
        """Whether the image has no label file, and is all background."""
        return not self.label.files

    def holds_for(self, bands: Bands | None) -> bool:
        """Whether this scan of all bands is one of the chosen bands too. It may not be if the image has gaps."""
        return not (bands and self.raster.missing and len(set(bands.chosen)) < self.raster.bands)

    @property
    def image_digest(self) -> str:
        return Digest.parse(self.digest).image

    @property
    def thumbnail(self) -> np.ndarray:
        return self.raster.thumbnail


class ImageStatistics:
    def __init__(self, image: Raster, windows: Sequence[Window] = ()) -> None:
        """`windows` are those that will be added, if not all."""
        self._image = image
        self._on_grid = on_grid(sum(window.area for window in windows or [image.whole]))
        self._grid_values: list[np.ndarray] = []
        self._missing = 0
        self._thumbnail = np.zeros((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), np.float32)

    def add(self, window: Window, pixels: np.ndarray, missing: np.ndarray | None) -> None:
        """What `read_image` gave. A band that was not chosen can lack data where nothing is `missing`."""
        grid = pixels[self._on_grid]
        gaps = non_values(self._image, pixels) if self._image.palette is None else None
        if gaps is not None and gaps.any():
            grid = np.where(gaps[self._on_grid], np.nan, grid.astype(np.float64))
            pixels = np.where(gaps, 0, pixels)
        if missing is not None:
            self._missing += int(missing.sum())
            grid = grid[~missing[self._on_grid]]
            pixels = np.where(missing[..., None], 0, pixels)
        self._grid_values.append(np.array(grid).reshape(-1, pixels.shape[2]))

        rows = _in_thumbnail(window.slices[0], self._image.height)
        columns = _in_thumbnail(window.slices[1], self._image.width)
        self._thumbnail[rows, columns] = _shrink(pixels, rows.stop - rows.start, columns.stop - columns.start)

    def facts(self) -> ImageFacts:
        image = self._image
        if isinstance(image, VolumeRaster):
            self._thumbnail = _shrink(np.nan_to_num(_middle_slice(image)), _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
        return ImageFacts(
            height=image.height,
            width=image.width,
            bands=band_count(image),
            band_names=image.band_names,
            dtype=value_type(image),
            turned=image.orientation != 1,
            alpha=image.alpha,
            missing=self._missing,
            moments=_moments(np.concatenate(self._grid_values)),
            thumbnail=_standardised(self._thumbnail).astype(np.float16),
            scaling=scaling_of(image),
            footprint=footprint_of(image),
        )


def _middle_slice(image: VolumeRaster) -> np.ndarray:
    """Across the shortest side. A mean of all slices would look alike for any two patients."""
    axis = int(np.argmin(image.grid.shape))
    return np.moveaxis(image.voxels, axis, 0)[image.grid.shape[axis] // 2]


def _in_thumbnail(span: slice, length: int) -> slice:
    return slice(span.start * _THUMBNAIL_SIDE // length, math.ceil(span.stop * _THUMBNAIL_SIDE / length))


def _shrink(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """The mean of the first three bands."""
    pixels = np.ascontiguousarray(pixels[..., :3], np.uint8 if pixels.dtype == np.uint8 else np.float32)
    return np.atleast_3d(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)).mean(2)


def _moments(values: np.ndarray) -> np.ndarray:
    """Of each band's values that are not NaN."""
    if values.dtype == np.uint8 and len(values):
        return np.array([_moments_of_bytes(band) for band in values.T]).T
    values = values.astype(np.float64)
    valid = ~np.isnan(values)
    counts = valid.sum(0)
    means = np.where(valid, values, 0).sum(0) / counts.clip(min=1)
    variances = (np.where(valid, values - means, 0) ** 2).sum(0) / counts.clip(min=1)
    return np.stack([counts, means, variances, *band_ranges(values)])


def _moments_of_bytes(values: np.ndarray) -> tuple[float, ...]:
    """The same from a histogram, which takes a fifth of the time."""
    counts, total = np.bincount(values, minlength=len(_LEVELS)), len(values)
    mean, outliers = float(counts @ _LEVELS) / total, int(total * OUTLIERS)
    low, high = counts.cumsum().searchsorted((outliers + 1, total - outliers))
    return total, mean, counts @ (_LEVELS - mean) ** 2 / total, low, high


def _standardised(thumbnail: np.ndarray) -> np.ndarray:
    """A flat image stays near zero, so that its rounding errors do not pass for structure."""
    mean = thumbnail.mean()
    return (thumbnail - mean) / (thumbnail.std() + 1e-3 * abs(mean) + 1e-20)


class VolumeStatistics:
    def __init__(self, image: VolumeRaster) -> None:
        self._image = image
        self._stride = 1 + image.whole.area // _MAX_FOREGROUND
        self._foreground: list[np.ndarray] = []
        self._codes: list[np.ndarray] = []
        self._columns: list[np.ndarray] = []

    def add(self, window: Window, stored: Stored) -> None:
        rows, columns = np.divmod(np.flatnonzero(stored.codes > 0)[:: self._stride], window.width)
        self._foreground.append(stored.pixels[rows, columns].astype(np.float32))
        self._codes.append(stored.codes[rows, columns])
        self._columns.append((window.left + columns + 0.5) / self._image.width)

    def _across(self, combinations: Sequence[Codes]) -> list[tuple[int, float, float]]:
        codes, places = np.unique(np.concatenate(self._codes), return_inverse=True)
        columns = np.concatenate(self._columns)
        sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
        for code, *moments in zip(codes.tolist(), *(np.bincount(places, columns**n) for n in range(3)), strict=True):
            for member in set(combinations[code]) - {0} if combinations else (code,):
                sums[member] += moments
        means = {code: (sums[code][1:] / sums[code][0]).tolist() for code in sorted(sums)[:MAX_CLASSES]}
        return [(code, mean, max(square - mean**2, 0) ** 0.5) for code, (mean, square) in means.items()]

    def scan(self, reader: SampleReader) -> Scan:
        image = self._image
        label = reader.label.file if isinstance(reader.label.file, VolumeRaster) else image
        bands = sample_of(lambda index: image.voxels[index], image.grid.shape)
        foreground = np.nan_to_num(np.concatenate(self._foreground))
        return Scan(
            shape=image.grid.shape,
            spacing=image.spacing,
            is_placed=image.grid.is_placed,
            is_measured=image.is_measured,
            modality=image.file.modality,
            patient=image.file.patient,
            lows=np.percentile(np.nan_to_num(bands), _LOW_PERCENT, axis=1).tolist(),
            foreground=np.quantile(foreground, _QUANTILES, axis=0).T.tolist() if len(foreground) else (),
            across=tuple(self._across(reader.label.combinations.codes if reader.label.combinations else ())),
            warnings=tuple(dict.fromkeys([*image.warnings, *label.warnings])),
            label_was_resampled=image.was_resampled or label.was_resampled,
        )


def as_line(facts: SampleFacts) -> str:
    """For the cache. It names no path."""
    raster, mask = ([getattr(part, one.name) for one in fields(part)] for part in (facts.raster, facts.mask))
    return json.dumps([facts.digest, raster, mask[1:]], default=_as_json)


def _as_json(value: np.ndarray | Scan) -> object:
    if isinstance(value, Scan):
        return {"scan": value.model_dump()}
    return {"array": (b2a_base64(value.tobytes(), newline=False).decode(), value.dtype.str, value.shape)}


def _from_json(stored: dict[str, Any]) -> object:
    if "array" in stored:
        content, dtype, shape = stored["array"]
        return np.ndarray(shape, dtype, a2b_base64(content))
    return Scan.model_validate(stored["scan"]) if "scan" in stored else stored


_decode = json.JSONDecoder(object_hook=_from_json).decode


def from_line(line: str, sources: Sources) -> SampleFacts:
    assert sources.label is not None
    digest, (height, width, bands, band_names, *others, slide, footprint), mask = _decode(line)
    footprint = footprint and Footprint(footprint[0], tuple(footprint[1]))
    slide = slide and Slide(slide[0], tuple(slide[1]))
    raster = ImageFacts(height, width, bands, tuple(band_names), *others, slide=slide, footprint=footprint)  # type: ignore[misc]
    return SampleFacts(sources, raster, MaskFacts(sources.label.path, *mask), digest)
