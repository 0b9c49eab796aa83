"""An output gets an image's parts with `add`, and ends with `finish`."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from maskwright.prediction.masks import Part, Wanted
from maskwright.rasters.base import Raster
from maskwright.schema.card import Card
from maskwright.support.files import write_csv

Cell = str | int | float | bool | None


class Output(ExitStack):
    """One output for one image. What it enters as an ExitStack is closed with it, and unwound if the image fails."""

    name: ClassVar[str]
    """Of its subfolder or table."""
    in_subfolder: ClassVar[bool] = True
    mask_block: ClassVar[int | None] = None
    """If set, its parts are blocks of this side from the written mask, so a mask that is there needs no model."""
    wanted: ClassVar[Wanted] = Wanted()

    def add(self, part: Part) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """After the last part, unless the image has failed."""


def feed(outputs: Sequence[Output], parts: Iterable[Part]) -> None:
    """All of an image."""
    for part in parts:
        for output in outputs:
            output.add(part)
    for output in outputs:
        output.finish()
        output.close()


class FileOutput(Output):
    """A file for each image. `path` is temporary, and gets its name once the output has closed."""

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__()
        self.path = path
        self.raster = raster
        """For its size and its place on the map."""
        self.card = card

    @staticmethod
    def suffix(mask_suffix: str) -> str:
        return mask_suffix


class FeatureOutput(FileOutput):
    """GeoJSON, one feature to a line."""

    name = "polygons"

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__(path, raster, card)
        self._stream = self.enter_context(path.open("w", encoding="utf-8"))
        self._stream.write('{"type": "FeatureCollection", "features": [')
        self._separator = "\n"

    @staticmethod
    def suffix(mask_suffix: str) -> str:
        return ".geojson"

    def write(self, feature: dict[str, Any]) -> None:
        self._stream.write(self._separator + json.dumps(feature))
        self._separator = ",\n"

    def finish(self) -> None:
        self._stream.write("\n]}\n")


class JointOutput(Output):
    """One file for all images. Without a `mask_block`, the model also runs for masks that were there already."""

    measurement: Any
    """Set by `finish`. It is small and plain JSON, since the folder keeps it for the calls that add more images."""

    def __init__(self, raster: Raster, card: Card) -> None:
        super().__init__()
        self._card = card

    @classmethod
    def relative_path(cls) -> Path:
        raise NotImplementedError

    @classmethod
    def write(cls, path: Path, measured: Mapping[str, Any], card: Card) -> None:
        """`measured` has each image's measurement, by its relative path."""
        raise NotImplementedError

    @classmethod
    def templates(cls, card: Card) -> dict[str, Callable[[Path], None]]:
        """Files beside it that users edit, by name, each with what writes it."""
        return {}


class TableOutput(JointOutput):
    """A CSV file."""

    in_subfolder = False
    measurement: dict[str, list[Cell]]
    """The columns after `image`."""

    def set_columns(self, columns: Mapping[str, Any]) -> None:
        """Each is a list or an array."""
        self.measurement = {name: [_cell(value) for value in values] for name, values in columns.items()}

    @classmethod
    def relative_path(cls) -> Path:
        return Path(f"{cls.name}.csv")

    @classmethod
    def write(cls, path: Path, measured: Mapping[str, Any], card: Card) -> None:
        names = list(dict.fromkeys(name for columns in measured.values() for name in columns))
        rows = ((image, *map(row.get, names)) for image, columns in measured.items() for row in rows_of(columns))
        write_csv(path, chain([("image", *names)], rows))


def rows_of(columns: Mapping[str, Sequence[Cell]]) -> list[dict[str, Cell]]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _cell(value: Any) -> Cell:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return rounded(value) if math.isfinite(value) else None
    return value


def rounded(size: float) -> float:
    """To six decimals, or for a cell's few millionths of a millilitre to six digits."""
    return round(size, 6) if abs(size) >= 1 else float(f"{size:.6g}")
