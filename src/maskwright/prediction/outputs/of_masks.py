"""The mask, and what shows or sums up its classes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from maskwright.prediction.masks import Part, Wanted
from maskwright.prediction.outputs.base import FeatureOutput, FileOutput, TableOutput
from maskwright.rasters.base import Raster
from maskwright.rasters.display.colors import colored, over_photo, palette
from maskwright.rasters.display.legends import with_legend
from maskwright.rasters.display.previews import Preview, photo_for, start_preview, write_picture
from maskwright.rasters.measuring import AreaCounter, polygon_features
from maskwright.rasters.side_files import write_place
from maskwright.rasters.writing import mask_writer, raster_writer
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE
from maskwright.support.runlength import histogram


class MaskOutput(FileOutput):
    """The classes, in the training labels' own encoding."""

    name = "mask"
    in_subfolder = False

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__(path, raster, card)
        self._write = self.enter_context(mask_writer(path, raster, card.classes))

    def add(self, part: Part) -> None:
        self._write(part.window, part.indices)


class ConfidenceOutput(FileOutput):
    """The probability of each pixel's class, in percent."""

    name = "confidence"
    wanted = Wanted(confidence=True)
    NO_DATA = 255

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__(path, raster, card)
        blank = np.full((1, 1), self.NO_DATA, np.uint8)
        self._write = self.enter_context(raster_writer(path, raster, blank))

    def add(self, part: Part) -> None:
        self._write(part.window, np.where(part.indices == IGNORE, np.uint8(self.NO_DATA), part.confidence))


class OverlayOutput(FileOutput):
    """The classes' colours over the image, with a legend."""

    name = "overlays"
    LONGEST_SIDE = 4096

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__(path, raster, card)
        self._preview = start_preview(raster, card, self.LONGEST_SIDE)

    @staticmethod
    def suffix(mask_suffix: str) -> str:
        return ".jpg"

    def add(self, part: Part) -> None:
        photo = photo_for(self._preview, part.pixels, self.card)
        self._preview.add(part.window, photo=photo, indices=part.indices)

    def finish(self) -> None:
        layers, classes = self._preview.layers, self.card.classes
        colors = palette(classes, of_volumes=self.card.model.volume is not None)
        indices, areas = histogram(layers["indices"])
        shown = [index for index in indices[np.argsort(-areas)].tolist() if index != IGNORE and colors[index, 3]]
        overlay = self._painted(layers, colors)
        write_picture(self.path, with_legend(overlay, [(classes.names[index], colors[index]) for index in shown]))
        if isinstance(self._preview, Preview):
            write_place(self.path, self.raster.geo, self._preview.stride)

    def _painted(self, layers: Mapping[str, np.ndarray], colors: np.ndarray) -> np.ndarray:
        return over_photo(layers["photo"], colored(layers["indices"], colors))


class PolygonOutput(FeatureOutput):
    """A region is cut where it crosses into another block."""

    mask_block = 4096

    def add(self, part: Part) -> None:
        for feature in polygon_features(self.raster, self.card.classes, part.window, part.indices):
            self.write(feature)


class AreaOutput(TableOutput):
    """Each class's pixels and square metres, or voxels and millilitres."""

    name = "areas"
    mask_block = 1024

    def __init__(self, raster: Raster, card: Card) -> None:
        super().__init__(raster, card)
        self._counter = AreaCounter(raster, len(card.classes))

    def add(self, part: Part) -> None:
        self._counter.add(part.window, part.indices)

    def finish(self) -> None:
        pixels, sizes = self._counter.areas()
        classes = self._card.classes
        count, size = ("voxels", "millilitres") if self._card.model.volume else ("pixels", "square_metres")
        self.set_columns(
            {
                "class": classes.names,
                "value": [item.value for item in classes.items],
                count: pixels,
                size: [None] * len(classes) if sizes is None else sizes,
            }
        )
