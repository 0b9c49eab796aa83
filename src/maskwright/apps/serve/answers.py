"""From an uploaded image to what `predict` would write for it, or to its figures as JSON."""

import copy
import io
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from maskwright.errors import FileError, MaskwrightError
from maskwright.inference.input_warnings import Remarks, remarks_in_words
from maskwright.inference.output_folder import spacing_for
from maskwright.inference.outputs import (
    AreaOutput,
    Cell,
    ConfidenceOutput,
    CountTable,
    FileOutput,
    MaskOutput,
    NumberedOutput,
    ObjectPolygonOutput,
    ObjectTable,
    OverlayOutput,
    feed,
    rows_of,
)
from maskwright.inference.postprocessing import PostProcessing, Wanted, mask_parts
from maskwright.inference.predictor import Predictor
from maskwright.inference.slide_outputs import output_for
from maskwright.inference.slides import for_model
from maskwright.inference.summary_tables import ImageTable
from maskwright.io.images import open_image
from maskwright.io.output_names import safe_name
from maskwright.io.raster import Raster
from maskwright.io.writing import mask_suffix
from maskwright.schema.model_config import refuse_volumes
from maskwright.support.arrays import Array
from maskwright.support.files import stem_of
from maskwright.support.memory import upload_limits

Kind = Literal["mask", "json", "confidence", "overlay", "objects", "polygons"]
_FILES: dict[str, type[FileOutput]] = {
    "mask": MaskOutput,
    "confidence": ConfidenceOutput,
    "overlay": OverlayOutput,
    "objects": NumberedOutput,
    "polygons": ObjectPolygonOutput,
}
_VOLUME_SUFFIXES = (".nii.gz", ".nii")
"""Headers of other volumes can name further files, which would be the server's."""
Row = dict[str, Cell]
_Fill = Callable[[Wanted, list[Any]], list[str]]
"""Predicts the image for these outputs, and gives the warnings."""


class Figures(BaseModel):
    flagged: bool | None = Field(
        description="The verdict: whether the mask contains anything but background. Null where nothing could be judged: "
        "the image has no data, or is unfamiliar and contains nothing; or the model has no background class, or trained on no empty volume."
    )
    main_class: str | None = Field(alias="class", description="The class with the most pixels, beside the background.")
    score: float | None = Field(description="The highest threshold at which the image is flagged.")
    confidence: float | None = Field(description="The IoU that the model expects of this mask.")
    unfamiliar: bool | None = Field(
        description="Whether the image is unlike those of training. Null if the model cannot tell."
    )
    reason: str | None = Field(
        description="Why it is unfamiliar, or `nothing found` in a volume that should hold something."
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
        self.config, self.postprocessing, self._predictor = predictor.config, predictor.postprocessing, predictor
        self._model_thread = ThreadPoolExecutor(1)

    def _for_request(self, client_left: threading.Event) -> Predictor:
        def in_turn(pixels: np.ndarray) -> Array:
            _check_awaited(client_left)
            return self._model_thread.submit(self._predictor.forward, pixels).result()

        predictor = copy.copy(self._predictor)
        predictor.forward = in_turn
        return predictor

    def answer(
        self,
        upload: IO[bytes],
        name: str,
        kind: Kind,
        postprocessing: PostProcessing,
        spacing: tuple[float, ...],
        client_left: threading.Event,
    ) -> File | Figures:
        """Once `client_left` is set, the work ends before the next tile."""
        _check_awaited(client_left)
        postprocessing.check(self.config)
        if kind == "polygons":
            refuse_volumes(self.config, "Polygons")
        voxel, pixel = spacing_for(self.config, spacing)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "image" + next(filter(name.lower().endswith, _VOLUME_SUFFIXES), ".tif"))
            with path.open("wb") as stream:
                shutil.copyfileobj(upload, stream)
            try:
                with upload_limits(), open_image([path], spacing=voxel) as opened:
                    image = for_model(opened, self.config, pixel)
                    fill = partial(self._feed, self._for_request(client_left), image, postprocessing)
                    return self._figures(image, fill) if kind == "json" else self._file(image, fill, _FILES[kind], name)
            except FileError as error:
                raise type(error)("The image", error.cause.replace(folder, "")) from None

    def _feed(
        self, predictor: Predictor, image: Raster, postprocessing: PostProcessing, wanted: Wanted, outputs: list[Any]
    ) -> list[str]:
        seen: Remarks = []
        feed(outputs, mask_parts(predictor.parts(image, seen), image, self.config, postprocessing, wanted))
        return [text.replace(str(image.path), "the image") for text in remarks_in_words(seen, self.config)]

    def _file(self, image: Raster, fill: _Fill, kind: type[FileOutput], name: str) -> File:
        """The files of classes that overlap come in a zip, with the paths that `predict` gives them."""
        suffix, folder = kind.suffix(mask_suffix(image, self.config.classes)), image.path.with_name("answer")
        files = kind.files(folder, f"answer{suffix}", self.config.classes)
        for path in files.paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        writer = output_for(kind, image, self.config)
        with ExitStack() as stack:
            warnings = fill(writer.wanted, writer.start(files, image, self.config, stack))
        if not files.of_classes:
            return File(files.paths[0].read_bytes(), suffix, warnings)
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in files.paths:
                archive.write(
                    path, path.relative_to(folder).with_name(safe_name(stem_of(PurePosixPath(name))) + suffix)
                )
        return File(content.getvalue(), ".zip", warnings)

    def _figures(self, image: Raster, fill: _Fill) -> Figures:
        with ExitStack() as stack:
            kinds = ImageTable, AreaOutput, CountTable, ObjectTable
            tables = [stack.enter_context(output_for(kind, image, self.config)(image, self.config)) for kind in kinds]
            warnings = fill(Wanted.by_any(kind.wanted for kind in kinds), tables)
        (own,), areas, counts, objects = (rows_of(table.measurement) for table in tables)
        return Figures.model_validate(
            {**own, "areas": areas, "counts": counts, "objects": objects, "warnings": warnings}
        )


def _check_awaited(client_left: threading.Event) -> None:
    if client_left.is_set():
        raise MaskwrightError("The client has left.")
