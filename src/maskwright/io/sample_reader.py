"""`SampleReader`, the only way to a sample's pixels and labels, for `check`, training and scoring alike."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from maskwright.errors import FileError, some
from maskwright.io.codes import to_indices
from maskwright.io.combinations import Combinations
from maskwright.io.images import Cropped, can_lack_data, enlarged_to, missing_in, open_image, read_image, read_pixels
from maskwright.io.masks import (
    LayerOverlay,
    Overlay,
    codes_as_read,
    indices_of,
    layer_regions,
    number_regions,
    object_numbers,
    opaque_in,
    planes_of,
    segment_regions,
    stored_codes,
)
from maskwright.io.opening import open_raster
from maskwright.io.pyramid import CoarseMask, Level, Pyramid, labels_at, mask_on
from maskwright.io.raster import Raster, Read
from maskwright.io.rasterise import painter
from maskwright.io.sides import kept_by
from maskwright.io.volume import AS_CHANNELS, VolumeRaster, on_grid_of, shape_of
from maskwright.io.writing import assemble
from maskwright.schema.classes import IGNORE, IGNORE_NAME, MISSING, UNKNOWN, Classes, value_of
from maskwright.schema.sample import Label, Sample, Sources
from maskwright.schema.spec import Bands, Cutout, Empty, Layers, Legend, Numbered, Planes, Segments
from maskwright.schema.splits import SplitSide
from maskwright.schema.window import Window, strips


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
    lowest: Read | None = None
    """Of shapes of several classes: the codes of those at the bottom."""
    combinations: Combinations | None = None
    """If classes overlap, and the label can show that. The codes are then the numbers of these."""

    @classmethod
    def of_mask(cls, mask: Raster) -> Self:
        return cls(partial(stored_codes, mask), file=mask, is_as_stored=True)

    def to_indices(self, codes: np.ndarray, classes: Classes) -> np.ndarray:
        if self.is_empty:
            return np.where(codes == MISSING, IGNORE, classes.empty_label).astype(np.int16)
        if self.combinations:
            return self.combinations.to_indices(codes, classes)
        if self.file and self.is_as_stored:
            return indices_of(codes, self.file, classes)
        return to_indices(classes, codes)


@contextmanager
def open_label(label: Label, image: Raster, classes: Classes) -> Iterator[LabelPixels]:
    """Of the `classes`, only the codes of names count, and whether they overlap."""
    form, drawn = label.form, classes.drawn
    combinations = Combinations(label.path, was_sampled=isinstance(image, Pyramid | Level)) if classes.overlap else None
    if isinstance(image, VolumeRaster) and isinstance(form, Layers | Segments):
        found = layer_regions(form, image) if isinstance(form, Layers) else segment_regions(label.path, image)
        overlay = Overlay(lambda _: found, [drawn[name] for name in label.names or ()], image.whole, combinations)
        overlay.draw_whole()
        yield LabelPixels(overlay.codes, objects=overlay.numbers, overlay=overlay, combinations=combinations)
    elif isinstance(form, Segments):
        raise FileError(label.path, "contains segments of a volume, but its image is 2-D. Add the other slices.")
    elif label.shapes is not None and isinstance(image, VolumeRaster):
        raise FileError(label.path, f"contains flat shapes, but its image is a volume. Export a mask. {AS_CHANNELS}")
    elif label.shapes is not None:
        codes = painter(label, image, [drawn[shape.name] for shape in label.shapes], combinations)
        numbers = [
            IGNORE if shape.is_crowd else place if shape.instance is None else shape.instance
            for place, shape in enumerate(label.shapes, 1)
        ]
        lowest = None if combinations else _lowest(label, image, drawn)
        yield LabelPixels(codes, objects=painter(label, image, numbers), lowest=lowest, combinations=combinations)
    elif isinstance(form, Empty):
        yield LabelPixels(lambda window: np.zeros((window.height, window.width), np.int32), is_empty=True)
    elif isinstance(form, Layers):
        overlay = LayerOverlay(
            [layer.path for layer in form.items], [drawn[layer.name] for layer in form.items], image, combinations
        )
        yield LabelPixels(overlay.codes, objects=overlay.numbers, overlay=overlay, combinations=combinations)
    else:
        with open_mask(label) as mask:
            yield _of_one_file(enlarged_to(image, on_grid_of(image, mask)), form, drawn, combinations)


def _lowest(label: Label, image: Raster, drawn: Mapping[str, int]) -> Read | None:
    """A painting has no spec, and its strokes are meant to replace each other."""
    shapes = [shape for shape in reversed(label.shapes or ()) if drawn[shape.name] and shape.name != IGNORE_NAME]
    codes = [drawn[shape.name] for shape in shapes]
    if label.spec is None or label.are_objects or len(set(codes)) < 2:
        return None
    return painter(replace(label, shapes=tuple(shapes)), image, codes)


def open_mask(label: Label) -> Raster:
    return open_raster(label.path, pages_as_bands=isinstance(label.form, Planes))


def _of_one_file(
    mask: Raster,
    form: Planes | Legend | Numbered | Cutout | None,
    drawn: Mapping[str, int],
    combinations: Combinations | None,
) -> LabelPixels:
    if isinstance(form, Planes):
        elsewhere = MISSING if form.complete else 0
        overlay = Overlay(
            partial(planes_of, mask, form.count), form.values, mask.whole, combinations, elsewhere=elsewhere
        )
        return LabelPixels(overlay.codes, file=mask, overlay=overlay, combinations=combinations)
    if isinstance(form, Legend):
        return LabelPixels(partial(_by_legend, mask, form, drawn), file=mask)
    if isinstance(form, Numbered):
        numbers = partial(_numbers, mask, form)
        objects = _by_region(numbers, mask) if form.by_region else numbers
        return LabelPixels(lambda window: _one_class(numbers(window)), objects=objects, file=mask)
    if isinstance(form, Cutout):
        return LabelPixels(lambda window: opaque_in(mask, window) * np.uint8(255), file=mask)
    return LabelPixels.of_mask(mask)


def _by_legend(mask: Raster, legend: Legend, drawn: Mapping[str, int], window: Window) -> np.ndarray:
    stored = codes_as_read(stored_codes(mask, window), mask, legend.reading)
    places = to_indices(Classes(items=(), table={code: at for at, (code, _) in enumerate(legend.names)}), stored)
    if places.min() == UNKNOWN:
        strays = some(value_of(code, legend.reading) for code in np.unique(stored[places == UNKNOWN]).tolist())
        raise FileError(mask.path, f"contains {strays}, which its class file or spec does not list. Add it there.")
    return np.array([*(drawn[name] for _, name in legend.names), MISSING], np.int32)[places]  # IGNORE picks the last.


def _numbers(mask: Raster, form: Numbered, window: Window) -> np.ndarray:
    return object_numbers(codes_as_read(stored_codes(mask, window), mask, form.reading), form.void)


def _by_region(values: Read, mask: Raster) -> Read:
    """The whole mask is numbered at once, so that a region has the same number in every window."""
    numbers = cache(lambda: number_regions(values(mask.whole).reshape(shape_of(mask))).reshape(-1, mask.width))
    return lambda window: numbers()[window.slices]


def _one_class(numbers: np.ndarray) -> np.ndarray:
    return np.where(numbers == MISSING, numbers, numbers != 0)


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
    labelled: CoarseMask | None = None
    """If it is set for a slide, `blocks` leaves out all else."""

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
        self.enter_context(frame)
        if sources.downsample and not sources.images:
            frame = labels_at(frame, sources.downsample)
        elif sources.downsample and isinstance(frame, Pyramid):
            frame = frame.at(sources.downsample)
        self._frame = self._under_label = frame
        """The raster whose grid the label is read on."""
        self._look_at(frame.whole, None)

    def _look_at(self, window: Window, side: SplitSide | None) -> None:
        self._window, self._side = window, side
        self.image = self._frame if window == self._frame.whole else Cropped(self._frame, window)

    def turn_to(self, sample: Sample) -> Self:
        """Another sample of the same files."""
        self._look_at(sample.window, sample.side)
        return self

    def at(self, downsample: float) -> "SampleReader":
        """A reader of all of the same slide, which closes with this one."""
        return self.enter_context(
            SampleReader(replace(self.sources, downsample=downsample), self._classes, self._bands)
        )

    @property
    def sources(self) -> Sources:
        return self._sources

    @classmethod
    def of(cls, sample: Sample, classes: Classes, bands: Bands) -> Self:
        return cls(sample.sources, classes, bands).turn_to(sample)

    @classmethod
    def as_stored(cls, sources: Sources, drawn: Mapping[str, int], *, overlapping: bool = False) -> Self:
        """For the scan, which only asks for `stored` windows. `drawn` is the code of each name that shapes have."""
        combinations = ((),) if overlapping else None
        return cls(sources, Classes(items=(), table={}, drawn=dict(drawn), combinations=combinations), None)

    @cached_property
    def label(self) -> LabelPixels:
        assert self._sources.label is not None
        if not self._sources.images and self._sources.label.is_plain_mask:
            return LabelPixels.of_mask(self._frame)
        return self.enter_context(open_label(self._sources.label, self._under_label, self._classes))

    def move_onto(self, image: Raster, role: str) -> None:
        """For a mask that comes without its image: if that is a volume or a slide, read it on the grid of this one."""
        if isinstance(image, Level):
            self._frame, self._under_label = mask_on(image, self._frame), image
        self.image = on_grid_of(image, self._frame, role)
        self._window = self.image.whole
        if isinstance(image, VolumeRaster):
            self._under_label = image

    def blocks(self) -> list[Window]:
        windows, labelled = strips(self.image.height, self.image.width, self.image.bands), self.labelled
        downsample = self._sources.downsample or 1
        return [one for one in windows if not labelled or labelled.is_in(one.inside(self._window), downsample)]

    def pixels(self, window: Window | None = None) -> np.ndarray:
        """The chosen bands, [height, width, bands]: uint8 as stored, or else float32 with NaN where there is no data."""
        assert self._bands is not None
        return read_pixels(self.image, self._bands, window)

    def labels(self, window: Window | None = None, pixels: np.ndarray | None = None) -> np.ndarray:
        """int16 label indices, and IGNORE for no label. Passing the window's `pixels` saves reading them again."""
        window = window or self.image.whole
        if self._sources.label is None or self._sources.has_image_level_label:
            return np.full((window.height, window.width), IGNORE, np.int16)
        if pixels is None and self._sources.images and (not self._sources.downsample or can_lack_data(self.image)):
            pixels = self.pixels(window)
        missing = None if pixels is None else missing_in(pixels)
        labels = self.label.to_indices(_only_with_data(self._codes(window), missing), self._classes)
        if self._sources.downsample and labels.min() == UNKNOWN:  # The scan has only sampled a slide's mask.
            raise FileError(self._sources.label.path, "has specks of a value of no known class. List it in --classes.")
        if self._sources.label.is_partial:
            labels = np.where(labels == self._classes.background, np.int16(IGNORE), labels)
        if self._side is None:
            return labels
        return np.where(kept_by(self._side, window.inside(self._window)), labels, np.int16(IGNORE))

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
