"""An open label of any form, as codes and as class indices. Only `SampleReader` uses this."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np

from maskwright.errors import FileError, some
from maskwright.rasters.base import Raster
from maskwright.rasters.drawing import painter
from maskwright.rasters.labels import codes_as_read, indices_of, stored_codes
from maskwright.rasters.layer_files import layer_region
from maskwright.rasters.raster import open_raster
from maskwright.rasters.regions import Overlay, number_regions, object_numbers, opaque_in, planes_of
from maskwright.rasters.volume_labels import layer_regions, segment_regions
from maskwright.rasters.volume_rasters import AS_CHANNELS, VolumeRaster, on_grid_of, shape_of
from maskwright.schema.classes import IGNORE, MISSING, UNKNOWN, Classes, value_of
from maskwright.schema.mask_forms import Cutout, Empty, Layers, Legend, Numbered, Planes, Segments
from maskwright.schema.sample import Label
from maskwright.schema.window import Window

Read = Callable[[Window], np.ndarray]


@dataclass(frozen=True)
class LabelPixels:
    codes: Read
    objects: Read | None = None
    """A number above 0 for each object, if the label tells them apart."""
    file: Raster | None = None
    """The mask file, if there is just one."""
    is_as_stored: bool = False
    """Whether the codes are the file's own, so that its palette and its noise bear on them."""
    is_empty: bool = False
    overlay: Overlay | None = None

    @classmethod
    def of_mask(cls, mask: Raster) -> Self:
        return cls(partial(stored_codes, mask), file=mask, is_as_stored=True)

    def to_indices(self, codes: np.ndarray, classes: Classes) -> np.ndarray:
        if self.is_empty:
            return np.where(codes == MISSING, IGNORE, classes.background).astype(np.int16)
        if self.file and self.is_as_stored:
            return indices_of(codes, self.file, classes)
        return classes.to_indices(codes)


@contextmanager
def open_label(label: Label, image: Raster, drawn: Mapping[str, int]) -> Iterator[LabelPixels]:
    """`drawn` is the code of each name that shapes, layers and legends have."""
    form = label.form
    if isinstance(image, VolumeRaster) and isinstance(form, Layers | Segments):
        found = layer_regions(form, image) if isinstance(form, Layers) else segment_regions(label.path, image)
        overlay = Overlay(lambda _: found, [drawn[name] for name in label.names or ()], image.whole)
        overlay.draw_whole()
        yield LabelPixels(overlay.codes, objects=overlay.numbers, overlay=overlay)
    elif isinstance(form, Segments):
        raise FileError(label.path, "holds segments of a volume, but its image is one picture. Add the other slices.")
    elif label.shapes is not None and isinstance(image, VolumeRaster):
        raise FileError(label.path, f"holds flat shapes, but its image is a volume. Export a mask. {AS_CHANNELS}")
    elif label.shapes is not None:
        codes = painter(label, image, [drawn[shape.name] for shape in label.shapes])
        numbers = [IGNORE if shape.is_crowd else number for number, shape in enumerate(label.shapes, 1)]
        yield LabelPixels(codes, objects=painter(label, image, numbers))
    elif isinstance(form, Empty):
        yield LabelPixels(lambda window: np.zeros((window.height, window.width), np.int32), is_empty=True)
    elif isinstance(form, Layers):
        regions = partial(_layer_regions, form, image)
        overlay = Overlay(regions, [drawn[layer.name] for layer in form.items], image.whole)
        yield LabelPixels(overlay.codes, objects=overlay.numbers, overlay=overlay)
    else:
        with open_mask(label) as mask:
            yield _of_one_file(on_grid_of(image, mask), form, drawn)


def open_mask(label: Label) -> Raster:
    return open_raster(label.path, pages_as_bands=isinstance(label.form, Planes))


def _of_one_file(
    mask: Raster, form: Planes | Legend | Numbered | Cutout | None, drawn: Mapping[str, int]
) -> LabelPixels:
    if isinstance(form, Planes):
        elsewhere = MISSING if form.complete else 0
        overlay = Overlay(partial(planes_of, mask, form.count), form.values, mask.whole, elsewhere=elsewhere)
        return LabelPixels(overlay.codes, file=mask, overlay=overlay)
    if isinstance(form, Legend):
        return LabelPixels(partial(_by_legend, mask, form, drawn), file=mask)
    if isinstance(form, Numbered):
        numbers = partial(_numbers, mask, form)
        objects = _by_region(numbers, mask) if form.by_region else numbers
        return LabelPixels(lambda window: _one_class(numbers(window)), objects=objects, file=mask)
    if isinstance(form, Cutout):
        return LabelPixels(lambda window: opaque_in(mask, window) * np.uint8(255), file=mask)
    return LabelPixels.of_mask(mask)


def _layer_regions(layers: Layers, image: Raster, window: Window) -> Iterator[np.ndarray]:
    return (layer_region(layer.path, image.whole, window) for layer in layers.items)


def _by_legend(mask: Raster, legend: Legend, drawn: Mapping[str, int], window: Window) -> np.ndarray:
    stored = codes_as_read(stored_codes(mask, window), mask, legend.reading)
    codes = Classes(items=(), table={code: drawn[name] for code, name in legend.names}).to_indices(stored)
    if codes.min() == UNKNOWN:
        strays = some(value_of(code, legend.reading) for code in np.unique(stored[codes == UNKNOWN]).tolist())
        raise FileError(mask.path, f"holds {strays}, which the class file beside it does not list. Add it there.")
    return np.where(codes == IGNORE, np.int32(MISSING), codes)


def _numbers(mask: Raster, form: Numbered, window: Window) -> np.ndarray:
    return object_numbers(codes_as_read(stored_codes(mask, window), mask, form.reading), form.void)


def _by_region(values: Read, mask: Raster) -> Read:
    """The whole mask is numbered at once, so that a region has the same number in every window."""
    numbers = cache(lambda: number_regions(values(mask.whole).reshape(shape_of(mask))).reshape(-1, mask.width))
    return lambda window: numbers()[window.slices]


def _one_class(numbers: np.ndarray) -> np.ndarray:
    return np.where(numbers == MISSING, numbers, numbers != 0)
