"""Previews of large images, and of volumes in three planes."""

import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from maskwright.io.colors import colored
from maskwright.io.raster import Raster
from maskwright.io.sample_reader import SampleReader
from maskwright.io.sides import no_larger_than
from maskwright.io.volume import VolumeRaster
from maskwright.schema.classes import IGNORE
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.sample import Sample
from maskwright.schema.spec import shown_bands
from maskwright.schema.volume import Shape3, Spacing
from maskwright.schema.window import Window
from maskwright.support.files import atomic

_MAX_SIDE = 256
"""In voxels, of what is kept."""
_GAP = 4
_RANGE_PERCENT = 1
_MAX_SAMPLED = 1 << 18
PREVIEW_SIDE = 520
"""The longest side of an image on a page."""
_MAX_SIDE_OF_PLANES = 1024
_MID_GREY = 128
_LEVELS_PER_STD = 51
"""So that 2.5 standard deviations on either side of the mean fill the 256 levels."""
_MAX_PHOTO_BANDS = 4
_JPEG_QUALITY = 90
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def as_layer(mask: np.ndarray) -> np.ndarray:
    """Class indices as they are. Masks [classes, height, width] as bits, int8 [height, width, bytes], negative for IGNORE."""
    if mask.ndim == 2:
        return mask
    bits = np.concatenate([(mask == IGNORE).all(0, keepdims=True), mask > 0])
    return np.moveaxis(np.packbits(bits, 0), 0, -1).view(np.int8)


def class_mask(layer: np.ndarray, index: int) -> np.ndarray:
    """One class of a layer of either kind: 1, 0 or IGNORE."""
    if layer.ndim == 2:
        return np.where(layer < 0, np.int8(IGNORE), layer == index)
    byte, bit = divmod(index + 1, 8)
    return np.where(layer[..., 0] < 0, np.int8(IGNORE), (layer[..., byte] >> (7 - bit)) & 1)


def class_areas(layer: np.ndarray, classes: int) -> np.ndarray:
    """The pixels of each, in a layer of either kind."""
    if layer.ndim == 2:
        return np.bincount(layer.ravel() + 1, minlength=classes + 1)[1:]
    return np.array([(class_mask(layer, index) > 0).sum() for index in range(classes)])


def class_map(layer: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """RGBA. Of classes that overlap, the smaller lies on top, and the outlines of all lie over that."""
    if layer.ndim == 2:
        return colored(layer, colors)
    areas = class_areas(layer, len(colors))
    filled, outlines = np.full((2, *layer.shape[:2]), IGNORE, np.int16)
    for index in sorted(np.flatnonzero(areas).tolist(), key=lambda index: -areas[index]):
        mask = class_mask(layer, index) > 0
        filled[mask] = outlines[mask & (cv2.erode(mask.view(np.uint8), _CROSS) == 0)] = index
    return colored(np.where(outlines == IGNORE, filled, outlines), colors)


class ThreePlanes:
    """Collects every n-th voxel of some layers. `photo` has raw values, and the others are as `as_layer` gives them."""

    def __init__(self, shape: Shape3, spacing: Spacing, background: int, side: int) -> None:
        self._shape, self._background, self._side = shape, background, side
        self._extent = np.multiply(shape, spacing)
        self._strides = [math.ceil(size / _MAX_SIDE) for size in shape]
        self._kept: dict[str, np.ndarray] = {}

    def add(self, window: Window, **layers: np.ndarray) -> None:
        """`window` counts the rows of all slices, one below the other."""
        slices, rows = np.divmod(np.arange(window.top, window.top + window.height), self._shape[1])
        columns = np.arange(window.left, window.left + window.width)
        between_slices, between_rows, between_columns = self._strides
        down = np.flatnonzero((slices % between_slices == 0) & (rows % between_rows == 0))[:, None]
        across = np.flatnonzero(columns % between_columns == 0)
        place = slices[down] // between_slices, rows[down] // between_rows, columns[across] // between_columns

        for name, layer in layers.items():
            if name not in self._kept:
                self._kept[name] = np.zeros(
                    (*-(-np.array(self._shape) // self._strides), *layer.shape[2:]), layer.dtype
                )
            self._kept[name][place] = layer[down, across]

    @property
    def layers(self) -> dict[str, np.ndarray]:
        """As an image's: `photo` in RGB."""
        labels = dict(self._kept)
        values = np.nan_to_num(labels.pop("photo").astype(np.float32))
        inside = np.logical_or.reduce([self._has_class(one) for one in labels.values()])
        cuts = _through_most_of(inside)

        low, high = _shown_range(values, inside)
        grey = (self._mosaic(values, cuts, cv2.INTER_LINEAR, gap=high) - low) / max(high - low, 1e-20)
        photo = np.repeat((255 * grey).clip(0, 255).astype(np.uint8)[..., None], 3, 2)
        return {"photo": photo} | {
            name: self._mosaic(one, cuts, cv2.INTER_NEAREST_EXACT, IGNORE) for name, one in labels.items()
        }

    def _has_class(self, layer: np.ndarray) -> np.ndarray:
        if layer.ndim > len(self._shape):
            return np.asarray(layer.any(-1) & (layer[..., 0] >= 0))
        return np.asarray((layer != self._background) & (layer != IGNORE))

    def _mosaic(self, layer: np.ndarray, cuts: list[int], interpolation: int, gap: float) -> np.ndarray:
        """To one scale, with the head up: the first plane above the second, and the third beside that."""
        tall, deep, wide = self._extent
        zoom = (self._side - _GAP) / max(wide + deep, deep + tall)
        tall, deep, wide = np.maximum(1, self._extent * zoom).astype(int).tolist()

        def plane(axis: int, height: int, width: int) -> np.ndarray:
            cut = layer.take(cuts[axis], axis)
            resized = cv2.resize(cut[::-1] if axis else cut, (width, height), interpolation=interpolation)
            return resized.reshape(height, width, *cut.shape[2:])

        mosaic = np.full((deep + _GAP + tall, wide + _GAP + deep, *layer.shape[3:]), gap, layer.dtype)
        mosaic[:deep, :wide] = plane(0, deep, wide)
        mosaic[-tall:, :wide] = plane(1, tall, wide)
        mosaic[-tall:, -deep:] = plane(2, tall, deep)
        return mosaic


def _through_most_of(inside: np.ndarray) -> list[int]:
    if not inside.any():
        return [size // 2 for size in inside.shape]
    return [int(inside.sum(others).argmax()) for others in ((1, 2), (0, 2), (0, 1))]


def _shown_range(values: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """Around the values under the labels, so that soft tissue shows in a CT."""

    def usual(some: np.ndarray) -> np.ndarray:
        return np.percentile(some.ravel()[:: 1 + some.size // _MAX_SAMPLED], [_RANGE_PERCENT, 100 - _RANGE_PERCENT])

    low, high = usual(values)
    if inside.any():
        inner_low, inner_high = usual(values[inside])
        reach = max(inner_high - inner_low, (high - low) / 10)
        low, high = max(min(low, inner_low), inner_low - reach), min(max(high, inner_high), inner_high + reach)
    return float(low), float(high)


class Preview:
    """Every n-th pixel of some layers, collected window by window, with at most `side` pixels on the longer side."""

    def __init__(self, height: int, width: int, side: int) -> None:
        self.stride = math.ceil(max(height, width) / side)
        self._shape = math.ceil(height / self.stride), math.ceil(width / self.stride)
        self.layers: dict[str, np.ndarray] = {}
        self._windows: list[tuple[slice, slice]] = []

    def fill_rest(self, **values: int) -> None:
        """Wherever nothing was added, these layers get these values."""
        is_rest = np.ones(self._shape, bool)
        for window in self._windows:
            is_rest[window] = False
        for name, value in values.items():
            self.layers[name][is_rest] = value

    def add(self, window: Window, **layers: np.ndarray) -> None:
        stride = self.stride
        top, left = math.ceil(window.top / stride), math.ceil(window.left / stride)
        first_row, first_column = top * stride - window.top, left * stride - window.left
        for name, layer in layers.items():
            part = layer[first_row::stride, first_column::stride]
            height, width = part.shape[:2]
            if name not in self.layers:
                self.layers[name] = np.zeros((*self._shape, *layer.shape[2:]), layer.dtype)
            self.layers[name][top : top + height, left : left + width] = part
            self._windows.append(np.s_[top : top + height, left : left + width])


def start_preview(image: Raster, config: ModelConfig, side: int = PREVIEW_SIDE) -> Preview | ThreePlanes:
    if isinstance(image, VolumeRaster):
        return ThreePlanes(image.grid.shape, image.spacing, config.classes.background, min(side, _MAX_SIDE_OF_PLANES))
    return Preview(image.height, image.width, side)


def photo_for(preview: Preview | ThreePlanes, pixels: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Of a volume, the first band as it is, since its range is known only at the end."""
    return pixels[..., 0] if isinstance(preview, ThreePlanes) else as_photo(pixels, config)


def as_photo(pixels: np.ndarray, config: ModelConfig) -> np.ndarray:
    """uint8 RGB. Anything but an 8-bit image is stretched by the training images' spread. No data is black."""
    bands = len(config.bands.chosen)
    shown = shown_bands(config.bands.chosen_names, bands)
    values = pixels if shown == list(range(bands)) else pixels[..., shown]
    if config.bands.dtype != "uint8" or bands > _MAX_PHOTO_BANDS:
        mean, std = np.take(config.mean, shown), np.take(config.std, shown)
        values = _MID_GREY + _LEVELS_PER_STD * (values - mean) / std
    return np.nan_to_num(values).clip(0, 255).astype(np.uint8)


def preview_of(sample: Sample, config: ModelConfig) -> dict[str, np.ndarray]:
    """The layers `photo` and `truth`."""
    with SampleReader.of(no_larger_than(sample, PREVIEW_SIDE), config.classes, config.bands) as reader:
        preview = start_preview(reader.image, config, PREVIEW_SIDE)
        for window in reader.blocks():
            pixels, truth = reader.read(window)
            preview.add(window, photo=photo_for(preview, pixels, config), truth=as_layer(config.classes.masks(truth)))
    return preview.layers


def write_jpeg(path: Path, rgb: np.ndarray) -> None:
    with atomic(path, durable=False) as temporary:
        Image.fromarray(rgb).save(temporary, "JPEG", quality=_JPEG_QUALITY)
