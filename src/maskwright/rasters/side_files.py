"""What GIS programs read beside a raster: a world file with its place, and an `.aux.xml` with its CRS and class names."""

import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from maskwright.errors import FileError
from maskwright.rasters.base import Geo, naming_errors
from maskwright.rasters.gdal_files import gdal, is_usable
from maskwright.schema.classes import Classes, code_of
from maskwright.support.names import reachable
from maskwright.support.xml import write_xml

PLACED_BY_WORLD_FILES = (".png", ".jpg", ".jpeg")
"""Formats that cannot store their place on a map themselves."""
_MOST_LISTED_VALUE = 65535
_FIELDS = {"Value": (0, 5), "Class": (2, 2), "Red": (0, 6), "Green": (0, 7), "Blue": (0, 8), "Alpha": (0, 9)}
"""GDAL's numbers for the type and the use of each column of an attribute table."""


def aux_file(path: Path) -> Path:
    return Path(f"{path}.aux.xml")


def world_suffixes(suffix: str) -> tuple[str, ...]:
    """Those that GDAL looks for beside an image, the usual one first: `.pgw`, `.pngw` and `.wld` for `.png`."""
    return f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"


def world_file(path: Path) -> Path | None:
    endings = world_suffixes(path.suffix.lower())
    candidates = (path.with_name(path.stem + cased) for ending in endings for cased in (ending, ending.upper()))
    return next(filter(os.path.isfile, candidates), None)


def place_of_image(path: Path, driver: str) -> Geo | None:
    """From its world file. The CRS is that of its `.aux.xml` or its `.prj`."""
    world = world_file(path) if path.suffix.lower() in PLACED_BY_WORLD_FILES else None
    if world is None:
        return None
    with gdal() as rasterio, rasterio.open(reachable(path), driver=driver) as file:
        crs, transform = file.crs, file.transform
    if transform.is_identity or not is_usable(transform):
        raise FileError(world, "is no world file, which has six lines of one finite number each. Fix it, or remove it.")
    projection = path.with_suffix(".prj")
    if not crs and projection.is_file():
        with naming_errors(projection):
            crs = rasterio.CRS.from_wkt(projection.read_text("utf-8-sig"))
    return Geo(crs or None, transform)


def write_place(path: Path, geo: Geo | None, stride: int = 1) -> None:
    """For a PNG or a JPEG that shows every `stride`-th pixel of a raster with this place."""
    if geo is None or not geo.transform:
        return
    a, b, c, d, e, f = geo.transform[:6]
    a, b, d, e = (stride * step for step in (a, b, d, e))
    lines = a, d, b, e, c + (a + b) / 2, f + (d + e) / 2  # It gives the centre of the first pixel.
    path.with_suffix(world_suffixes(path.suffix)[0]).write_text("".join(f"{line!r}\n" for line in lines), "ascii")
    if geo.crs:
        _add_to_aux_file(path, _element("SRS", geo.crs.to_wkt()))


def write_class_names(path: Path, classes: Classes, colors: np.ndarray) -> None:
    """As category names and as an attribute table, for a mask of one band."""
    values = [code_of(item.value) for item in classes.items]
    band = ElementTree.Element("PAMRasterBand", band="1")
    if min(values) >= 0 and max(values) <= _MOST_LISTED_VALUE:
        names = dict(zip(values, classes.names, strict=True))
        band.append(_list("CategoryNames", "Category", [names.get(value, "") for value in range(max(values) + 1)]))

    table = ElementTree.SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
    for index, (name, (kind, use)) in enumerate(_FIELDS.items()):
        field = ElementTree.SubElement(table, "FieldDefn", index=str(index))
        field.extend([_element("Name", name), _element("Type", kind), _element("Usage", use)])
    for index, (value, name, color) in enumerate(zip(values, classes.names, colors.tolist(), strict=True)):
        table.append(_list("Row", "F", [value, name, *color]))
        table[-1].set("index", str(index))
    _add_to_aux_file(path, band)


def _element(tag: str, content: object) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    element.text = str(content)
    return element


def _list(tag: str, tag_of_items: str, items: Sequence[object]) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    element.extend(_element(tag_of_items, item) for item in items)
    return element


def _add_to_aux_file(path: Path, element: ElementTree.Element) -> None:
    """One that is there was written just now, by GDAL or by us."""
    aux = aux_file(path)
    root = ElementTree.parse(aux).getroot() if aux.exists() else ElementTree.Element("PAMDataset")
    root.append(element)
    write_xml(aux, root)
