"""Predictions in the forms that labelling tools import, each marked as model-made."""

import base64
import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

import cv2
import numpy as np
from PIL import Image

from maskwright.errors import FileError
from maskwright.inference.outputs import FileOutput, JointOutput
from maskwright.inference.postprocessing import Part, Wanted
from maskwright.io.colors import palette
from maskwright.io.gdal import gdal
from maskwright.io.itk import write_segmentation
from maskwright.io.masks import number_regions
from maskwright.io.raster import Raster
from maskwright.io.volume import VolumeRaster
from maskwright.models.targets import target_of
from maskwright.schema.classes import MODEL_MADE, rgb_as_hex
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.window import Window, window_of
from maskwright.support.files import relative_path, write_xml

_MAX_PIXELS = 100_000_000
_LABELME_VERSION = "5.4.0"
"""The first that has shapes of the type `mask`."""
_MIN_CORNERS = 3
_BRUSH_LENGTH_BITS = (3, 4, 8, 16)
_BRUSH_CHANNELS = 4
_MAX_PIXELS_FOR_BRUSHED_INSTANCES = 1 << 20
"""Each brush encodes the whole image, so their bytes grow with the number of instances times the area."""
_Encoded = tuple[Any, ...]
"""An image's height and width; each region's class name and its form in the tool; and the folders that it lies in."""
_NO_FRAME = 1_000_000_000
"""Where no name matches, CVAT takes an image's `id` for a frame number. From this one on it finds none, and refuses."""
_GREY = "#808080"
_UNSAFE_IN_A_NAME = re.compile(r"[^\w -]")


class PredictedRegion(NamedTuple):
    class_index: int
    box: Window
    inside: np.ndarray
    number: int = 0
    """In the numbered mask, if it is an object."""

    def rings(self) -> list[np.ndarray]:
        """Corners [x, y] along the edges of its pixels: of each part, and of each hole."""
        from rasterio import features

        with gdal():
            parts = list(features.shapes(self.inside.view(np.uint8), self.inside))
        return [np.add(ring[:-1], (self.box.left, self.box.top)) for part, _ in parts for ring in part["coordinates"]]

    def runs(self, size: tuple[int, int], *, down_columns: bool = False) -> list[int]:
        """Over an image of this size, by turns outside and inside."""
        (top, left, _, _), (height, width), inside = self.box, size, self.inside
        if down_columns:
            top, left, width, inside = left, top, height, inside.T
        rows, columns = np.nonzero(np.diff(inside, axis=1, prepend=False, append=False))
        places, times = np.unique((top + rows) * width + left + columns, return_counts=True)
        changes = places[times == 1]  # A run that ends where the next starts goes on.
        return np.trim_zeros(np.diff(changes, prepend=0, append=size[0] * size[1]), "b").tolist()


class RegionFinder:
    """Each object, if the model has learned objects, and otherwise each class. A background is left out."""

    def __init__(self, raster: Raster, config: ModelConfig) -> None:
        if raster.whole.area > _MAX_PIXELS:
            raise FileError(raster.path, f"has over {_MAX_PIXELS:,} pixels, the limit for --format. Use --polygons.")
        self._target = target_of(config)
        self._indices = np.zeros((raster.height, raster.width), np.int16)
        self._objects = np.zeros((raster.height, raster.width), np.int32)

    def add(self, part: Part) -> None:
        self._indices[part.window.slices] = part.indices
        self._objects[part.window.slices] = part.objects

    def regions(self, *, connected: bool = False) -> Iterator[PredictedRegion]:
        """With `connected`, a class comes in pieces. Specks that are not counted as objects are left out."""
        from scipy import ndimage

        classes = self._target.classes
        by_class = (self._indices + 1) * np.isin(self._indices, classes.shown())
        layers = [by_class]
        if connected or self._target.has_instances:  # The value 0 holds no objects, and may yet be the sky.
            layers = [number_regions(by_class * (self._indices == classes.background)), self._objects]
        for numbers in layers:
            for number, found in enumerate(ndimage.find_objects(numbers), 1):
                if found:
                    box, inside = window_of(found), numbers[found] == number
                    index = int(self._indices[found][inside][0])
                    yield PredictedRegion(index, box, inside, number * (numbers is self._objects))


class _OneFile(JointOutput):
    wanted = Wanted(objects=True)
    file_name: str

    def __init__(self, raster: Raster, config: ModelConfig) -> None:
        super().__init__(raster, config)
        self._finder, self._size = RegionFinder(raster, self.config), (raster.height, raster.width)
        self._regions: list[tuple[str, Any]] = []
        self._folders = Path(os.path.abspath(raster.path)).parent.parts[1:]

    def add(self, part: Part) -> None:
        self._finder.add(part)

    def end_layer(self) -> None:
        names = self.config.classes.names
        self._regions += [(names[one.class_index], self.encode(one)) for one in self._finder.regions()]

    def finish(self) -> None:
        self.measurement = *self._size, self._regions, *self._folders

    def encode(self, region: PredictedRegion) -> Any:
        raise NotImplementedError

    @classmethod
    def relative_path(cls) -> Path:
        return Path(cls.name, cls.file_name)


def _colors(config: ModelConfig, measured: Mapping[str, _Encoded]) -> dict[str, str]:
    """By the name of each class that is written: the model's, and then those that only other models' masks have."""
    colors = palette(config.classes)
    own = {config.classes.names[index]: rgb_as_hex(colors[index]) for index in config.classes.shown()}
    return own | {name: _GREY for _, _, regions, *_ in measured.values() for name, _ in regions if name not in own}


class CocoOutput(_OneFile):
    name, file_name = "coco", "annotations.json"

    def encode(self, region: PredictedRegion) -> dict[str, Any]:
        from pycocotools import mask

        top, left, height, width = region.box
        rle = mask.frPyObjects({"size": self._size, "counts": region.runs(self._size, down_columns=True)}, *self._size)
        segmentation = {"size": self._size, "counts": rle["counts"].decode()}
        return {"segmentation": segmentation, "area": int(region.inside.sum()), "bbox": [left, top, width, height]}

    @classmethod
    def write(cls, path: Path, measured: Mapping[str, _Encoded], config: ModelConfig) -> None:
        ids = {label: number for number, label in enumerate(_colors(config, measured), 1)}
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number, (name, (height, width, regions, *_)) in enumerate(measured.items(), 1):
            images.append({"id": number, "file_name": name, "height": height, "width": width})
            for label, fields in regions:
                links = {"id": len(annotations) + 1, "image_id": number, "category_id": ids[label], "iscrowd": 0}
                annotations.append(links | fields)
        categories = [{"id": number, "name": label} for label, number in ids.items()]
        content = {"images": images, "categories": categories, "annotations": annotations}
        path.write_text(json.dumps({"info": {"description": MODEL_MADE}, "licenses": [], **content}), "utf-8")


class CvatOutput(_OneFile):
    name, file_name = "cvat", "annotations.xml"

    def encode(self, region: PredictedRegion) -> dict[str, str]:
        top, left, height, width = region.box
        runs = region._replace(box=region.box.seen_from(region.box)).runs((height, width))
        fields = {"rle": ", ".join(map(str, runs)), "left": left, "top": top, "width": width, "height": height}
        return {key: str(value) for key, value in fields.items()}

    @classmethod
    def write(cls, path: Path, measured: Mapping[str, _Encoded], config: ModelConfig) -> None:
        root = Element("annotations")
        SubElement(root, "version").text = "1.1"
        task = SubElement(SubElement(root, "meta"), "task")
        SubElement(task, "name").text = MODEL_MADE
        labels = SubElement(task, "labels")
        for class_name, color in _colors(config, measured).items():
            label = SubElement(labels, "label")
            SubElement(label, "name").text = class_name
            SubElement(label, "color").text = color
        for number, (name, (height, width, regions, *_)) in enumerate(measured.items(), _NO_FRAME):
            image = SubElement(root, "image", id=str(number), name=name, width=str(width), height=str(height))
            for class_name, fields in regions:
                SubElement(image, "mask", fields, label=class_name, source="auto", occluded="0", z_order="0")
        write_xml(path, root)


class LabelStudioOutput(_OneFile):
    name, file_name = "label-studio", "tasks.json"

    def encode(self, region: PredictedRegion) -> str | list[list[float]]:
        is_large = self._size[0] * self._size[1] > _MAX_PIXELS_FOR_BRUSHED_INSTANCES
        return (self._polygon(region) if is_large and region.number else None) or self._brush(region)

    def _polygon(self, region: PredictedRegion) -> list[list[float]] | None:
        """In percent. None if it has holes or several parts."""
        corners, *others = region.rings()
        return None if others else (100 * corners / self._size[::-1]).round(len(str(max(self._size))) - 1).tolist()

    def _brush(self, region: PredictedRegion) -> str:
        """Its RGBA values as a stream of bits, in hex: a head, and then blocks that each repeat one value."""
        longest = 1 << _BRUSH_LENGTH_BITS[-1]
        runs = [_BRUSH_CHANNELS * run for run in region.runs(self._size)]
        bits = [f"{sum(runs):032b}", f"{8 - 1:05b}", *(f"{size - 1:04b}" for size in _BRUSH_LENGTH_BITS)]
        for place, run in enumerate(runs):
            for length in (min(longest, run - start) for start in range(0, run, longest)):
                choice, size = next(pair for pair in enumerate(_BRUSH_LENGTH_BITS) if length <= 1 << pair[1])
                bits.append(f"1{choice:02b}{length - 1:0{size}b}{255 * (place % 2):08b}")
        return np.packbits(np.frombuffer("".join(bits).encode(), np.uint8) - ord("0")).tobytes().hex()

    @classmethod
    def write(cls, path: Path, measured: Mapping[str, _Encoded], config: ModelConfig) -> None:
        tasks = []
        for name, (height, width, regions, *folders) in measured.items():
            shared = {"to_name": "image", "image_rotation": 0, "original_height": height, "original_width": width}
            results = [{"id": f"region{number}", **shared, **cls._result(*one)} for number, one in enumerate(regions)]
            # A storage must cover the file and cannot be the document root, so the address starts at the input's folder.
            top = folders[: len(folders) - name.count("/")][-1:]
            address = f"/data/local-files/?d={quote(os.fsencode('/'.join([*top, name])))}"
            tasks.append(
                {"data": {"image": address}, "predictions": [{"model_version": MODEL_MADE, "result": results}]}
            )
        path.write_text(json.dumps(tasks, separators=(",", ":")), "utf-8")

    @staticmethod
    def _result(label: str, encoded: str | list[list[float]]) -> dict[str, Any]:
        if isinstance(encoded, str):
            value = {"format": "rle", "rle": list(bytes.fromhex(encoded)), "brushlabels": [label]}
            return {"type": "brushlabels", "from_name": "labels", "value": value}
        outline = {"points": encoded, "closed": True, "polygonlabels": [label]}
        return {"type": "polygonlabels", "from_name": "outlines", "value": outline}

    @classmethod
    def companions(cls, measured: Mapping[str, Any], config: ModelConfig) -> dict[str, Callable[[Path], None]]:
        view = Element("View")
        SubElement(view, "Image", name="image", value="$image", zoom="true")
        tools = [SubElement(view, "BrushLabels", name="labels", toName="image")]
        if target_of(config).has_instances:
            tools.append(SubElement(view, "PolygonLabels", name="outlines", toName="image"))
        for tool, (label, color) in product(tools, _colors(config, {}).items()):
            SubElement(tool, "Label", value=label, background=color)
        return {"interface.xml": lambda path: write_xml(path, view)}


class _RegionFile(FileOutput):
    wanted = Wanted(objects=True)

    def __init__(self, path: Path, raster: Raster, config: ModelConfig) -> None:
        super().__init__(path, raster, config)
        self._finder = RegionFinder(raster, self.config)

    def add(self, part: Part) -> None:
        self._finder.add(part)


class ImageJOutput(_RegionFile):
    """A zip for the ROI Manager. Each ROI is named by its class and its number, and covers exactly its pixels."""

    name = "imagej"

    @staticmethod
    def suffix(mask_suffix: str) -> str:
        return ".zip"

    def end_layer(self) -> None:
        from roifile import ROI_TYPE, ImagejRoi

        colors = palette(self.config.classes)
        with zipfile.ZipFile(self.path, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.comment = MODEL_MADE.encode()
            taken = set(archive.namelist())
            for place, region in enumerate(self._finder.regions(connected=True), len(taken)):
                (top, left, height, width), rings = region.box, region.rings()
                if len(rings) == 1:
                    roi = ImagejRoi.frompoints(rings[0].astype(np.int32))
                    roi.roitype = ROI_TYPE.TRACED
                else:
                    steps = _java_path(rings)
                    roi = ImagejRoi(roitype=ROI_TYPE.RECT, multi_coordinates=steps, shape_roi_size=len(steps))
                roi.top, roi.left, roi.bottom, roi.right = top, left, top + height, left + width
                roi.name = f"{self.config.classes.names[region.class_index]} {region.number or ''}".strip()
                roi.stroke_color = bytes([255, *colors[region.class_index, :3]])
                name = _UNSAFE_IN_A_NAME.sub("_", roi.name)  # The ROI Manager shows the entry's name.
                is_distinct = region.number and f"{name}.roi" not in taken
                archive.writestr(f"{name}{'' if is_distinct else f' 0-{place}'}.roi", roi.tobytes())


def _java_path(rings: list[np.ndarray]) -> np.ndarray:
    """For each ring: 0 moves to its first corner, 1 draws a line to each other, and 4 closes it."""
    steps = (np.column_stack([np.arange(len(ring)) > 0, ring]) for ring in rings)
    return np.concatenate([np.append(one, 4) for one in steps]).astype(np.float32)


class SlicerOutput(FileOutput):
    """A segmentation for 3D Slicer, with a named and coloured segment for each class but the background.

    As in Slicer, a segment goes into the first layer in which it overlaps no other.
    """

    name = "slicer"

    def __init__(self, path: Path, raster: Raster, config: ModelConfig) -> None:
        super().__init__(path, raster, config)
        classes = self.config.classes
        self._segments = classes.foreground
        self._values = np.zeros(len(classes) + 1, np.min_scalar_type(len(classes)))  # The last is for IGNORE.
        self._values[self._segments] = np.arange(len(self._segments)) + 1
        self._mask = np.zeros((raster.height, raster.width), self._values.dtype)
        self._layers: list[np.ndarray] = []
        self._layer_of_segment: list[int] = []

    @staticmethod
    def suffix(mask_suffix: str) -> str:
        return ".seg.nrrd"

    def add(self, part: Part) -> None:
        self._mask[part.window.slices] = self._values[part.indices]

    def end_layer(self) -> None:
        free = (place for place, layer in enumerate(self._layers) if not np.logical_and(layer, self._mask).any())
        place = next(free, len(self._layers))
        if place == len(self._layers):
            self._layers.append(np.zeros_like(self._mask))
        self._layers[place] += self._mask
        self._layer_of_segment += [place] * (1 if self.in_layers else len(self._segments))

    def finish(self) -> None:
        assert isinstance(self.raster, VolumeRaster)
        classes, colors = self.config.classes, palette(self.config.classes, of_volumes=True)
        placed = zip(self._segments, self._layer_of_segment, strict=True)
        segments = [(classes.names[index], colors[index, :3] / 255, layer) for index, layer in placed]
        layers = list(map(self.raster.as_stored, self._layers))
        stored = np.stack(layers, -1) if len(layers) > 1 else layers[0]
        write_segmentation(self.path, stored, self.raster.file, segments)


class LabelMeOutput(_RegionFile):
    """A polygon for each region. One with holes, which no polygon can hold, is a mask."""

    name = "labelme"

    def __init__(self, path: Path, raster: Raster, config: ModelConfig) -> None:
        super().__init__(path, raster, config)
        self._found: list[dict[str, Any]] = []

    @staticmethod
    def suffix(mask_suffix: str) -> str:
        return ".json"

    def end_layer(self) -> None:
        self._found += self._shapes()

    def finish(self) -> None:
        content = {
            "version": _LABELME_VERSION,
            "flags": {MODEL_MADE: True},
            "shapes": self._found,
            "imagePath": relative_path(self.raster.path, self.path.parent),
            "imageData": None,
            "imageHeight": self.raster.height,
            "imageWidth": self.raster.width,
        }
        self.path.write_text(json.dumps(content), "utf-8")

    def _shapes(self) -> Iterator[dict[str, Any]]:
        for region in self._finder.regions(connected=True):
            top, left, height, width = region.box
            shape: dict[str, Any] = {
                "label": self.config.classes.names[region.class_index],
                "group_id": region.number or None,
                "description": "",
                "flags": {},
            }
            outlines, _ = cv2.findContours(region.inside.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
            if len(outlines) == 1 and len(outlines[0]) >= _MIN_CORNERS:
                yield shape | {"shape_type": "polygon", "points": np.add(outlines[0][:, 0], (left, top)).tolist()}
                continue
            png = io.BytesIO()
            Image.fromarray(region.inside.view(np.uint8)).save(png, "PNG")
            corners = [[left, top], [left + width - 1, top + height - 1]]
            yield shape | {
                "shape_type": "mask",
                "points": corners,
                "mask": base64.b64encode(png.getvalue()).decode(),
            }
