"""An output gets an image's parts with `add`, and ends with `finish`."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from maskwright.prediction.masks import Part, Wanted
from maskwright.rasters.raster import Raster
from maskwright.schema.card import Card
from maskwright.support.files import write_csv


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
    """Set by `finish`. It is kept for every image and sent between processes, so it is small."""

    def __init__(self, raster: Raster, card: Card) -> None:
        super().__init__()

    @classmethod
    def relative_path(cls) -> Path:
        raise NotImplementedError

    @classmethod
    def write(cls, path: Path, measured: Mapping[str, Any], card: Card) -> None:
        """`measured` has each image's measurement, by its relative path."""
        raise NotImplementedError


class TableOutput(JointOutput):
    """A CSV file."""

    in_subfolder = False

    @classmethod
    def relative_path(cls) -> Path:
        return Path(f"{cls.name}.csv")

    @classmethod
    def write(cls, path: Path, measured: Mapping[str, Any], card: Card) -> None:
        columns = cls.columns(card, list(measured.values()))
        rows = (
            (name, *row, *[""] * (len(columns) - len(row)))
            for name, measurement in measured.items()
            for row in cls.rows(measurement, card)
        )
        write_csv(path, chain([("image", *columns)], rows))

    @staticmethod
    def columns(card: Card, measurements: Sequence[Any]) -> tuple[str, ...]:
        """Those after `image`."""
        raise NotImplementedError

    @staticmethod
    def rows(measurement: Any, card: Card) -> Iterator[Sequence[object]]:
        """One may end before the last columns."""
        raise NotImplementedError


def rounded(size: float) -> float:
    """To six decimals, or for a cell's few millionths of a millilitre to six digits."""
    return round(size, 6) if abs(size) >= 1 else float(f"{size:.6g}")
