"""Separate objects: as a numbered mask, as polygons, and in tables."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.objects.measuring import Measures, ObjectMeter
from maskwright.objects.scratch import Scratch
from maskwright.objects.units import ON_A_MAP, in_real_units
from maskwright.prediction.masks import Part, Wanted
from maskwright.prediction.outputs.base import FeatureOutput, FileOutput, TableOutput, rounded
from maskwright.prediction.outputs.of_masks import OverlayOutput
from maskwright.rasters.base import Raster
from maskwright.rasters.display.colors import seams
from maskwright.rasters.measuring import traced
from maskwright.rasters.volume_rasters import shape_of
from maskwright.rasters.writing import Write, raster_writer
from maskwright.runs.ledger import NUMBERED_MASKS, numbered_suffix
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE
from maskwright.schema.window import Window


class NumberedOutput(FileOutput):
    """0 for the background and for no data, and each object's number."""

    name = NUMBERED_MASKS
    wanted = Wanted(objects=True)
    suffix = staticmethod(numbered_suffix)
    _write: Write | None = None

    def add(self, part: Part) -> None:
        dtype = np.uint16 if part.object_count <= np.iinfo(np.uint16).max else np.int32
        if self._write is None:
            self._write = self.enter_context(
                raster_writer(self.path, self.raster, np.zeros((1, 1), dtype), tiled=False)
            )
        self._write(part.window, part.objects.astype(dtype))


class ObjectOverlayOutput(OverlayOutput):
    """With a line between objects that touch."""

    wanted = Wanted(objects=True)
    _WHITE = 255

    def add(self, part: Part) -> None:
        super().add(part)
        self._preview.add(part.window, objects=part.objects)

    def _painted(self, layers: Mapping[str, np.ndarray], colors: np.ndarray) -> np.ndarray:
        overlay = super()._painted(layers, colors)
        overlay[seams(layers["objects"])] = self._WHITE
        return overlay


class _Measuring:
    """An ObjectMeter needs the count, which comes with the first part."""

    def __init__(self, raster: Raster) -> None:
        self._shape = shape_of(raster)
        self._meter: ObjectMeter | None = None

    def add(self, part: Part, layers: Sequence[np.ndarray] = ()) -> None:
        self._meter = self._meter or ObjectMeter(self._shape, part.object_count, len(layers))
        self._meter.add(part.window, part.objects, part.indices, layers)

    def finish(self) -> Measures:
        assert self._meter is not None
        return self._meter.finish()


class ObjectPolygonOutput(FeatureOutput):
    """One feature for each object, however far it reaches."""

    wanted = Wanted(objects=True)

    def __init__(self, path: Path, raster: Raster, card: Card) -> None:
        super().__init__(path, raster, card)
        self._measuring = _Measuring(raster)
        self._numbers = self.enter_context(closing(Scratch(raster.width, np.int32)))

    def add(self, part: Part) -> None:
        self._measuring.add(part)
        self._numbers.write(part.window, part.objects)

    def finish(self) -> None:
        measures = self._measuring.finish()
        sizes = in_real_units(measures, self.raster)
        boxes = np.column_stack([measures.first, measures.last - measures.first + 1])
        for row, box in enumerate(boxes.tolist()):
            item = self.card.classes.items[measures.indices[row]]
            properties = {"object": row + 1, "class": item.name, "value": item.value}
            properties |= {"area": rounded(sizes["area"][row].item()), "unit": sizes["unit"][row]}
            self.write({"type": "Feature", "properties": properties, "geometry": self._outline(row + 1, box)})
        super().finish()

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

    def __init__(self, raster: Raster, card: Card) -> None:
        super().__init__(raster, card)
        self._raster = raster
        self._measuring = _Measuring(raster)

    def add(self, part: Part) -> None:
        self._measuring.add(part, [*np.moveaxis(part.pixels, 2, 0), part.confidence])

    def finish(self) -> None:
        measures = self._measuring.finish()
        *band_means, percent = measures.means.T
        at_border = (measures.first == 0) | (measures.last + 1 == shape_of(self._raster))
        sizes = in_real_units(measures, self._raster)
        place = {name: sizes.pop(name) for name in ON_A_MAP if name in sizes}
        names = self._card.classes.names
        self.set_columns(
            {
                "object": np.arange(len(percent)) + 1,
                "class": [names[index] for index in measures.indices],
                **sizes,
                **dict(zip(_band_columns(self._card), band_means, strict=True)),
                "confidence": (percent / 100).round(3),
                "touches_border": at_border.any(1),
                **place,
            }
        )


def _band_columns(card: Card) -> list[str]:
    bands = card.bands
    return [f"mean_{name}" for name in bands.chosen_names or [band + 1 for band in bands.chosen]]


class CountTable(TableOutput):
    """A row for each class but the background, also where there is none of it. An image without data has no count."""

    name = "counts"
    wanted = Wanted(objects=True)
    _has_data = False

    def add(self, part: Part) -> None:
        if part.window.top == 0:
            self._indices = np.zeros(part.object_count + 1, np.int16)
        self._indices[part.objects] = part.indices
        self._has_data = self._has_data or bool((part.indices != IGNORE).any())

    def finish(self) -> None:
        classes = self._card.classes
        counts = np.bincount(self._indices[1:], minlength=len(classes))
        listed = [index for index in range(len(classes)) if index != classes.background]
        self.set_columns(
            {
                "class": [classes.names[index] for index in listed],
                "count": [counts[index] if self._has_data else None for index in listed],
            }
        )
