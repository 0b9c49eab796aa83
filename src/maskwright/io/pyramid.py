"""`Pyramid`, an image that is stored at several resolutions; that image at any downsample; and where its tissue is."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from maskwright.io.raster import PixelSize, Positions, Raster
from maskwright.io.volume import MICRON
from maskwright.schema.plan import ModelSpec
from maskwright.schema.sample import Slide
from maskwright.schema.window import Window, block_side, blocks, middle

_MAX_PADDING = 0.1
"""Philips pads or cuts one side of a level."""
_OVERVIEW_SIDE = 2048
_MAX_CV_BANDS = 4
_MAX_CHECKED_SIDE = 4096
_CHECKED_EDGES = 16
_DARKEST_GLASS = 200
_MAX_TINT = 16
_GLASS_PERCENTILE = 90
_MIN_STAIN = 5
"""Grey levels below the glass, in any band."""


class Pyramid(Raster):
    """A whole slide or an OME-Zarr image. It reads level 0, and `at` gives it at any other size."""

    def __init__(self, levels: Sequence[Raster]) -> None:
        """`levels` are those that are stored, the finest first."""
        self.describe_as(levels[0])
        self.levels, self.height, self.width = tuple(levels), levels[0].height, levels[0].width
        self.downsamples = tuple(_downsample_of(level, self) for level in levels)

    @property
    def microns(self) -> float | None:
        """On the side of a pixel of level 0."""
        size = self.pixel_size
        return math.sqrt(size.height * size.width) if size and size.unit == MICRON else None

    def downsample_for(self, spec: ModelSpec) -> float:
        """At which a model sees it: 1 for a model that did not train on slides."""
        return Slide(self.microns, self.downsamples).downsample_for(spec.microns, spec.downsample)

    def at(self, downsample: float, *, nearest: bool = False) -> "Level":
        """Shrinking averages, unless the values are labels, for which it must take the `nearest`."""
        return Level(self, downsample, nearest=nearest)

    def halved_to(self, side: int) -> int:
        """The least power of two at which it has no longer side."""
        return 1 << (math.ceil(max(self.height, self.width) / side) - 1).bit_length()

    def overview(self, side: int = _OVERVIEW_SIDE) -> "Level":
        """With no side longer than this."""
        return self.at(math.ceil(max(self.height, self.width) / side))

    def read(self, window: Window | None = None) -> np.ndarray:
        return self.levels[0].read(window)

    def close(self) -> None:
        for level in self.levels:
            level.close()


def _downsample_of(level: Raster, full: Raster) -> float:
    """Writers round a level's size up or down, so a whole number that gives this size is the true factor."""
    ratio = max(full.height, full.width) / max(level.height, level.width)
    for whole in (2 ** round(math.log2(ratio)), round(ratio)):
        errors = abs(full.height / whole - level.height), abs(full.width / whole - level.width)
        if errors[full.width > full.height] <= 1 or (min(errors) <= 1 and abs(ratio / whole - 1) < _MAX_PADDING):
            return float(whole)
    return ratio


def size_at(height: int, width: int, downsample: float) -> tuple[int, int]:
    return math.ceil(height / downsample), math.ceil(width / downsample)


class Level(Raster):
    """Pixel `i` covers those of level 0 from `i * downsample` on, so the last may reach past the edge.

    It is read from the coarsest stored level that is no coarser. Closing it closes the pyramid.
    """

    def __init__(self, pyramid: Pyramid, downsample: float, *, nearest: bool = False) -> None:
        self.describe_as(pyramid)
        self.pyramid, self.downsample, self._nearest = pyramid, downsample, nearest or pyramid.palette is not None
        self.height, self.width = size_at(pyramid.height, pyramid.width, downsample)
        if size := pyramid.pixel_size:
            self.pixel_size = PixelSize(size.height * downsample, size.width * downsample, size.unit)
        index = max(0, sum(stored <= downsample * (1 + 1e-3) for stored in pyramid.downsamples) - 1)
        self._stored, self._step = pyramid.levels[index], downsample / pyramid.downsamples[index]

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or self.whole
        if self._step == 1:
            return self._padded(window)
        whole = np.empty((window.height, window.width, self.bands), self.dtype)
        resample = self._picked if self._nearest else self._averaged
        for block in blocks(window.height, window.width, max(1, int(block_side(self.bands) / max(self._step, 1)))):
            whole[block.slices] = resample(block.inside(window))
        return whole

    def under_centres(self, size: Sequence[int] = (), downsample: float = 1) -> list[np.ndarray]:
        """Its row and its column under the centre of each of the slide's at this downsample. `size` is the slide's then."""
        return [
            ((np.arange(length) + 0.5) * downsample / self.downsample).astype(int).clip(max=own - 1)
            for length, own in zip(size or self.pyramid.whole[2:], self.whole[2:], strict=True)
        ]

    def _padded(self, window: Window) -> np.ndarray:
        """Of the stored level, whose last row and column repeat."""
        stored = self._stored
        top, left = min(window.top, stored.height - 1), min(window.left, stored.width - 1)
        height, width = min(window.height, stored.height - top), min(window.width, stored.width - left)
        pixels = stored.read(Window(top, left, height, width))
        lacking = (0, window.height - height), (0, window.width - width), (0, 0)
        return pixels if (height, width) == window[2:] else np.pad(pixels, lacking, "edge")

    def _picked(self, window: Window) -> np.ndarray:
        rows, columns = (((np.arange(one.start, one.stop) + 0.5) * self._step).astype(int) for one in window.slices)
        top, left = int(rows[0]), int(columns[0])
        pixels = self._padded(Window(top, left, int(rows[-1]) + 1 - top, int(columns[-1]) + 1 - left))
        return pixels[rows - top][:, columns - left]

    def _averaged(self, window: Window) -> np.ndarray:
        """Squares of whole pixels are averaged, and what is left of the step is interpolated."""
        box = max(1, int(self._step))
        rest = self._step / box
        first = (np.array(window[:2]) + 0.5) * rest - 0.5
        start = np.floor(first).clip(min=0).astype(int)
        size = np.ceil(first + (np.array(window[2:]) - 1) * rest).astype(int) + 1 - start
        pixels = self._padded(Window(*(start * box).tolist(), *(size * box).tolist()))
        if pixels.dtype not in (np.uint8, np.uint16):
            pixels = pixels.astype(np.float32)
        top, left = first - start
        to_source = np.array([[rest, 0, left], [0, rest, top]])
        parts = []
        for band in range(0, self.bands, _MAX_CV_BANDS):
            part = pixels[..., band : band + _MAX_CV_BANDS]
            part = cv2.resize(part, size[::-1].tolist(), interpolation=cv2.INTER_AREA)
            if rest != 1:
                flags, shape = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (window.width, window.height)
                part = cv2.warpAffine(part, to_source, shape, flags=flags, borderMode=cv2.BORDER_REPLICATE)
            parts.append(part)
        return np.dstack(parts)

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        """Only a mask of one level, from GDAL, can have a mask band."""
        if not self.has_mask:
            return None
        hidden = Pyramid([Computed(self._stored, lambda part: self._stored.masked(part, positions), bool)])
        return hidden.at(self._step, nearest=True).read(window or self.whole)[..., 0]

    def close(self) -> None:
        self.pyramid.close()


def at_a_glance(image: Raster, side: int) -> Raster:
    """Some of a slide's pixels, from all over it, with no side longer than this. Any other image as it is."""
    return image.at(image.overview(side).downsample, nearest=True) if isinstance(image, Pyramid) else image


class Computed(Raster):
    """One band on the grid of a raster, from a function of a window."""

    def __init__(self, grid: Raster, values: Callable[[Window], Any], dtype: type) -> None:
        self.path, self.height, self.width, self.bands = grid.path, grid.height, grid.width, 1
        self.dtype, self._values = np.dtype(dtype), values

    def read(self, window: Window | None = None) -> np.ndarray:
        return self._values(window or self.whole)[..., None]


def mask_on(slide: Raster, mask: Raster) -> Raster:
    """A mask of all of a slide, of any size, on its grid. One of another aspect stays as it is, as does any other image's."""
    if not isinstance(slide, Pyramid | Level):
        return mask
    full, downsample = (slide.pyramid, slide.downsample) if isinstance(slide, Level) else (slide, 1)
    own = _downsample_of(mask, full)
    is_of_all = max(abs(full.height / own - mask.height), abs(full.width / own - mask.width)) <= (own > 1)
    if not is_of_all or own < 1 or own == downsample == 1:
        return mask
    placed = labels_at(mask, downsample / own)
    placed.height, placed.width = slide.height, slide.width
    return placed


def labels_at(mask: Raster, downsample: float) -> Level:
    """Some writers average a mask's levels as they do an image's, which makes up classes. Those are passed over."""
    if not isinstance(mask, Pyramid):
        return Pyramid([mask]).at(downsample, nearest=True)
    level = mask.at(downsample, nearest=True)
    if downsample < min(mask.downsamples[1:], default=math.inf) or not _is_averaged(mask):
        return level
    finest = Pyramid(mask.levels[:1])
    finest.describe_as(mask)
    return finest.at(downsample, nearest=True)


def _is_averaged(mask: Pyramid) -> bool:
    """Whether its coarsest level has a value at an edge that level 0 lacks around there."""
    coarse, downsample = mask.levels[-1], mask.downsamples[-1]
    window = middle(blocks(coarse.height, coarse.width, _MAX_CHECKED_SIDE))
    values = coarse.read(window)
    edges = np.argwhere((values[:, 1:] != values[:, :-1]).any(2))
    for row, column in edges[:: max(1, len(edges) // _CHECKED_EDGES)].tolist():
        top, left = ((np.add(window[:2], (row, column)) - 1) * downsample).astype(int).tolist()
        around = Window(top, left, round(3 * downsample), round(4 * downsample)).shared_with(mask.whole)
        fine = mask.read(around or Window(0, 0, 1, 1))
        if not all((fine == value).all(2).any() for value in values[row, column : column + 2]):
            return True
    return False


class CoarseMask(NamedTuple):
    cells: np.ndarray
    """Booleans: whether each square of a slide may have any tissue, or any label."""
    stride: float
    """The side of a square, in pixels of level 0."""

    @classmethod
    def all_of(cls, slide: Pyramid) -> Self:
        return cls(np.ones((1, 1), bool), 2 * max(slide.height, slide.width))

    def is_in(self, window: Window, downsample: float = 1) -> bool:
        """Whether a window of the slide at this downsample has any."""
        scale = downsample / self.stride
        rows, columns = (slice(int(one.start * scale), math.ceil(one.stop * scale)) for one in window.slices)
        return bool(self.cells[rows, columns].any())

    def under(self, window: Window, downsample: float) -> np.ndarray:
        """For each pixel in a window of the slide at this downsample, by its centre."""
        rows, columns = (
            ((np.arange(span.start, span.stop) + 0.5) * downsample / self.stride).astype(int) for span in window.slices
        )
        return self.cells.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def tissue_of(slide: Pyramid) -> CoarseMask:
    """Only bright, grey glass is blank. Whatever is a little darker in any band is tissue, and so is all of a dark image."""
    if slide.dtype != np.uint8 or slide.bands - slide.alpha != 3:
        return CoarseMask.all_of(slide)
    overview = slide.overview()
    pixels = overview.read()[..., :3]
    sampled = pixels[::4, ::4].reshape(-1, 3)
    bright = sampled[(sampled.min(1) >= _DARKEST_GLASS) & (np.ptp(sampled, axis=1) <= _MAX_TINT)]
    if not len(bright):
        return CoarseMask.all_of(slide)
    glass = np.percentile(bright, _GLASS_PERCENTILE, axis=0)
    is_stained = (pixels <= (glass - _MIN_STAIN).astype(np.uint8)).any(2)
    return CoarseMask(cv2.dilate(is_stained.view(np.uint8), np.ones((3, 3), np.uint8)) > 0, overview.downsample)
