"""The only way to a sample's pixels and labels, for `check`, training and scoring alike."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from maskwright.rasters.base import Raster
from maskwright.rasters.composed import Cropped, open_image
from maskwright.rasters.images import missing_in, read_image, read_pixels
from maskwright.rasters.label_pixels import LabelPixels, open_label, open_mask
from maskwright.rasters.volume_rasters import VolumeRaster, on_grid_of, shape_of
from maskwright.rasters.writing import assemble
from maskwright.schema.bands import Bands
from maskwright.schema.classes import IGNORE, MISSING, Classes
from maskwright.schema.cut import Side
from maskwright.schema.sample import Sample, Sources
from maskwright.schema.window import Window, strips


class Stored(NamedTuple):
    """A window as the files have it, before bands are chosen and classes are known."""

    pixels: np.ndarray
    missing: np.ndarray | None
    codes: np.ndarray
    """MISSING where the image has no data."""
    whole_label: np.ndarray
    """The codes as the label has them, also there."""


class SampleReader(ExitStack):
    """The open files of one sample. Windows count from the sample's own corner.

    Where the image has no data there is no label, whatever the label's file contains there.
    """

    image: Raster
    """The sample's window of its image, or of its mask if it has no image."""

    def __init__(self, sources: Sources, classes: Classes, bands: Bands | None) -> None:
        super().__init__()
        self._sources, self._classes, self._bands = sources, classes, bands
        if sources.images:
            frame = open_image(sources.images, sources.band_names, sources.spacing)
        else:
            assert sources.label is not None
            frame = open_mask(sources.label)
            if sources.spacing and isinstance(frame, VolumeRaster):
                frame.set_spacing(sources.spacing)
        self._frame = self.enter_context(frame)
        self._under_label = frame
        """The raster whose grid the label is read on."""
        self._look_at(frame.whole, None)

    def _look_at(self, window: Window, side: Side | None) -> None:
        self._window, self._side = window, side
        self.image = self._frame if window == self._frame.whole else Cropped(self._frame, window)

    def turn_to(self, sample: Sample) -> Self:
        """Another sample of the same files."""
        self._look_at(sample.window, sample.side)
        return self

    @classmethod
    def of(cls, sample: Sample, classes: Classes, bands: Bands) -> Self:
        return cls(sample.sources, classes, bands).turn_to(sample)

    @classmethod
    def as_stored(cls, sources: Sources, drawn: Mapping[str, int]) -> Self:
        """For the scan, which only asks for `stored` windows. `drawn` is the code of each name that shapes have."""
        return cls(sources, Classes(items=(), table={}, drawn=dict(drawn)), None)

    @cached_property
    def label(self) -> LabelPixels:
        assert self._sources.label is not None
        if not self._sources.images and self._sources.label.is_plain_mask:
            return LabelPixels.of_mask(self._frame)
        return self.enter_context(open_label(self._sources.label, self._under_label, self._classes.drawn))

    def move_onto(self, image: Raster, role: str) -> None:
        """For a mask that comes without its image: if it is a volume, read it on the grid of this one."""
        self.image = on_grid_of(image, self._frame, role)
        self._window = self.image.whole
        if isinstance(image, VolumeRaster):
            self._under_label = image

    def blocks(self) -> list[Window]:
        return strips(self.image.height, self.image.width, self.image.bands)

    def pixels(self, window: Window | None = None) -> np.ndarray:
        """The chosen bands, [height, width, bands]: uint8 as stored, or else float32 with NaN where there is no data."""
        assert self._bands is not None
        return read_pixels(self.image, self._bands, window)

    def labels(self, window: Window | None = None, pixels: np.ndarray | None = None) -> np.ndarray:
        """int16 class indices, and IGNORE for no label. Passing the window's `pixels` saves reading them again."""
        window = window or self.image.whole
        if self._sources.label is None:
            return np.full((window.height, window.width), IGNORE, np.int16)
        if pixels is None and self._sources.images:
            pixels = self.pixels(window)
        missing = None if pixels is None else missing_in(pixels)
        labels = self.label.to_indices(_only_with_data(self._codes(window), missing), self._classes)
        if self._side is None:
            return labels
        return np.where(self._side.keeps(window.inside(self._window)), labels, np.int16(IGNORE))

    def all_labels(self) -> np.ndarray:
        """[height, width], or for a volume [slices, rows, columns]."""
        labels = assemble(((block, self.labels(block)) for block in self.blocks()), self.image)
        return labels.reshape(shape_of(self.image))

    def read(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Pixels and labels."""
        pixels = self.pixels(window)
        return pixels, self.labels(window, pixels)

    def numbers(self, window: Window, labels: np.ndarray) -> np.ndarray:
        """int32: a number for each object that is the same in every window, and 0 for the background and no label.

        `labels` are the window's. If they are no objects, all is 0. A crowd is IGNORE.
        """
        if not self._sources.has_objects:
            return np.zeros(labels.shape, np.int32)
        is_object = (labels != IGNORE) & (labels != self._classes.background)
        return np.where(is_object, self.stored_objects(window), 0)

    def stored_objects(self, window: Window) -> np.ndarray:
        if self.label.objects is None:
            return np.zeros((window.height, window.width), np.int32)
        return self.label.objects(window.inside(self._window))

    def stored(self, window: Window, positions: Sequence[int] | None = None) -> Stored:
        """With the `positions` of the chosen bands, gaps in the others do not count."""
        pixels, missing = read_image(self.image, window, positions)
        codes = self._codes(window)
        return Stored(pixels, missing, _only_with_data(codes, missing), codes)

    def _codes(self, window: Window) -> np.ndarray:
        return self.label.codes(window.inside(self._window))


def _only_with_data(codes: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    return codes if missing is None else np.where(missing, np.int32(MISSING), codes)
