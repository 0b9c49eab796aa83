"""From an uploaded image to what `predict` would write for it, or to its figures as JSON."""

import math
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from maskwright.errors import FileError, MaskwrightError
from maskwright.prediction.caution import Caution
from maskwright.prediction.jobs import spacing_for
from maskwright.prediction.masks import Wanted, mask_parts
from maskwright.prediction.outputs.base import FileOutput, TableOutput, feed
from maskwright.prediction.outputs.of_masks import AreaOutput, ConfidenceOutput, MaskOutput, OverlayOutput
from maskwright.prediction.outputs.of_objects import CountTable, NumberedOutput, ObjectPolygonOutput, ObjectTable
from maskwright.prediction.predictor import Predictor
from maskwright.prediction.value_ranges import Remarks, remarks_in_words
from maskwright.rasters.composed import open_image
from maskwright.rasters.pillow_files import pixels_to_decode
from maskwright.rasters.raster import Raster
from maskwright.rasters.writing import mask_suffix
from maskwright.schema.card import refuse_volumes
from maskwright.schema.classes import IGNORE

MOST_PIXELS = 64_000_000
MOST_VALUES = 8 * MOST_PIXELS
"""Pixels times bands."""
Kind = Literal["mask", "json", "confidence", "overlay", "objects", "polygons"]
_FILES: dict[str, type[FileOutput]] = {
    "mask": MaskOutput,
    "confidence": ConfidenceOutput,
    "overlay": OverlayOutput,
    "objects": NumberedOutput,
    "polygons": ObjectPolygonOutput,
}
_TABLES = (AreaOutput, CountTable, ObjectTable)
_VOLUME_SUFFIXES = (".nii.gz", ".nii")
"""Headers of other volumes can name further files, which would be the server's."""
Row = dict[str, str | int | float | bool | None]


class TooLarge(MaskwrightError):
    pass


class Figures(BaseModel):
    flagged: bool | None = Field(
        description="The verdict: whether anything but background is found. Null for a model that has no background."
    )
    areas: list[Row] = Field(description="The rows of areas.csv.")
    counts: list[Row] = Field(description="The rows of counts.csv.")
    objects: list[Row] = Field(description="The rows of objects.csv.")
    warnings: list[str]


class File(NamedTuple):
    content: bytes
    suffix: str
    warnings: list[str]


class Answerer:
    """Any number of threads may ask. They take turns at the model, and decode and encode meanwhile."""

    def __init__(self, predictor: Predictor) -> None:
        self.card, self.caution, self._predictor = predictor.card, predictor.caution, predictor
        model_thread, forward = ThreadPoolExecutor(1), predictor.forward
        predictor.forward = lambda pixels: model_thread.submit(forward, pixels).result()

    def answer(
        self, upload: IO[bytes], name: str, kind: Kind, caution: Caution, spacing: tuple[float, ...]
    ) -> File | Figures:
        caution.check(self.card.classes)
        if kind == "polygons":
            refuse_volumes(self.card, "Polygons")
        voxel, pixel = spacing_for(self.card, spacing)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "image" + next(filter(name.lower().endswith, _VOLUME_SUFFIXES), ".tif"))
            with path.open("wb") as stream:
                shutil.copyfileobj(upload, stream)
            try:
                _check_size(pixels_to_decode(path), 1)
                with open_image([path], spacing=voxel) as image:
                    _check_size(image.whole.area, image.bands)
                    image.pixel_size = pixel or image.pixel_size
                    return self._figures(image, caution) if kind == "json" else self._file(image, caution, _FILES[kind])
            except FileError as error:
                raise MaskwrightError(f"The image {error.cause}".replace(folder, "")) from None

    def _feed(self, outputs: list[Any], image: Raster, caution: Caution) -> list[str]:
        """Gives the warnings."""
        seen: Remarks = []
        wanted = Wanted.by_any(output.wanted for output in outputs)
        feed(outputs, mask_parts(self._predictor.parts(image, seen), image, self.card, caution, wanted))
        return [text.replace(str(image.path), "the image") for text in remarks_in_words(seen, self.card)]

    def _file(self, image: Raster, caution: Caution, kind: type[FileOutput]) -> File:
        suffix = kind.suffix(mask_suffix(image, self.card.classes))
        path = image.path.with_name(f"answer{suffix}")
        with kind(path, image, self.card) as output:
            warnings = self._feed([output], image, caution)
        return File(path.read_bytes(), suffix, warnings)

    def _figures(self, image: Raster, caution: Caution) -> Figures:
        with ExitStack() as stack:
            tables = [stack.enter_context(kind(image, self.card)) for kind in _TABLES]
            warnings = self._feed(tables, image, caution)
        areas, counts, objects = map(self._rows, tables)
        flagged = None if self.card.classes.background == IGNORE else bool(objects)
        return Figures(flagged=flagged, areas=areas, counts=counts, objects=objects, warnings=warnings)

    def _rows(self, table: TableOutput) -> list[Row]:
        columns = table.columns(self.card, [table.measurement])
        return [dict(zip(columns, map(_plain, row), strict=False)) for row in table.rows(table.measurement, self.card)]


def _plain(cell: Any) -> Any:
    cell = cell.item() if hasattr(cell, "item") else cell
    return None if cell == "" or (isinstance(cell, float) and not math.isfinite(cell)) else cell


def _check_size(pixels: int, bands: int) -> None:
    if pixels > MOST_PIXELS or pixels * bands > MOST_VALUES:
        limit = f"{MOST_PIXELS:,} pixels and {MOST_VALUES:,} values"
        raise TooLarge(
            f"The image has {pixels:,} pixels, and the limit is {limit}. Cut it, or use `maskwright predict`."
        )
