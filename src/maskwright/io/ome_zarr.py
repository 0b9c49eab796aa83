"""OME-Zarr images, of versions 0.1 to 0.5. zarr reads their arrays."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.errors import FileError
from maskwright.io.pyramid import Pyramid
from maskwright.io.raster import PixelSize, Raster, check_limits, distinct_names, naming_errors
from maskwright.io.slides import library
from maskwright.io.tiff import TiffStack
from maskwright.io.volume import MICRON, MICRONS_IN_A_MILLIMETRE, MILLIMETRES, Grid, as_raster
from maskwright.schema.window import Window

_MILLIMETRES = MILLIMETRES | {"centimeter": 10.0, "millimeter": 1.0, "micrometer": 1e-3, "nanometer": 1e-6}
_OLD_AXES = "tczyx"
"""Those of versions that name none."""
_AXIS_OF_TYPE = {"time": "t", "channel": "c"}
_MAX_SIDE_IMAGE = 4096**2
"""In pixels. bioformats2raw keeps a slide's label and overview as further images."""


def _attributes(group: Path) -> dict[str, Any]:
    """Empty for a folder that is no group."""
    if (group / "zarr.json").is_file():
        found = json.loads((group / "zarr.json").read_bytes()).get("attributes", {})
    else:
        found = json.loads((group / ".zattrs").read_bytes()) if (group / ".zattrs").is_file() else {}
    return found.get("ome", found)


def _image_group(path: Path) -> Path:
    return path if "multiscales" in _attributes(path) else path / "0"


def multiscales_of(image: Pyramid) -> tuple[dict[str, Any], list[str]]:
    """Its metadata, and its axes as t, c, z, y and x."""
    full = image.levels[0]
    assert isinstance(full, _StoredLevel)
    return _attributes(_image_group(image.path))["multiscales"][0], list(full.sizes)


def label_groups(path: Path) -> list[Path]:
    """The label images inside an image, each of which opens as one."""
    return sorted(one for folder in ("labels", "0/labels") for one in (path / folder).glob("[!.]*") if one.is_dir())


def label_names(path: Path) -> dict[int, str]:
    """Of the values of a label image, if it names each that it lists."""
    named, entries = {}, _attributes(path).get("image-label", {}).get("properties", ())
    for entry in entries:
        name = next((entry[key] for key in ("class", "class_name", "name") if key in entry), None)
        if isinstance(name, str) and not name[-1:].isdigit() and "label-value" in entry:  # `cell 7` is no class.
            named[int(entry["label-value"])] = name
    return named if len(named) == len(entries) else {}


def image_files(path: Path) -> list[Path]:
    """Its chunks and metadata, without its labels."""
    found = []
    for folder, inner, names in os.walk(path):
        inner[:] = sorted(name for name in inner if name not in ("labels", "tables"))
        found += [Path(folder, name) for name in sorted(names) if name != ".DS_Store"]
    return found


def open_zarr(path: Path) -> Raster:
    """A Pyramid, or a volume if it has several slices."""
    group = _image_group(path)
    attributes = _attributes(group)
    if "multiscales" not in attributes:
        what = (
            "a plate of many images" if "plate" in _attributes(path) else "no OME-Zarr image: it has no `multiscales`"
        )
        raise FileError(path, f"is {what}. Save each image as an OME-Zarr or an OME-TIFF of its own.")
    scales = attributes["multiscales"][0]
    levels = [_StoredLevel(path, group, scales, dataset) for dataset in scales["datasets"]]
    full = levels[0]
    if group != path and (path / "1").is_dir():
        second = open_zarr(path / "1")
        if second.whole.area > min(_MAX_SIDE_IMAGE, full.whole.area / 4):
            raise FileError(path, "contains several images. Convert each by itself, with bioformats2raw's --series.")
    if full.sizes.get("t", 1) > 1:
        raise FileError(path, f"has {full.sizes['t']} frames in time. Save each as an image of its own.")
    if full.sizes.get("z", 1) > 1:
        return as_raster(_Stack(full))
    image = Pyramid(levels)
    image.descriptions = tuple(one.get("label") for one in attributes.get("omero", {}).get("channels", ()))
    image.band_names = distinct_names(image.descriptions, image.bands) if image.bands > 1 else ()
    return image


class _StoredLevel(Raster):
    def __init__(self, path: Path, group: Path, scales: dict[str, Any], dataset: dict[str, Any]) -> None:
        self.path, self.format = path, "Zarr"
        self._array = library("zarr").open_array(group, path=dataset["path"], mode="r")
        if "pickle" in repr(self._array.metadata).lower() or self._array.dtype.kind not in "biuf":
            raise FileError(
                path, "contains other things than numbers, and opening them could run code. Export it again."
            )
        stated = scales.get("axes") or _OLD_AXES[-self._array.ndim :]
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in stated]
        names = [_AXIS_OF_TYPE.get(axis.get("type", ""), axis["name"].lower()) for axis in axes]
        self.sizes: dict[str, int] = dict(zip(names, self._array.shape, strict=True))
        if not {"y", "x"} <= set(names) or any(size > 1 for name, size in self.sizes.items() if name not in _OLD_AXES):
            raise FileError(path, f"has the axes {', '.join(names)}. Save it with x and y, and any of t, c and z.")
        self.height, self.width, self.bands = self.sizes["y"], self.sizes["x"], self.sizes.get("c", 1)
        self.one_bit = self._array.dtype == bool
        self.dtype = np.dtype(np.uint8) if self.one_bit else self._array.dtype.newbyteorder("=")
        check_limits(path, int(np.prod(self._array.chunks)), 1, self.bands, self.dtype.itemsize)

        sides = np.array([_MILLIMETRES.get(str(axis.get("unit")).lower(), 0) for axis in axes], float)
        for step in (*dataset.get("coordinateTransformations", ()), *scales.get("coordinateTransformations", ())):
            sides *= step.get("scale", 1)
        self.millimetres: dict[str, float] = dict(zip(names, sides.tolist(), strict=True))
        height, width = (self.millimetres[name] * MICRONS_IN_A_MILLIMETRE for name in "yx")
        self.pixel_size = PixelSize(height, width, MICRON) if min(height, width) > 0 else None

    def voxels(self, window: Window) -> np.ndarray:
        """[slices, rows, columns, bands]"""
        wanted = {"z": slice(None), "y": window.slices[0], "x": window.slices[1], "c": slice(None)}
        with naming_errors(self.path):
            values = self._array[tuple(wanted.get(name, 0) for name in self.sizes)]
        kept = [name for name in self.sizes if name in wanted]
        values = values.transpose([kept.index(name) for name in wanted if name in kept])
        values = np.ascontiguousarray(values, self.dtype).reshape(-1, window.height, window.width, self.bands)
        return values * np.uint8(255) if self.one_bit else values

    def read(self, window: Window | None = None) -> np.ndarray:
        return self.voxels(window or self.whole)[0]


class _Stack(TiffStack):
    """Level 0 of an image with several slices. Its masks are OME-TIFFs."""

    def __init__(self, level: _StoredLevel) -> None:
        self.path, self.mask_suffix, self.bands, self._is_ome, self._level = (
            level.path,
            ".tif",
            level.bands,
            True,
            level,
        )
        depth, height, width = (level.millimetres[name] for name in "zyx")
        spacing = (depth, height, width) if min(depth, height, width) > 0 else None
        self.grid = Grid.unplaced((level.sizes["z"], level.height, level.width), spacing)
        self.check()

    def load(self) -> np.ndarray:
        return self._level.voxels(self._level.whole)
