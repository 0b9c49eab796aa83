"""What `predict` can write. Each output is a class that gets an image's parts with `add`, and ends with `close`.

A new output is a class here, listed in OUTPUTS, and a flag of the same name in `commands/predict.py` and in
`cli/subcommands.py`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from maskwright.rasters.measuring import AreaCounter, ClassAreas, polygon_features
from maskwright.rasters.previews import photo_for, start_preview, tinted, write_picture
from maskwright.rasters.raster import Raster
from maskwright.rasters.writing import mask_writer, raster_writer
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.window import Window
from maskwright.tiling.tiler import Blended


class Part(NamedTuple):
    """A window of the prediction. An image's parts hold each pixel once, in no fixed order."""

    window: Window
    indices: np.ndarray
    """int16 class indices, and IGNORE where the image has no data."""
    extracted: Mapping[str, Any]
    """What each output's `extract` gave, under the output's name."""


class Output(ExitStack):
    """One output for one image. What it enters as an ExitStack is closed with it, and unwound if the image fails."""

    name: ClassVar[str]
    """Of its flag, and of its subfolder or table."""
    mask_block: ClassVar[int | None] = None
    """If set, its parts are blocks of this side from the written mask, so a mask that is there needs no model."""

    @staticmethod
    def extract(blended: Blended) -> np.ndarray | None:
        """What it needs beside the indices. This runs on the model's thread, so that no logits wait in a queue."""
        return None

    def add(self, part: Part) -> None:
        raise NotImplementedError


class FileOutput(Output):
    """A file for each image. `path` is temporary, and gets its name once the output has closed."""

    suffix: ClassVar[str | None] = None
    """None stands for the mask's suffix."""
    in_subfolder: ClassVar[bool] = True

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__()
        self.path = path
        self.raster = raster
        """For its size and its place on the map."""
        self.card = card


class TableOutput(Output):
    """One CSV file for all images. It sets `mask_block`, because it also covers masks that were there already."""

    measurement: Any
    """Set by `close`. It is kept for every image and sent between processes, so it is small."""

    def __init__(self, raster: Raster, card: Card) -> None:
        super().__init__()

    @staticmethod
    def columns(card: Card) -> tuple[str, ...]:
        """Those after `image`."""
        raise NotImplementedError

    @staticmethod
    def rows(measurement: Any, classes: Classes) -> Iterator[Sequence[object]]:
        raise NotImplementedError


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
    NO_DATA = 255

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__(path, raster, card)
        blank = np.full((1, 1), self.NO_DATA, np.uint8)
        self._write = self.enter_context(raster_writer(path, raster, blank))

    @staticmethod
    def extract(blended: Blended) -> np.ndarray:
        percent = 100 * blended.probabilities().amax(0)
        return percent.round().byte().cpu().numpy()

    def add(self, part: Part) -> None:
        percent = part.extracted[self.name]
        percent[part.indices == IGNORE] = self.NO_DATA
        self._write(part.window, percent)


class OverlayOutput(FileOutput):
    """The classes' colours over the image."""

    name = "overlays"
    suffix = ".jpg"
    LONGEST_SIDE = 4096

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__(path, raster, card)
        self._preview = start_preview(raster, card, self.LONGEST_SIDE)

    @staticmethod
    def extract(blended: Blended) -> np.ndarray:
        return blended.pixels

    def add(self, part: Part) -> None:
        photo = photo_for(self._preview, part.extracted[self.name], self.card)
        self._preview.add(part.window, photo=photo, indices=part.indices)

    def close(self) -> None:
        layers = self._preview.layers
        colors = [item.color for item in self.card.classes.items]
        write_picture(self.path, tinted(layers["photo"], layers["indices"], colors))
        super().close()


class PolygonOutput(FileOutput):
    """GeoJSON, one feature to a line. A region is cut where it crosses into another block."""

    name = "polygons"
    suffix = ".geojson"
    mask_block = 4096

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__(path, raster, card)
        self._stream = self.enter_context(path.open("w", encoding="utf-8"))
        self._stream.write('{"type": "FeatureCollection", "features": [')
        self._separator = "\n"

    def add(self, part: Part) -> None:
        for feature in polygon_features(self.raster, self.card.classes, part.window, part.indices):
            self._stream.write(self._separator + json.dumps(feature))
            self._separator = ",\n"

    def close(self) -> None:
        self._stream.write("\n]}\n")
        super().close()


class AreaOutput(TableOutput):
    """Each class's pixels and square metres, or voxels and millilitres."""

    name = "areas"
    mask_block = 1024

    def __init__(self, raster: Raster, card: Card) -> None:
        super().__init__(raster, card)
        self._counter = AreaCounter(raster, len(card.classes))

    def add(self, part: Part) -> None:
        self._counter.add(part.window, part.indices)

    def close(self) -> None:
        self.measurement = self._counter.areas()
        super().close()

    @staticmethod
    def columns(card: Card) -> tuple[str, ...]:
        return "class", "value", *(("voxels", "millilitres") if card.model.volume else ("pixels", "square_metres"))

    @staticmethod
    def rows(measurement: ClassAreas, classes: Classes) -> Iterator[Sequence[object]]:
        pixels, sizes = measurement
        for index, item in enumerate(classes.items):
            yield item.name, item.value, pixels[index], "" if sizes is None else _rounded(sizes[index])


def _rounded(size: float) -> float:
    """To six decimals, or for a cell's few millionths of a millilitre to six digits."""
    return round(size, 6) if size >= 1 else float(f"{size:.6g}")


OUTPUTS: tuple[type[Output], ...] = (MaskOutput, ConfidenceOutput, OverlayOutput, PolygonOutput, AreaOutput)


def outputs_named(**flags: bool) -> list[type[Output]]:
    """The outputs whose flags are set. Every output has a flag."""
    return [output for output in OUTPUTS if flags[output.name]]
