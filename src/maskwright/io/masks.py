"""Mask files as codes and class indices, also those with a file, a plane or a segment for each class or instance."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from maskwright.errors import FileError, some
from maskwright.io.codes import channels, to_indices
from maskwright.io.combinations import Combinations, Stack
from maskwright.io.dicom import DicomLabel, is_dicom_label
from maskwright.io.images import has_value, is_nodata
from maskwright.io.opening import beside_side_files, has_side_file, open_raster
from maskwright.io.pyramid import mask_on
from maskwright.io.raster import Raster, naming_errors
from maskwright.io.volume import VolumeRaster, on_grid_of
from maskwright.schema.classes import GREY, MISSING, TRANSPARENT, UNKNOWN, Classes, Reading, value_of
from maskwright.schema.spec import Layers
from maskwright.schema.window import Window, blocks
from maskwright.support.cache import cache_key, common_cache
from maskwright.support.codecs import histogram, runs
from maskwright.support.files import digest

Kind = Literal["number", "palette", "color"]
Regions = Callable[[Window], Iterable[np.ndarray]]
"""From a window to where each class or object is in it, always in the same order."""
_HALF_LEVEL = 128
_MIN_LEVELS_OF_SOFT_EDGES = 6
_MIN_LAYERS_TO_CACHE = 4


def mask_kind(raster: Raster) -> Kind:
    bands = raster.bands - raster.alpha
    if bands not in (1, 3) and not (raster.bands in (2, 4) and raster.dtype == np.uint8):
        raise FileError(raster.path, f"has {bands} bands. Save a mask as one band of class numbers, or as colours.")
    return "palette" if raster.palette is not None else "color" if bands >= 3 and raster.dtype == np.uint8 else "number"


def stored_codes(raster: Raster, window: Window | None = None) -> np.ndarray:
    """Integers [height, width] as the file has them: numbers, palette indices or colours, as `mask_kind` says.

    Transparent pixels are TRANSPARENT, and those that a mask band hides are MISSING.
    """
    kind, array = mask_kind(raster), raster.read(window)
    if raster.white_is_zero:  # The set bit is the object, however a viewer shows it.
        array = 255 - array
    hidden = raster.masked(window)
    if hidden is not None:  # What lies under a mask band need not be a class number.
        array = np.where(hidden[..., None], array.dtype.type(0), array)
    # A transparent 0 is the background that it would be without its transparency.
    clear = has_value(array, filter(any, raster.transparent))
    if array.shape[2] in (2, 4):
        clear, array = array[..., -1] < (np.iinfo(array.dtype).max + 1) // 2, array[..., :-1]
    if kind == "color":
        packed = np.zeros((*array.shape[:2], 4), np.uint8)
        for channel in range(3):
            packed[..., 2 - channel] = array[..., channel]
        codes = packed.view("<i4")[..., 0]
    else:
        if array.shape[2] == 3 and not np.array_equal(array, array[..., [0, 0, 0]], equal_nan=True):
            raise FileError(raster.path, f"contains {array.dtype} colours. Save it as 8-bit colours, or as one band.")
        codes = _whole_numbers(raster, array[..., 0])
    return _with_code(_with_code(codes, clear, TRANSPARENT), hidden, MISSING)


def _with_code(codes: np.ndarray, where: np.ndarray | None, code: int) -> np.ndarray:
    return codes if where is None or not where.any() else np.where(where, np.int32(code), codes)


def _whole_numbers(raster: Raster, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f" and values.dtype.itemsize <= 2:
        return values
    huge = ~(np.abs(values.astype(np.float64)) < 2**31 - 2)
    # A nodata value that could be a class number stays, and the whole set decides what it means.
    gaps = np.isnan(values) | (is_nodata(values, raster.nodata) & (huge | (values != np.round(values))))
    if (huge & ~gaps).any():
        raise FileError(raster.path, f"contains {values[huge & ~gaps][0]}, which is no class number. Set it as nodata.")
    codes = np.where(gaps, 0, values).astype(np.int32)
    if (fraction := (codes != values) & ~gaps).any():
        raise FileError(
            raster.path, f"contains fractions such as {values[fraction][0]:.4g}. Round them to class numbers."
        )
    codes[gaps] = MISSING
    return codes


def is_grey(colors: np.ndarray) -> np.ndarray:
    return colors == (colors & 255) * GREY


def convert(codes: np.ndarray, kind: Kind, palette: np.ndarray | None, reading: Reading, *, lossy: bool) -> np.ndarray:
    """Stored codes as the data set reads them. ValueError says why a file does not fit that reading."""
    if kind == "color" and lossy and reading != "color":
        return green_levels(codes)
    if reading != "color" and (kind == "number" or (kind == "palette" and reading == "index")):
        return codes
    special = codes <= TRANSPARENT if codes.dtype.itemsize >= 4 else np.False_
    colors = np.where(special, 0, codes).astype(np.int32)
    if kind == "palette":
        assert palette is not None
        colors = palette.astype(np.int32)[colors]
    elif kind == "number":
        if colors.min() < 0 or colors.max() > 255:
            raise ValueError("contains numbers where the other masks contain colours. Save all masks in one form.")
        colors *= GREY
    if reading != "color":
        if not is_grey(colors).all():
            raise ValueError("contains colours where class numbers are expected. Save all masks in one form.")
        colors &= 255
    return np.where(special, codes, colors)


def codes_as_read(codes: np.ndarray, mask: Raster, reading: Reading) -> np.ndarray:
    """The `stored_codes` of a mask, as a set with this reading has them."""
    kind = mask_kind(mask)
    try:
        return convert(codes, kind, mask.palette, reading, lossy=mask.lossy)
    except ValueError as error:
        raise FileError(mask.path, str(error)) from None


def indices_of(codes: np.ndarray, mask: Raster, classes: Classes) -> np.ndarray:
    codes = codes_as_read(codes, mask, classes.reading)
    indices = to_indices(classes, codes)
    if indices.min() == UNKNOWN:
        strays = (value_of(code, classes.reading) for code in np.unique(codes[indices == UNKNOWN]).tolist())
        raise FileError(mask.path, f"contains {some(strays)}, which is no known class. Leave it out with --ignore.")
    return indices


def green_levels(colors: np.ndarray) -> np.ndarray:
    """The grey levels of an image that compression has tinted."""
    return np.where(colors > TRANSPARENT, colors >> 8 & 255, colors)


def read_indices(mask: Raster, classes: Classes, window: Window | None = None) -> np.ndarray:
    """int16 class indices [height, width] of a mask that belongs to no sample, such as a predicted one."""
    return indices_of(stored_codes(mask, window), mask, classes)


def region_of(mask: Raster, window: Window | None = None) -> np.ndarray:
    """Where a mask of one class is set. Raises FileError if it contains more than one."""
    codes = stored_codes(mask, window)
    is_color = mask_kind(mask) == "color"
    if mask.lossy:
        return (channels(codes).max(2) if is_color else codes) >= _HALF_LEVEL
    region = codes != 0
    if codes.dtype.itemsize >= 4:
        visible = codes > TRANSPARENT
        if is_color and not np.all(visible):  # Strokes of any colour on nothing.
            return visible
        region &= visible
    if mask.nodata is not None and mask.nodata not in (1, 255):
        region &= codes != mask.nodata
    values = codes.ravel()[np.flatnonzero(region)]
    if not len(values) or values.min() == values.max():
        return region
    levels = green_levels(codes) if is_color else codes
    distinct = len(np.unique(values))
    is_a_speck = len(values) <= 4 * distinct  # It is all edge, and may not reach 255.
    has_soft_edges = (levels.max() == 255 or is_a_speck) and distinct >= _MIN_LEVELS_OF_SOFT_EDGES
    if has_soft_edges and mask.palette is None:
        return levels >= _HALF_LEVEL
    raise FileError(
        mask.path, "contains several values, where the other masks contain one class each. Save it like them."
    )


def opaque_in(mask: Raster, window: Window) -> np.ndarray:
    """Where a cut-out is at least half opaque."""
    if not mask.alpha:
        raise FileError(mask.path, "has no alpha, where the other masks are cut-outs. Save it like them.")
    alpha = mask.read(window)[..., -1]
    return np.asarray(alpha > np.iinfo(alpha.dtype).max // 2)


def planes_of(mask: Raster, count: int, window: Window) -> Iterable[np.ndarray]:
    if mask.bands != count:
        raise FileError(mask.path, f"has {mask.bands} planes, where the other masks have {count}. Save it like them.")
    planes = mask.read(window)
    values = planes[planes != 0]
    if len(values) and not (values.min() == values.max() and values[0] in (1, 255)):
        raise FileError(mask.path, "contains other values than 0 and 1 in its planes. Round them.")
    return (planes[..., plane] != 0 for plane in range(count))


class Overlay:
    """Regions drawn on each other, small over large, as their areas in the whole image rank them.

    With `combinations`, none covers another, and a pixel's code is the number of its combination.
    """

    def __init__(
        self,
        regions: Regions,
        codes: Sequence[int],
        whole: Window,
        combinations: Combinations | None,
        *,
        elsewhere: int = 0,
    ) -> None:
        self._regions, self._whole, self._combinations = regions, whole, combinations
        self._codes = np.array([elsewhere, *codes], np.int32)
        self._last: tuple[Window, np.ndarray] | None = None
        self.covered: Counter[tuple[int, int]] = Counter()
        """The pixels so far in which one code lay over another."""

    def draw_whole(self) -> None:
        """Draw once for all windows, so that the regions are read only once."""
        self._last = self._whole, self._draw(self._whole)

    def codes(self, window: Window) -> np.ndarray:
        return self.numbers(window) if self._combinations else self._codes[self.numbers(window)]

    def numbers(self, window: Window) -> np.ndarray:
        """int32: the number, from 1, of the region that is on top, or 0."""
        if self._last is None or self._last[0] not in (window, self._whole):
            self._last = window, self._draw(window)
        drawn, on_top = self._last
        return on_top[window.seen_from(drawn).slices].astype(np.int32)

    def _draw(self, window: Window) -> np.ndarray:
        whole_areas = None if window == self._whole else self._whole_areas
        areas = np.full(len(self._codes), np.iinfo(np.int64).max)
        on_top = np.zeros(window.area, np.min_scalar_type(len(self._codes)))
        stack = Stack(window.area if self._combinations else 0)
        for number, region in enumerate(self._regions(window), 1):
            inside = np.flatnonzero(region)
            areas[number] = len(inside) if whole_areas is None else whole_areas[number - 1]
            below = on_top[inside]
            if self._combinations:
                stack.add(int(self._codes[number]), inside)
            for other, pixels in zip(*histogram(below[below > 0]), strict=True):
                top, under = self._codes[[number, other] if areas[number] <= areas[other] else [other, number]].tolist()
                if top != under:
                    self.covered[top, under] += int(pixels)
            on_top[inside[areas[number] <= areas[below]]] = number
        drawn = on_top.reshape(window.height, window.width)
        return self._combinations.numbers(stack, self._codes[drawn]) if self._combinations else drawn

    @cached_property
    def _whole_areas(self) -> np.ndarray:
        windows = blocks(self._whole.height, self._whole.width)
        return np.sum([[np.count_nonzero(region) for region in self._regions(block)] for block in windows], axis=0)


def number_regions(values: np.ndarray) -> np.ndarray:
    """int32: a number of its own for each connected region of a value above 0. Other pixels stay as they are."""
    numbers = values.astype(np.int32)
    taken = 0
    for value in np.unique(values[values > 0]).tolist():
        inside = values == value
        regions, found = connected_regions(inside)
        numbers[inside] = regions[inside] + taken
        taken += found
    return numbers


def connected_regions(inside: np.ndarray) -> tuple[np.ndarray, int]:
    """int32 numbers from 1, and how many there are, in an image or a volume. Corners connect."""
    if inside.ndim == 2:
        with_background, regions = cv2.connectedComponents(inside.view(np.uint8))
        return regions, with_background - 1
    from scipy import ndimage

    return ndimage.label(inside, np.ones((3, 3, 3)))


def bounding_box(inside: np.ndarray) -> Window:
    """Of a boolean mask. It has no area if the mask is empty."""
    left, top, width, height = cv2.boundingRect(inside.view(np.uint8))
    return Window(top, left, height, width)


def object_numbers(codes: np.ndarray, void: Sequence[int]) -> np.ndarray:
    """int32: each object's own number, 0 for the background, and MISSING for no label."""
    numbers = codes.astype(np.int32)
    numbers[numbers == TRANSPARENT] = 0
    return np.where(np.isin(numbers, void), np.int32(MISSING), numbers) if void else numbers


class LayerOverlay(Overlay):
    """Of a file for each region. Many are decoded only once, for the scan and for training: their drawing is cached."""

    def __init__(
        self, paths: Sequence[Path], codes: Sequence[int], image: Raster, combinations: Combinations | None
    ) -> None:
        super().__init__(
            lambda window: (_layer_region(path, image, window) for path in paths), codes, image.whole, combinations
        )
        self._paths = paths

    def _draw(self, window: Window) -> np.ndarray:
        key = self._key() if window == self._whole and not self._combinations else None
        stored = common_cache().get(key) if key else None
        if stored is not None:
            covered, drawing = np.split(stored[1:], [3 * stored[0]])
            self.covered = Counter({(top, under): pixels for top, under, pixels in covered.reshape(-1, 3).tolist()})
            return np.repeat(*drawing.reshape(2, -1)).reshape(window.height, window.width)
        on_top = super()._draw(window)
        if key:
            starts, lengths = runs(on_top.ravel())
            covered = np.ravel([(*pair, pixels) for pair, pixels in self.covered.items()])
            common_cache().put(key, np.r_[len(self.covered), covered, on_top.ravel()[starts], lengths].astype(np.int32))
        return on_top

    def _key(self) -> str | None:
        if len(self._paths) < _MIN_LAYERS_TO_CACHE or any(map(has_side_file, beside_side_files(self._paths))):
            return None
        try:
            return cache_key("covered layers", digest(*self._paths), self._codes, self._whole)
        except OSError:  # Decoding names the file and the cause.
            return None


def _layer_region(path: Path, image: Raster, window: Window) -> np.ndarray:
    """Where the mask is set. It must have the image's size, unless that is a slide."""
    with open_raster(path) as file:
        mask, whole = mask_on(image, file), image.whole
        if mask.whole != whole:
            sizes = f"is {mask.height}x{mask.width} (height x width), but its image is {whole.height}x{whole.width}"
            raise FileError(path, f"{sizes}. Export the labels again at the image's size.")
        return region_of(mask, window)


def segment_names(path: Path) -> tuple[str, ...] | None:
    """Of a DICOM SEG, an RTSTRUCT or a `.seg.nrrd`. None for any other file."""
    if is_dicom_label(path):
        with naming_errors(path):
            return tuple(DicomLabel(path).names.values())
    if path.suffix.lower() not in (".nrrd", ".nhdr"):
        return None
    with open_raster(path) as mask:
        if not isinstance(mask, VolumeRaster):
            return None
        is_empty_segmentation = path.stem.lower().endswith(".seg") and not mask.file.segments and not mask.voxels.any()
        return tuple(segment.name for segment in mask.file.segments) or (() if is_empty_segmentation else None)


def segment_regions(path: Path, image: VolumeRaster) -> Iterator[np.ndarray]:
    """In the order of `segment_names`."""
    with naming_errors(path):
        if is_dicom_label(path):
            yield from DicomLabel(path).regions(image.grid)
        else:
            mask = _open_on(image, path)
            yield from (mask.voxels[..., segment.layer] == segment.value for segment in mask.file.segments)


def layer_regions(layers: Layers, image: VolumeRaster) -> Iterator[np.ndarray]:
    return (region_of(_open_on(image, layer.path)) for layer in layers.items)


def _open_on(image: VolumeRaster, path: Path) -> VolumeRaster:
    """The image is told what there is to say of the fit."""
    mask = on_grid_of(image, open_raster(path))
    assert isinstance(mask, VolumeRaster)
    image.warnings += mask.warnings
    image.was_resampled |= mask.was_resampled
    return mask
