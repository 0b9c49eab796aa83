"""The outputs of a slide. Its parts lie on the model's level and leave out the glass, and all is written for level 0."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from maskwright.errors import FileError
from maskwright.inference.outputs import (
    AreaOutput,
    ConfidenceOutput,
    CountTable,
    FeatureOutput,
    FileOutput,
    MaskOutput,
    NumberedOutput,
    ObjectOverlayOutput,
    ObjectPolygonOutput,
    ObjectTable,
    Output,
    OverlayOutput,
    PolygonOutput,
    rounded,
)
from maskwright.inference.postprocessing import Part, Wanted
from maskwright.inference.slides import glass_index
from maskwright.inference.summary_tables import ImageTable
from maskwright.io.codes import to_values
from maskwright.io.colors import palette
from maskwright.io.images import read_pixels
from maskwright.io.opening import open_raster
from maskwright.io.previews import Preview, as_layer, as_photo
from maskwright.io.pyramid import Level, Pyramid
from maskwright.io.pyramid_writing import edges_on_slide, pyramid_writer
from maskwright.io.raster import Raster
from maskwright.io.scratch import SparseScratch
from maskwright.io.tracing import Rings, trace
from maskwright.io.writing import Write
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.model_config import ModelConfig

Kind = TypeVar("Kind", bound=type[Output])


class _Mask(MaskOutput):
    @contextmanager
    def _writer(self, classes: Classes) -> Iterator[Write]:
        legend = {
            one.value: (one.name, rgba) for one, rgba in zip(classes.items, palette(classes).tolist(), strict=True)
        }
        glass = to_values(classes, np.array([glass_index(classes)]))[0, ...]
        with pyramid_writer(self.path, cast(Level, self.raster), glass, legend) as write:
            yield lambda window, indices: write(window, to_values(classes, indices))


class _Confidence(ConfidenceOutput):
    def __init__(self, path: Path, level: Level, config: ModelConfig) -> None:
        FileOutput.__init__(self, path, level, config)
        glass = np.array(self.NO_DATA if glass_index(config.classes) == IGNORE else 100, np.uint8)
        self._write = self.enter_context(pyramid_writer(path, level, glass))


class _Numbered(NumberedOutput):
    def _writer(self, dtype: type[np.integer]) -> Any:
        return pyramid_writer(self.path, cast(Level, self.raster), np.zeros((), dtype), {})


class _Overlay(OverlayOutput):
    """On an overview, so that the glass shows too."""

    def __init__(self, path: Path, level: Level, config: ModelConfig) -> None:
        super().__init__(path, level, config)
        assert isinstance(self._preview, Preview)
        with cast(Pyramid, open_raster(level.path)) as slide:  # The model's thread may have closed its own.
            photo = as_photo(read_pixels(slide.at(level.downsample * self._preview.stride), config.bands), config)
        blank = as_layer(np.full((len(config.classes), 1, 1) if config.classes.overlap else (1, 1), IGNORE, np.int16))
        self._preview.layers |= {"photo": photo, "indices": blank.repeat(len(photo), 0).repeat(photo.shape[1], 1)}

    def add(self, part: Part) -> None:
        self._preview.add(part.window, indices=as_layer(part.indices))


class _ObjectOverlay(ObjectOverlayOutput, _Overlay):
    pass


class _Areas(AreaOutput):
    """In the pixels of the written level 0. The background has the glass."""

    def __init__(self, level: Level, config: ModelConfig) -> None:
        super().__init__(level, config)
        self._slide, self._counts = level.pyramid, np.zeros(len(self.config.classes) + 1)
        self._sides = [
            np.bincount(under, minlength=side)
            for under, side in zip(level.under_centres(), level.whole[2:], strict=True)
        ]

    def add(self, part: Part) -> None:
        areas = np.outer(*(sides[span] for sides, span in zip(self._sides, part.window.slices, strict=True)))
        self._counts += np.bincount(part.indices.ravel() + 1, areas.ravel(), len(self._counts))

    def finish(self) -> None:
        classes, microns = self.config.classes, self._slide.microns
        self._counts[glass_index(classes) + 1] += self._slide.whole.area - self._counts.sum()
        pixels = self._counts[1:].astype(np.int64)
        columns = {"class": classes.names, "value": [item.value for item in classes.items], "pixels": pixels}
        sizes = {"square_microns": 1.0, "square_millimetres": 1e-6}
        self.set_columns(columns | {name: pixels * (microns or np.nan) ** 2 * one for name, one in sizes.items()})


class _ObjectTable(ObjectTable):
    """Places, and sizes without a unit, are in pixels of level 0."""

    def set_columns(self, columns: Mapping[str, Any]) -> None:
        level = cast(Level, self.raster)
        step = level.downsample
        changed = {name: (columns[name] + 0.5) * step - 0.5 for name in "xy"}
        changed["pixels"] = (columns["pixels"] * step**2).round().astype(np.int64)
        changed |= {name: values * step**2 for name, values in columns.items() if name.startswith("sum_")}
        if not level.pixel_size:
            changed |= {name: columns[name] * step for name in ("perimeter", "major_axis", "minor_axis")}
            changed["area"] = columns["area"] * step**2
        super().set_columns({**columns, **changed})


class _QuPathObjects(FeatureOutput):
    """GeoJSON as QuPath imports it, along the edges of the written mask's pixels."""

    def __init__(self, path: Path, level: Level, config: ModelConfig) -> None:
        super().__init__(path, level, config)
        self._slide, self._colors = level.pyramid, palette(self.config.classes)[:, :3].tolist()
        self._ys, self._xs = edges_on_slide(level)
        self._mask = SparseScratch(level.whole, np.zeros((), np.int32))
        self.callback(lambda: self._mask.close())

    def end_layer(self) -> None:
        self._mask.close()
        self._mask = SparseScratch(self.raster.whole, self._mask.fill)

    def _write_object(self, kind: str, index: int, polygons: Sequence[Rings], **more: Any) -> None:
        parts = [
            [np.column_stack([self._xs[ring[:, 0]], self._ys[ring[:, 1]]]).tolist() for ring in rings]
            for rings in polygons
        ]
        geometry = {"type": "MultiPolygon", "coordinates": parts}
        geometry = geometry if len(parts) > 1 else {"type": "Polygon", "coordinates": parts[0]}
        classification = {"name": self.config.classes.names[index], "color": self._colors[index]}
        properties = {"objectType": kind, "classification": classification, **more}
        self.write({"type": "Feature", "geometry": geometry, "properties": properties})

    def _keep(self, part: Part, values: np.ndarray) -> None:
        """A last row or column may lie under no centre of a pixel of level 0."""
        rows, columns = (
            np.diff(edges[span.start : span.stop + 1]) > 0
            for edges, span in zip((self._ys, self._xs), part.window.slices, strict=True)
        )
        self._mask.write(part.window, values if rows.all() and columns.all() else values * np.outer(rows, columns))


class _Annotations(_QuPathObjects):
    """One for each connected region of a class."""

    def add(self, part: Part) -> None:
        self._keep(part, (part.indices + 1) * np.isin(part.indices, self.config.classes.shown()))

    def end_layer(self) -> None:
        for value, rings in trace(self._mask):
            self._write_object("annotation", value - 1, [rings])
        super().end_layer()


class _Detections(_QuPathObjects):
    """One for each object, with its number in the numbered mask."""

    wanted = Wanted(objects=True)
    _indices = _pixels = np.zeros(0, np.int64)

    def add(self, part: Part) -> None:
        if not self._indices.size:
            self._indices, self._pixels = np.zeros((2, part.object_count + 1), np.int64)
        inside = part.objects > 0
        self._indices[part.objects[inside]] = part.indices[inside]
        np.add.at(self._pixels, part.objects[inside], 1)
        self._keep(part, part.objects)

    def end_layer(self) -> None:
        held: dict[int, list[Rings]] = defaultdict(list)
        lacking = self._pixels.copy()
        for number, rings in trace(self._mask):  # Parts that meet only at corners come one by one.
            held[number].append(rings)
            outline, *holes = (abs(int(ring[:-1, 0] @ np.diff(ring[:, 1]))) for ring in rings)
            lacking[number] -= outline - sum(holes)
            if not lacking[number]:
                self._write_detection(number, held.pop(number))
        for number, polygons in held.items():
            self._write_detection(number, polygons)
        self._indices = self._indices[:0]
        super().end_layer()

    def _write_detection(self, number: int, polygons: Sequence[Rings]) -> None:
        measurements: dict[str, float] = {"Object": number}
        if self._slide.microns and (size := self.raster.pixel_size):
            measurements["Area µm^2"] = rounded(int(self._pixels[number]) * size.height * size.width)
        self._write_object("detection", self._indices[number], polygons, measurements=measurements)


_ON_SLIDES: dict[type[Output], type[Output]] = {
    MaskOutput: _Mask,
    ConfidenceOutput: _Confidence,
    NumberedOutput: _Numbered,
    OverlayOutput: _Overlay,
    ObjectOverlayOutput: _ObjectOverlay,
    PolygonOutput: _Annotations,
    ObjectPolygonOutput: _Detections,
    AreaOutput: _Areas,
    ObjectTable: _ObjectTable,
    CountTable: CountTable,
    ImageTable: ImageTable,
}


def output_for(kind: Kind, image: Raster, config: ModelConfig) -> Kind:
    """What writes this kind of output for this image. A model of objects always gives a slide detections."""
    if not isinstance(image, Level):
        return kind
    if kind not in _ON_SLIDES:
        remedy = "Its polygons for QuPath are written without a flag. Predict it without --format, into another --out."
        raise FileError(image.path, f"is a slide, which --format {kind.name} cannot take. {remedy}")
    return cast(Kind, _Detections if kind is PolygonOutput and config.model.objects else _ON_SLIDES[kind])
