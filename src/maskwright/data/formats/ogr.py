"""Shapefiles and GeoPackages as layers of features.

GDAL gets a copy in an empty folder, under a fixed name and with its first bytes checked. So no name or content can send
it to other files or hosts, and SQLite leaves nothing beside the original.
"""

import json
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePath

import shapely

from maskwright.data import notes
from maskwright.data.formats.features import Geometry, Layer
from maskwright.data.text import is_unicode_text, read_within
from maskwright.errors import FileError
from maskwright.support.extras import import_from_extra

SHAPEFILE_PARTS = (".shp", ".shx", ".dbf", ".prj", ".cpg")
MAX_BYTES = 2 << 30

_NEEDED_PARTS = {".shx": "its index", ".dbf": "its table of classes"}
_FIRST_BYTES = {"ESRI Shapefile": b"\0\0\x27\x0a", "GPKG": b"SQLite format 3\0"}
_NO_CRS = re.compile(r'(LOCAL_CS|ENGCRS)\[|\w+\["Undefined', re.IGNORECASE)
_FILE_LENGTH = slice(24, 28)
"""In a .shp file's header, counted in pairs of bytes."""


def read_shapefile(path: Path, name: PurePath, parts: Mapping[str, bytes]) -> Layer:
    """`parts` are by suffix. `path` is the .shp file called `name`, or the zip that holds it."""
    missing = [f"{name.stem}{suffix} ({what})" for suffix, what in _NEEDED_PARTS.items() if suffix not in parts]
    if missing:
        raise FileError(path, f"lacks {' and '.join(missing)}. Copy all files of the shapefile together.")
    declared_bytes = 2 * int.from_bytes(parts[".shp"][_FILE_LENGTH], "big")
    if len(parts[".shp"]) < declared_bytes:  # pyogrio would give the lost features no geometry, and no error.
        raise FileError(path, "is cut short, or is no shapefile. Copy or export it again.")
    (layer,) = _read_copy(path, parts, ".shp", "ESRI Shapefile")
    if ".cpg" not in parts and (encoding := _unstated_encoding(path, layer)):
        (layer,) = _read_copy(path, {**parts, ".cpg": encoding}, ".shp", "ESRI Shapefile")
    stated_crs = parts.get(".prj", b"").decode("latin_1").strip()
    if stated_crs and layer.rows and not layer.crs and not _NO_CRS.match(stated_crs):
        raise FileError(path, f"has a {name.stem}.prj that is not a CRS. Export it again.")
    return layer._replace(name=name.stem)


def _unstated_encoding(path: Path, layer: Layer) -> bytes | None:
    """The encoding of text that GDAL has read as Latin-1, as it does where the table names none. None for other text."""
    text = "\n".join(
        dict.fromkeys(cell for row in layer.rows for cell in (*row, *row.values()) if isinstance(cell, str))
    )
    if text.isascii() or max(text) > "\xff":
        return None
    if is_unicode_text(text.encode("latin_1")):
        return b"UTF-8"
    message = "This shapefile names no encoding, and is read as Western European. If names look wrong, add a .cpg file."
    notes.warn("classes", message, path)
    return b"1252"


def read_geopackage(path: Path) -> list[Layer]:
    """With the edits that are still in the journal, as they are while QGIS has the file open."""
    parts = {".gpkg": read_within(path, MAX_BYTES)}
    journal, its_index = (path.with_name(path.name + ending) for ending in ("-wal", "-shm"))
    if journal.is_file():
        parts[".gpkg-wal"] = read_within(journal, MAX_BYTES)
    notes.consult(*(side for side in (journal, its_index) if side.is_file()))
    return _read_copy(path, parts, ".gpkg", "GPKG")


def _read_copy(path: Path, parts: Mapping[str, bytes], suffix: str, driver: str) -> list[Layer]:
    pyogrio = import_from_extra("pyogrio", "geo", "Shapefiles and GeoPackages")
    from pyogrio.errors import DataLayerError, DataSourceError

    damaged = f"is not a sound {suffix} file"
    if not parts[suffix].startswith(_FIRST_BYTES[driver]):
        raise FileError(path, f"{damaged}. Copy or export it again.")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of measures that are dropped, and of the direction of rings.
        for ending, content in parts.items():
            Path(folder, f"labels{ending}").write_bytes(content)
        copy = Path(folder, f"labels{suffix}")
        try:
            names = [name for name, geometry_type in pyogrio.list_layers(copy) if geometry_type or suffix == ".shp"]
            if names and pyogrio.read_info(copy, layer=names[0])["driver"] != driver:
                raise FileError(path, f"{damaged}. Copy or export it again.")
            return [_read_layer(copy, name) for name in names]
        except (DataSourceError, DataLayerError, UnicodeError, LookupError) as error:
            cause = str(error).replace(str(copy), path.name).partition(";")[0]
            raise FileError(path, f"{damaged} ({cause}). Copy or export it again.") from None


def _read_layer(path: Path, name: str) -> Layer:
    from pyogrio import raw

    about, _, binaries, columns = raw.read(path, layer=name, force_2d=True, datetime_as_string=True)
    if binaries is None:  # An empty shapefile has no type of geometry.
        return Layer(name, None, [], [])
    geometries = [_geometry(binary) if binary else None for binary in binaries]
    values = dict(zip(about["fields"], (column.tolist() for column in columns), strict=True))
    rows = [{field: column[index] for field, column in values.items()} for index in range(len(geometries))]
    crs = about["crs"]
    return Layer(name, crs if crs and not _NO_CRS.match(crs) else None, geometries, rows)


def _geometry(wkb: bytes) -> Geometry | None:
    geometry = shapely.from_wkb(wkb, on_invalid="fix")  # It closes open rings.
    if geometry is None:
        raise ValueError("a feature is a surface in three dimensions, or a line or polygon of a single point")
    return None if geometry.is_empty else json.loads(shapely.to_geojson(geometry))
