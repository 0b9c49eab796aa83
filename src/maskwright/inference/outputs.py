"""What `predict` writes for a mask and its instances. An output gets an image's parts with `add`, and ends with `finish`.

Classes that overlap come as layers, one after the other, each ended by `end_layer`. Any other mask is one layer.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from maskwright.inference.layers import Layers, flattened, label_map
from maskwright.inference.measurements import ON_A_MAP, Measures, ObjectMeter, in_real_units
from maskwright.inference.postprocessing import Part, Wanted
from maskwright.io.colors import over_photo, palette, seams, with_legend, with_numbers
from maskwright.io.gdal import write_place
from maskwright.io.geo import AreaCounter, polygon_features, traced
from maskwright.io.output_names import NUMBERED_MASKS, class_folders, numbered_suffix
from maskwright.io.previews import (
    Preview,
    as_layer,
    class_areas,
    class_map,
    photo_for,
    start_preview,
    write_jpeg,
)
from maskwright.io.raster import Raster
from maskwright.io.scratch import Scratch
from maskwright.io.volume import shape_of
from maskwright.io.writing import Write, mask_writer, raster_writer
from maskwright.schema.classes import IGNORE, MODEL_MADE, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.window import Window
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
    takes_layers: ClassVar[bool] = True
    """Or else all of the classes that overlap in each part."""
    needs_pixels: ClassVar[bool] = False
    """In layers."""

    def __init__(self, raster: Raster, config: ModelConfig) -> None:
        super().__init__()
        self.raster = raster
        """For its size and its place on the map."""
        self.in_layers = config.classes.overlap and self.takes_layers
        self.config = flattened(config) if self.in_layers else config

    def add(self, part: Part) -> None:
        raise NotImplementedError

    def end_layer(self) -> None:
        """After the last part of each."""

    def finish(self) -> None:
        """After the last part, unless the image has failed."""


def feed(outputs: Sequence[Output], parts: Iterable[Part]) -> None:
    """All of an image."""
    in_layers = [output for output in outputs if output.in_layers]
    with closing(Layers(with_pixels=any(output.needs_pixels for output in in_layers))) as layers:
        feed_layers(
            [output for output in outputs if not output.in_layers], [layers.watch(parts) if in_layers else parts]
        )
        feed_layers(in_layers, layers)


def feed_layers(outputs: Sequence[Output], layers: Iterable[Iterable[Part]]) -> None:
    for parts in layers:
        for part in parts:
            for output in outputs:
                output.add(part)
        for output in outputs:
            output.end_layer()
    for output in outputs:
        output.finish()
        output.close()


class FileOutput(Output):
    """A file for each image. `path` is temporary, and gets its name once the output has closed."""

    by_class: ClassVar[bool] = False
    """Whether each of the classes that overlap gets a file, in a folder of its own."""

    def __init__(self, path: Path, raster: Raster, config: ModelConfig) -> None:
        super().__init__(raster, config)
        self.path = path

    @staticmethod
    def suffix(mask_suffix: str) -> str:
        return mask_suffix

    @classmethod
    def files(cls, folder: Path, name: str, classes: Classes) -> "Files":
        """`name` has the suffix, and may have folders."""
        if not (cls.by_class and classes.overlap):
            return Files(folder / name)
        has_label_map = classes.nested and issubclass(cls, MaskOutput)
        return Files(folder / name if has_label_map else None, [folder / own / name for own in class_folders(classes)])

    @classmethod
    def start(cls, files: "Files", raster: Raster, config: ModelConfig, stack: ExitStack) -> list[Output]:
        """What writes these files."""
        outputs: list[Output] = [stack.enter_context(cls(files.of_image, raster, config))] if files.of_image else []
        if files.of_classes:
            outputs.append(stack.enter_context(_ClassFiles(cls, files.of_classes, raster, config)))
        return outputs


class Files(NamedTuple):
    """Of one output for one image."""

    of_image: Path | None
    of_classes: Sequence[Path] = ()

    @property
    def paths(self) -> list[Path]:
        return [*filter(None, [self.of_image]), *self.of_classes]


class _ClassFiles(Output):
    """An ordinary output for each layer. Only one is open at a time."""

    def __init__(self, kind: type[FileOutput], paths: Sequence[Path], raster: Raster, config: ModelConfig) -> None:
        super().__init__(raster, config)
        self._outputs = (kind(path, raster, flattened(config, index)) for index, path in enumerate(paths))
        self._open: Output | None = None

    def add(self, part: Part) -> None:
        self._open = self._open or self.enter_context(next(self._outputs))
        self._open.add(part._replace(indices=part.indices.clip(max=1)))

    def end_layer(self) -> None:
        assert self._open is not None
        feed_layers([self._open], [[]])
        self._open = None
        self.close()


class FeatureOutput(FileOutput):
    """GeoJSON, one feature to a line."""

    name = "polygons"

    def __init__(self, path: Path, raster: Raster, config: ModelConfig) -> None:
        super().__init__(path, raster, config)
        self._stream = self.enter_context(path.open("w", encoding="utf-8"))
        self._stream.write(f'{{"type": "FeatureCollection", "description": "{MODEL_MADE}", "features": [')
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
    joins: ClassVar["type[JointOutput] | None"] = None
    """If the folder has that table too, `write` gets its measurement of each image, under its name."""
    of_failure: ClassVar[Any] = None
    """The measurement of an image that could not be predicted, if the file lists those too."""

    @classmethod
    def relative_path(cls) -> Path:
        raise NotImplementedError

    @classmethod
    def write(cls, path: Path, measured: Mapping[str, Any], config: ModelConfig) -> None:
        """`measured` has each image's measurement, by its relative path."""
        raise NotImplementedError

    @classmethod
    def companions(cls, measured: Mapping[str, Any], config: ModelConfig) -> dict[str, Callable[[Path], None]]:
        """Files beside it, by name, each with what writes it. One that a user has edited stays."""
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
    def write(cls, path: Path, measured: Mapping[str, Any], config: ModelConfig) -> None:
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


class MaskOutput(FileOutput):
    """The classes, in the training labels' own encoding. Nested regions are painted over one another."""

    name = "mask"
    in_subfolder = takes_layers = False
    by_class = True

    def __init__(self, path: Path, raster: Raster, config: ModelConfig) -> None:
        super().__init__(path, raster, config)
        self._write = self.enter_context(self._writer(flattened(config).classes))

    def _writer(self, classes: Classes) -> AbstractContextManager[Write]:
        return mask_writer(self.path, self.raster, classes, mark=MODEL_MADE)

    def add(self, part: Part) -> None:
        self._write(part.window, label_map(part.indices) if self.config.classes.overlap else part.indices)


class ConfidenceOutput(FileOutput):
    """The probability of each pixel's class, in percent."""

    name = "confidence"
    wanted = Wanted(confidence=True)
    by_class = True
    NO_DATA = 255

    def __init__(self, path: Path, raster: Raster, config: ModelConfig) -> None:
        super().__init__(path, raster, config)
        blank = np.full((1, 1), self.NO_DATA, np.uint8)
        self._write = self.enter_context(raster_writer(path, raster, blank))

    def add(self, part: Part) -> None:
        self._write(part.window, np.where(part.indices == IGNORE, np.uint8(self.NO_DATA), part.confidence))


class OverlayOutput(FileOutput):
    """The classes' colours over the image, with a legend."""

    name = "overlays"
    takes_layers = False
    LONGEST_SIDE = 4096

    def __init__(self, path: Path, raster: Raster, config: ModelConfig) -> None:
        super().__init__(path, raster, config)
        self._preview = start_preview(raster, config, self.LONGEST_SIDE)

    @staticmethod
    def suffix(mask_suffix: str) -> str:
        return ".jpg"

    def add(self, part: Part) -> None:
        photo = photo_for(self._preview, part.pixels, self.config)
        self._preview.add(part.window, photo=photo, indices=as_layer(part.indices))

    def finish(self) -> None:
        layers, classes = self._preview.layers, self.config.classes
        colors = palette(classes, of_volumes=self.config.model.volume is not None)
        areas, rgba = class_areas(layers["indices"], len(classes)), class_map(layers["indices"], colors)
        shown = [index for index in np.argsort(-areas, kind="stable").tolist() if areas[index] and colors[index, 3]]
        entries = [(classes.names[index], colors[index]) for index in shown]
        write_jpeg(self.path, with_legend(self._painted(layers, rgba), entries, rgba[..., 3] > 0))
        if isinstance(self._preview, Preview):
            write_place(self.path, self.raster.geo, self._preview.stride)

    def _painted(self, layers: Mapping[str, np.ndarray], rgba: np.ndarray) -> np.ndarray:
        return over_photo(layers["photo"], rgba)


class PolygonOutput(FeatureOutput):
    """A region is cut where it crosses into another block."""

    mask_block = 4096

    def add(self, part: Part) -> None:
        for feature in polygon_features(self.raster, self.config.classes, part.window, part.indices):
            self.write(feature)


class AreaOutput(TableOutput):
    """Each class's pixels and square metres, or voxels and millilitres."""

    name = "areas"
    mask_block = 1024

    def __init__(self, raster: Raster, config: ModelConfig) -> None:
        super().__init__(raster, config)
        self._counter = AreaCounter(raster, len(self.config.classes))

    def add(self, part: Part) -> None:
        self._counter.add(part.window, part.indices)

    def finish(self) -> None:
        pixels, sizes = self._counter.areas()
        classes = self.config.classes
        count, size = ("voxels", "millilitres") if self.config.model.volume else ("pixels", "square_metres")
        self.set_columns(
            {
                "class": classes.names,
                "value": [item.value for item in classes.items],
                count: pixels,
                size: [None] * len(classes) if sizes is None else sizes,
            }
        )

    def set_columns(self, columns: Mapping[str, Any]) -> None:
        """The background of layers is no class."""
        super().set_columns({name: cells[int(self.in_layers) :] for name, cells in columns.items()})


class NumberedOutput(FileOutput):
    """0 for the background and for no data, and each object's number."""

    name = NUMBERED_MASKS
    wanted = Wanted(objects=True)
    by_class = True
    suffix = staticmethod(numbered_suffix)
    _write: Write | None = None

    def add(self, part: Part) -> None:
        dtype = np.uint16 if part.object_count <= np.iinfo(np.uint16).max else np.int32
        if self._write is None:
            self._write = self.enter_context(self._writer(dtype))
        self._write(part.window, part.objects.astype(dtype))

    def _writer(self, dtype: type[np.integer]) -> AbstractContextManager[Write]:
        return raster_writer(self.path, self.raster, np.zeros((1, 1), dtype), tiled=False, mark=MODEL_MADE)


class ObjectOverlayOutput(OverlayOutput):
    """With a line between objects that touch, and their numbers. Where classes overlap, outlines are enough."""

    wanted = Wanted(objects=True)
    _WHITE = 255

    def add(self, part: Part) -> None:
        super().add(part)
        if not self.config.classes.overlap:
            self._preview.add(part.window, objects=part.objects)

    def _painted(self, layers: Mapping[str, np.ndarray], rgba: np.ndarray) -> np.ndarray:
        overlay = super()._painted(layers, rgba)
        if self.config.classes.overlap:
            return overlay
        overlay[seams(layers["objects"])] = self._WHITE
        return with_numbers(overlay, layers["objects"])


class _Measuring:
    """An ObjectMeter needs the count, which comes with the first part."""

    def __init__(self, raster: Raster) -> None:
        self._shape = shape_of(raster)
        self._meter: ObjectMeter | None = None

    def add(self, part: Part, layers: Sequence[np.ndarray] = ()) -> None:
        self._meter = self._meter or ObjectMeter(self._shape, part.object_count, len(layers))
        self._meter.add(part.window, part.objects, part.indices, layers)

    def finish(self) -> Measures:
        """Then it takes the next layer."""
        meter, self._meter = self._meter, None
        assert meter is not None
        return meter.finish()


class ObjectPolygonOutput(FeatureOutput):
    """One feature for each object, however far it reaches."""

    wanted = Wanted(objects=True)

    def __init__(self, path: Path, raster: Raster, config: ModelConfig) -> None:
        super().__init__(path, raster, config)
        self._measuring = _Measuring(raster)
        self._numbers = self.enter_context(closing(Scratch(raster.width, np.int32)))

    def add(self, part: Part) -> None:
        self._measuring.add(part)
        self._numbers.write(part.window, part.objects)

    def end_layer(self) -> None:
        measures = self._measuring.finish()
        sizes = in_real_units(measures, self.raster)
        boxes = np.column_stack([measures.first, measures.last - measures.first + 1])
        for row, box in enumerate(boxes.tolist()):
            item = self.config.classes.items[measures.indices[row]]
            properties = {"object": row + 1, "class": item.name, "value": item.value}
            properties |= {"area": rounded(sizes["area"][row].item()), "unit": sizes["unit"][row]}
            self.write({"type": "Feature", "properties": properties, "geometry": self._outline(row + 1, box)})

    def _outline(self, number: int, box: Sequence[int]) -> dict[str, Any]:
        """Parts that meet only at corners are polygons of their own, as a valid geometry must have them."""
        window = Window(*box)
        inside = np.concatenate([self._numbers.read(strip) == number for strip in window.in_strips()])
        polygons = [polygon for polygon, _ in traced(self.raster, window, inside.view(np.uint8), inside)]
        if len(polygons) == 1:
            return polygons[0]
        parts = [one["coordinates"] if one["type"] == "MultiPolygon" else [one["coordinates"]] for one in polygons]
        return {"type": "MultiPolygon", "coordinates": [rings for part in parts for rings in part]}


class ObjectTable(TableOutput):
    """A row for each object."""

    name = "objects"
    wanted = Wanted(confidence=True, objects=True)
    needs_pixels = True

    def __init__(self, raster: Raster, config: ModelConfig) -> None:
        super().__init__(raster, config)
        self._layers: list[Measures] = []
        self._measuring = _Measuring(raster)

    def add(self, part: Part) -> None:
        self._measuring.add(part, [*np.moveaxis(part.pixels, 2, 0), part.confidence])

    def end_layer(self) -> None:
        self._layers.append(self._measuring.finish())

    def finish(self) -> None:
        measures = Measures._make(
            None if one[0] is None else np.concatenate(one) for one in zip(*self._layers, strict=True)
        )
        *band_means, percent = measures.means.T
        at_border = (measures.first == 0) | (measures.last + 1 == shape_of(self.raster))
        sizes = in_real_units(measures, self.raster)
        place = {name: sizes.pop(name) for name in ON_A_MAP if name in sizes}
        names, bands = self.config.classes.names, self.config.bands
        by_band = dict(zip(bands.chosen_names or [band + 1 for band in bands.chosen], band_means, strict=True))
        self.set_columns(
            {
                "object": np.concatenate([np.arange(len(layer.pixels)) + 1 for layer in self._layers]),
                "class": [names[index] for index in measures.indices],
                **sizes,
                **{f"mean_{band}": means for band, means in by_band.items()},
                "confidence": (percent / 100).round(3),
                "touches_border": at_border.any(1),
                **place,
                **{f"sum_{band}": means * measures.pixels for band, means in by_band.items()},
            }
        )


class CountTable(TableOutput):
    """A row for each class but the background, also where there is none of it. An image without data has no count."""

    name = "counts"
    wanted = Wanted(objects=True)
    _has_data = False

    def __init__(self, raster: Raster, config: ModelConfig) -> None:
        super().__init__(raster, config)
        self._counts, self._indices = np.zeros(len(self.config.classes), int), np.zeros(0, np.int16)

    def add(self, part: Part) -> None:
        if not self._indices.size:
            self._indices = np.zeros(part.object_count + 1, np.int16)
        self._indices[part.objects] = part.indices
        self._has_data = self._has_data or bool((part.indices != IGNORE).any())

    def end_layer(self) -> None:
        self._counts += np.bincount(self._indices[1:], minlength=len(self._counts))
        self._indices = self._indices[:0]

    def finish(self) -> None:
        classes, counts = self.config.classes, self._counts
        listed = classes.foreground
        self.set_columns(
            {
                "class": [classes.names[index] for index in listed],
                "count": [counts[index] if self._has_data else None for index in listed],
            }
        )
