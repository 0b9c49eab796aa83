"""An image's pixels as a model takes them: its bands, from one file or several, their scaling, and nodata."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.errors import FileError, count
from maskwright.io.codes import channels
from maskwright.io.gdal import gdal, mask_side_file, window_transform
from maskwright.io.geo import MAX_SHIFT, corners, corners_on, crs_remark, shift_on_map
from maskwright.io.opening import open_raster
from maskwright.io.pyramid import Level, Pyramid, mask_on
from maskwright.io.raster import ArrayRaster, Geo, Positions, Raster, check_limits, distinct_names
from maskwright.io.volume import VolumeChannels, VolumeRaster
from maskwright.schema.spec import Bands
from maskwright.schema.volume import Spacing
from maskwright.schema.window import Window
from maskwright.support.files import digest

_FLOAT_TOLERANCE = 4 * float(np.finfo(np.float32).eps)
"""Relative. GDAL allows this much, because the tag stores the value as decimal text."""
_END_OF_FLOATS = 1e38
ALSO_REAL_VALUES = (0, 255)
"""One band of a real pixel is often black or saturated. It is never -9999."""
PLAIN = (1.0, 0.0)
_TOLERANCE = 1e-5
"""Relative. One program writes 0.0001 where another writes 9.9999997e-05."""
_GRID_POINTS = 4096
"""About this many pixels of each image are looked at."""
OUTLIERS = 0.002
"""The fraction at each end that does not count, so that hot pixels do not set the range."""
_MAX_ENLARGEMENT = 16
_DECIMALS_OF_A_PLACE = 4
"""In pixels. A centre that lies on an edge then falls to the same side everywhere, whatever the rounding errors."""


def is_nodata(values: np.ndarray, nodata: float | None) -> np.ndarray:
    """Programs round the lowest float to -3.4e38, -3.40282e38 or -1.79e308 in the tag, and all mean the same."""
    if nodata is None:
        return np.zeros(values.shape, bool)
    if values.dtype.kind != "f":
        return values == nodata
    wanted = np.float64(nodata)
    if np.isnan(wanted):
        return np.isnan(values)
    if abs(wanted) > _END_OF_FLOATS:
        end = np.copysign(_END_OF_FLOATS, wanted)
        return values < end if wanted < 0 else values > end
    margin = _FLOAT_TOLERANCE * abs(wanted)
    return (values >= wanted - margin) & (values <= wanted + margin)


def nodata_of_bands(raster: Raster) -> tuple[float | None, ...]:
    return raster.band_nodata or (raster.nodata,) * raster.bands


def non_values(raster: Raster, pixels: np.ndarray) -> np.ndarray | None:
    """For each band of stored `pixels` [height, width, bands], where it contains no measurement, if it ever can."""
    gaps = ~np.isfinite(pixels) if pixels.dtype.kind == "f" else None
    markers = nodata_of_bands(raster)[: pixels.shape[2]]
    for band, nodata in enumerate(markers):
        if nodata is not None and nodata not in ALSO_REAL_VALUES:
            gaps = np.zeros(pixels.shape, bool) if gaps is None else gaps
            gaps[..., band] |= is_nodata(pixels[..., band], nodata)
    return gaps


def missing_by_value(raster: Raster, pixels: np.ndarray, positions: Positions) -> np.ndarray | None:
    """Where one of these bands of the stored `pixels` has no data.

    A nodata value of 0 or 255 counts only where all bands that have it hold it, chosen or not: pure red is no gap.
    """
    chosen = list(range(pixels.shape[2]) if positions is None else positions)
    gaps = []
    by_band = non_values(raster, pixels)
    if by_band is not None:
        gaps += [by_band[..., band] for band in chosen]
    markers = nodata_of_bands(raster)[: pixels.shape[2]]
    together = [band for band, nodata in enumerate(markers) if nodata in ALSO_REAL_VALUES]
    if set(together) & set(chosen):
        gaps.append(np.logical_and.reduce([pixels[..., band] == markers[band] for band in together]))
    return union(gaps)


def has_value(pixels: np.ndarray, values: Iterable[tuple[int, ...]]) -> np.ndarray | None:
    """Where `pixels` [height, width, bands] equal one of these levels or colours."""
    return union((pixels == value).all(2) for value in values)


def can_lack_data(raster: Raster) -> bool:
    has_nodata = any(nodata is not None for nodata in nodata_of_bands(raster))
    return has_nodata or raster.has_mask or raster.alpha or bool(raster.transparent) or raster.dtype.kind == "f"


def union(gaps: Iterable[np.ndarray | None]) -> np.ndarray | None:
    """None if no pixel is in any of them."""
    total = None
    for gap in gaps:
        if gap is not None and gap.any():
            total = gap if total is None else total | gap
    return total


def scaling_of(raster: Raster) -> np.ndarray | None:
    """Scale and offset [bands, 2], without alpha. None if the file has no way to state them."""
    if raster.scaling is None or raster.palette is not None:
        return None
    return np.array(raster.scaling[: raster.bands - raster.alpha], np.float64)


def check_scaling(found: np.ndarray | None, positions: Sequence[int], bands: Bands) -> None:
    """ValueError says how the chosen bands, which lie at `positions` in the file, are scaled otherwise."""
    if found is None or bands.scaling is None:
        return
    expected = np.array(bands.scaling or [PLAIN] * bands.count)
    stated, wanted = found[list(positions)], expected[list(bands.chosen)]
    differs = ~np.isclose(stated, wanted, rtol=_TOLERANCE, atol=0).all(1)
    if not differs.any():
        return
    first = int(differs.argmax())
    (scale, offset), (wanted_scale, wanted_offset) = stated[first], wanted[first]
    raise ValueError(
        f"has the scale {scale:g} and the offset {offset:g} in band {positions[first] + 1}, where {wanted_scale:g} "
        f"and {wanted_offset:g} are expected, so its numbers mean something else. Convert all images, those for "
        "training too, with `gdal_translate -unscale -ot Float32`. If a file has only lost its scale and offset, "
        "first put them back with `gdal_edit -scale S -offset O`."
    )


def band_count(raster: Raster) -> int:
    return 3 if raster.palette is not None else raster.bands - raster.alpha


def value_type(raster: Raster) -> str:
    """A volume is standardised by its values, so the type that they are stored in makes no difference."""
    if isinstance(raster, VolumeRaster):
        return "float"
    return "uint8" if raster.palette is not None else "float" if raster.dtype.kind == "f" else raster.dtype.name


def read_image(
    raster: Raster, window: Window | None = None, positions: Positions = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """All bands but alpha, [height, width, bands], and where there is no data, or None if there is data everywhere.

    Only the bands at `positions` need to have data. The others may contain anything, also NaN.
    """
    stored = raster.read(window)
    return colors_of(raster, stored), _missing(raster, stored, window, positions)


def colors_of(raster: Raster, stored: np.ndarray) -> np.ndarray:
    """What `raster.read` gave, without alpha, and with a palette's colours in the place of its indices."""
    if raster.palette is not None:
        return channels(raster.palette).astype(np.uint8)[stored[..., 0]]
    return stored[..., :-1] if raster.alpha else stored


def _missing(raster: Raster, stored: np.ndarray, window: Window | None, positions: Positions) -> np.ndarray | None:
    if raster.palette is not None:
        positions = None
    gaps = [raster.masked(window, positions), has_value(stored, raster.transparent)]
    if raster.alpha:
        gaps.append(stored[..., -1] == 0)
        stored = stored[..., :-1]
    return union([*gaps, missing_by_value(raster, stored, positions)])


def band_positions(found: int, names: tuple[str, ...], dtype: str, bands: Bands) -> list[int]:
    """Where the chosen bands are in a file with this many bands, names and type. ValueError says why they are not."""
    if dtype != bands.dtype and found != bands.count:
        held, expected = f"{count(found, 'band')} of {dtype}", f"{bands.count} of {bands.dtype}"
        raise ValueError(f"has {held} where {expected} are expected. Use images like those of training.")
    if dtype != bands.dtype:
        raise ValueError(
            f"contains {dtype} values where {bands.dtype} is expected. Convert it to the same type and scale."
        )
    if names and bands.names:
        wanted = [bands.names[position] for position in bands.chosen]
        if not set(wanted) <= set(names):
            raise ValueError(f"has the bands {', '.join(names)} where {', '.join(wanted)} are expected. Export those.")
        return [names.index(name) for name in wanted]
    if found == 1 and bands.count == 3 and dtype == "uint8":
        return [0] * len(bands.chosen)
    if found != bands.count:
        raise ValueError(f"has {count(found, 'band')} where {bands.count} are expected. Export it with the same bands.")
    return list(bands.chosen)


def read_pixels(raster: Raster, bands: Bands, window: Window | None = None) -> np.ndarray:
    """The chosen bands, [height, width, bands]: uint8 as stored, or else float32 with NaN where there is no data."""
    stored = raster.read(window)
    pixels = colors_of(raster, stored)
    if bands.count == 1 and pixels.shape[2] == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    try:
        positions = band_positions(pixels.shape[2], raster.band_names, value_type(raster), bands)
        check_scaling(scaling_of(raster), positions, bands)
    except ValueError as error:
        raise FileError(raster.path, str(error)) from None
    if positions != list(range(pixels.shape[2])):
        pixels = pixels[..., positions]
    missing = _missing(raster, stored, window, positions)
    if missing is not None:
        pixels = np.where(missing[..., None], np.float32("nan"), pixels)
    return np.ascontiguousarray(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32)


def missing_in(pixels: np.ndarray) -> np.ndarray | None:
    """Where the result of `read_pixels` has no data."""
    return None if pixels.dtype == np.uint8 else np.isnan(pixels[..., 0])


def from_side_files(image: Raster) -> str:
    """What files beside an image can change about its pixels, as text for a hash."""
    if image.parts:
        return json.dumps([image.band_names, *map(from_side_files, image.parts)])
    mask = mask_side_file(image.path)
    facts: list[object] = [image.nodata, image.band_names, digest(mask) if os.path.isfile(mask) else None]
    # Runs store this hash, so it stays as it is for files with one nodata value and a quality band's 255.
    if set(image.band_nodata[1:]) - {image.nodata, *ALSO_REAL_VALUES}:
        facts.append(image.band_nodata)
    return json.dumps(facts, default=float)


class ValueRange(NamedTuple):
    low: float
    high: float

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    def __str__(self) -> str:
        return " to ".join(f"{end:.0f}" if 100 <= abs(end) < 1e9 else f"{end:.3g}" for end in self)


def on_grid(area: int) -> tuple[slice, slice]:
    """The index that thins out any window of an image with so many pixels."""
    stride = max(1, round((area / _GRID_POINTS) ** 0.5))
    return np.s_[::stride, ::stride]


def band_ranges(values: np.ndarray) -> np.ndarray:
    """The low and high end [2, bands] of `values` [pixels, bands], apart from NaN. NaN for a band with nothing else."""
    if not len(values):
        return np.full((2, values.shape[1]), np.nan)
    ordered = np.sort(values, axis=0)  # NaN goes last.
    counts = np.count_nonzero(~np.isnan(values), axis=0)
    outliers = (counts * OUTLIERS).astype(int)
    return np.take_along_axis(ordered, np.stack([outliers, counts - 1 - outliers]), axis=0)


class Resampled(Raster):
    """A raster on the grid of a finer one: each pixel takes the value that lies under its centre.

    `footprint` is where its corners are on that grid.
    """

    def __init__(self, source: Raster, grid: Raster, footprint: np.ndarray) -> None:
        self.describe_as(source)
        self.height, self.width = grid.height, grid.width
        self._source = source
        (left, top), (right, bottom) = footprint[:, 0], footprint[:, 2]
        self._rows = _nearest(grid.height, source.height, top, bottom)
        self._columns = _nearest(grid.width, source.width, left, right)

    @property
    def changes_nothing(self) -> bool:
        same_rows = np.array_equal(self._rows, np.arange(self._source.height))
        return same_rows and np.array_equal(self._columns, np.arange(self._source.width))

    def _under(self, window: Window | None) -> tuple[Window, tuple[np.ndarray, ...]]:
        """The source's window, and the index that stretches it."""
        row_span, column_span = (window or self.whole).slices
        rows, columns = self._rows[row_span], self._columns[column_span]
        top, left = int(rows[0]), int(columns[0])
        covered = Window(top, left, int(rows[-1]) + 1 - top, int(columns[-1]) + 1 - left)
        return covered, np.ix_(rows - top, columns - left)

    def read(self, window: Window | None = None) -> np.ndarray:
        covered, index = self._under(window)
        return self._source.read(covered)[index]

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        covered, index = self._under(window)
        hidden = self._source.masked(covered, positions)
        return None if hidden is None else hidden[index]


def _nearest(length: int, source_length: int, start: float, stop: float) -> np.ndarray:
    """For each of `length` pixels, the one of `source_length` between `start` and `stop` that contains its centre."""
    centres = (np.arange(length) + 0.5 - start) * source_length / (stop - start)
    return np.floor(centres.round(_DECIMALS_OF_A_PLACE)).astype(np.intp).clip(0, source_length - 1)


def aligned_to(part: Raster, grid: Raster) -> Raster:
    """Raises unless both cover the same ground.

    Bands that were clipped to one area end within a pixel of the coarser one, so that much is allowed.
    """
    coarseness = max(grid.height / part.height, grid.width / part.width)
    footprint = corners_on(grid, part)
    if footprint is None:
        footprint = corners(grid)
        if not _has_same_aspect(part, grid):
            sizes = f"is {part.height}x{part.width}, and {grid.path.name}, another band, is {grid.height}x{grid.width}"
            raise FileError(part.path, f"{sizes}. Cut all bands to the same view.")
    shift = shift_on_map(grid, part)
    if shift > max(MAX_SHIFT, coarseness):
        where = f"lies {shift:,.0f} pixels from {grid.path.name}, another band, on the map{crs_remark(grid, part)}"
        raise FileError(part.path, f"{where}. Warp all bands to one extent.")
    resampled = Resampled(part, grid, footprint)
    return part if resampled.changes_nothing else resampled


def enlarged_to(image: Raster, mask: Raster) -> Raster:
    """A smaller mask of the same aspect, at the image's size. Any other, and one with a place on a map, stays as it is."""
    if isinstance(image, Pyramid | Level):
        return mask_on(image, mask)
    is_smaller = mask.height < image.height <= _MAX_ENLARGEMENT * mask.height
    if not is_smaller or mask.geo or isinstance(image, VolumeRaster) or not _has_same_aspect(mask, image):
        return mask
    return Resampled(mask, image, corners(image))


def is_grey(image: Raster) -> bool:
    """Whether it is one band that was saved as three equal ones, as many programs save a JPEG."""
    if image.bands != 3 or not isinstance(image, ArrayRaster):
        return False
    pixels = image.read()
    return all(np.array_equal(pixels[..., 0], pixels[..., band]) for band in (1, 2))


def _has_same_aspect(part: Raster, grid: Raster) -> bool:
    """Whether one factor shrinks both sides of `grid` to those of `part`, give or take their rounding."""
    least = max((part.height - 1) / grid.height, (part.width - 1) / grid.width)
    most = min((part.height + 1) / grid.height, (part.width + 1) / grid.width)
    is_cut = part.whole != grid.whole and (part.height == grid.height or part.width == grid.width)
    return least < most and not is_cut


class Cropped(Raster):
    """A window of a raster, in its own place on the map. Closing it leaves the raster open."""

    def __init__(self, source: Raster, window: Window) -> None:
        self.describe_as(source)
        self.height, self.width = window.height, window.width
        self.geo = source.geo and _moved(source.geo, window)
        self._source, self._window = source, window

    def read(self, window: Window | None = None) -> np.ndarray:
        return self._source.read((window or self.whole).inside(self._window))

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        return self._source.masked((window or self.whole).inside(self._window), positions)


def _moved(geo: Geo, window: Window) -> Geo:
    with gdal() as rasterio:
        if geo.transform:
            return replace(geo, transform=window_transform(geo.transform, window))
        point = rasterio.control.GroundControlPoint
        return replace(geo, gcps=[point(p.row - window.top, p.col - window.left, p.x, p.y, p.z) for p in geo.gcps])


class Stacked(Raster):
    """Files as the bands of one image, in the order given, on the grid of the finest and in a type that fits all.

    `names` has one for each file. A band has no data where its own file has none.
    """

    def __init__(self, parts: Sequence[Raster], names: Sequence[str] = ()) -> None:
        grid = max(parts, key=lambda part: (part.whole.area, part.geo is not None))
        self.path, self.geo, self.parts = parts[0].path, grid.geo, tuple(parts)
        self.height, self.width, self.pixel_size = grid.height, grid.width, grid.pixel_size
        self.bands = sum(map(band_count, parts))
        check_limits(self.path, self.height, self.width, self.bands)
        self._aligned = [aligned_to(part, grid) for part in parts]
        types = {np.dtype(np.uint8) if part.palette is not None else part.dtype for part in parts}
        self.dtype = np.result_type(*sorted(types, key=str))
        self.band_names = distinct_names(_band_names(parts, names), self.bands)
        self.band_nodata = tuple(nodata for part in parts for nodata in _nodata_in_stack(part))
        self.has_mask = any(map(can_lack_data, parts))
        if any(part.scaling for part in parts):
            self.scaling = tuple(scaling for part in parts for scaling in _scaling_in_stack(part))

    def read(self, window: Window | None = None) -> np.ndarray:
        return np.concatenate([colors_of(part, part.read(window)) for part in self._aligned], 2, dtype=self.dtype)

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        chosen = range(self.bands) if positions is None else positions
        gaps = []
        first_band = 0
        for part in self._aligned:
            in_part = [band for band in range(band_count(part)) if first_band + band in chosen]
            first_band += band_count(part)
            if in_part and can_lack_data(part):
                _, missing = read_image(part, window, in_part)
                gaps.append(missing)
        return union(gaps)

    def close(self) -> None:
        for part in self.parts:
            part.close()


def _as_bands(parts: list[Raster], names: Sequence[str]) -> list[Raster]:
    """Grey files that were saved as colour are one band each, unless a file has real colours or is called `rgb`."""
    if "rgb" in map(str.lower, names) or not all(part.bands == 1 or is_grey(part) for part in parts):
        return parts
    return [part if part.bands == 1 else _first_band(part) for part in parts]


def _first_band(part: Raster) -> Raster:
    band = ArrayRaster(part.read()[..., 0], part.path)
    band.describe_as(part)
    band.bands, band.transparent = 1, tuple(color[:1] for color in part.transparent)
    part.close()
    return band


def _band_names(parts: Sequence[Raster], names: Sequence[str]) -> list[str]:
    """A file of several bands gives `rgb_1`, `rgb_2` and `rgb_3`."""
    if not names:
        return []
    band_names = []
    for part, name in zip(parts, names, strict=True):
        bands = band_count(part)
        band_names += [name] if bands == 1 else [f"{name}_{number}" for number in range(1, bands + 1)]
    return band_names


def _nodata_in_stack(part: Raster) -> list[float | None]:
    """Only the file itself can say where 0 or 255 is a gap, and which colour a palette's nodata has."""
    if part.palette is not None:
        return [None] * band_count(part)
    return [None if nodata in ALSO_REAL_VALUES else nodata for nodata in nodata_of_bands(part)[: band_count(part)]]


def _scaling_in_stack(part: Raster) -> Sequence[tuple[float, float]]:
    if part.scaling is None or part.palette is not None:
        return [PLAIN] * band_count(part)
    return part.scaling[: band_count(part)]


def open_image(paths: Sequence[Path], names: Sequence[str] = (), spacing: Spacing | None = None) -> Raster:
    """One file as it is, or several as its bands. `names` then has the name of each file's band.

    A volume takes the `spacing` in place of its own.
    """
    with ExitStack() as stack:
        parts = [stack.enter_context(open_raster(path)) for path in paths]
        if len(parts) == 1:
            (image,) = parts
        elif any(isinstance(part, VolumeRaster) for part in parts):
            image = VolumeChannels(parts, names)
        else:
            image = Stacked(_as_bands(parts, names), names)
        stack.pop_all()
    if spacing and isinstance(image, VolumeRaster):
        image.set_spacing(spacing)
    return image
