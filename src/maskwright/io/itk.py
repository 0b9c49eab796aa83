"""NRRD and MetaImage, through SimpleITK, with the segments that 3D Slicer names in a `.seg.nrrd`."""

import errno
import re
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.errors import FileError
from maskwright.io.volume import MILLIMETRES, Grid, Segment, Volume, affine_of, library
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.volume import Shape3
from maskwright.support.files import reachable

READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
_WITH_DATA_INSIDE = {".nhdr": ".nrrd", ".mhd": ".mha"}
_MAX_HEADER_BYTES = 4 << 20
_HEADER_END = re.compile(rb"\r?\n\r?\n|(?<=LOCAL)\r?\n", re.IGNORECASE)
_DATA_FILE = re.compile(
    rb"^[ \t]*(?:data ?file[ \t]*:|ElementDataFile[ \t]*[=:])[ \t]*(.*?)\s*$", re.MULTILINE | re.IGNORECASE
)
_UNITS = re.compile(rb"^(?:space ?)?units:(.*)", re.MULTILINE | re.IGNORECASE)
_DIRECTIONS = re.compile(rb"^space ?directions:", re.MULTILINE | re.IGNORECASE)
_SPACINGS = re.compile(rb"^(?:spacings:|[ \t]*Element(?:Spacing|Size)[ \t]*[=:])(.*)", re.MULTILINE | re.IGNORECASE)
_PREFIXES = {"": "m", "centi": "cm", "milli": "mm", "micro": "um", "nano": "nm"}
_NO_UNIT = "pixel"


def itk() -> Any:
    sitk = library("SimpleITK")
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    return sitk


def _header(path: Path) -> bytes:
    with path.open("rb") as stream:
        start = stream.read(_MAX_HEADER_BYTES)
    if start.startswith(b"NRRD"):
        return _HEADER_END.split(start, maxsplit=1)[0]
    last_field = _DATA_FILE.search(start)
    return start[: last_field.end()] if last_field else start


def data_file(path: Path) -> Path | None:
    """The file that contains a header's voxels, if that is another. A header cannot send us to other folders."""
    header = _header(path)
    if len(header) >= _MAX_HEADER_BYTES:
        raise FileError(path, "has no header that ends. Copy or export it again.")
    names = [name.decode(errors="surrogateescape").removeprefix("./") for name in _DATA_FILE.findall(header)]
    if not names or [name.upper() for name in names] == ["LOCAL"]:
        return None
    if len(names) > 1 or Path(names[0]).name != names[0] or not (path.parent / names[0]).is_file():
        raise FileError(path, f"has its voxels in {names[0]!r}, which is no file beside it. Save it as one file.")
    return path.parent / names[0]


class ItkFile(Volume):
    def __init__(self, path: Path, reader: str) -> None:
        self.path = path
        self.mask_suffix = _WITH_DATA_INSIDE.get(path.suffix.lower(), path.suffix)
        if reader in READERS.values():
            data_file(path)
        self._reader = itk().ImageFileReader()
        self._reader.SetImageIO(reader)
        self._reader.SetFileName(str(reachable(path)))
        self._reader.ReadImageInformation()

        sizes: list[int] = [*self._reader.GetSize(), 1, 1, 1]
        columns, rows, slices, times, *_ = sizes
        components = self._reader.GetNumberOfComponents()
        if self._reader.GetDimension() > 4 or (times > 1 and components > 1):
            raise FileError(path, "has both times and channels. Save each time as a file.")
        self.bands = times * components
        self.segments, self.itk_spacing = _segments(self._reader), tuple(_geometry(self._reader)[1][::-1].tolist())
        self._read_geometry((slices, rows, columns))
        self.check()

    def _read_geometry(self, shape: Shape3) -> None:
        header = _header(self.path)
        direction, spacing, origin = _geometry(self._reader)
        self.units = _units(header)
        scale, axes = _millimetres(self.units), 3 if shape[0] > 1 else 2
        affine = affine_of(scale[:, None] * (direction * spacing)[:, ::-1], scale * origin)
        has_directions, spacings = bool(_DIRECTIONS.search(header)), _SPACINGS.search(header)
        has_spacing = has_directions or bool(spacings and len(re.findall(rb"\S*\d\S*", spacings[1])) >= axes)
        is_measured = has_spacing and all(map(_unit_length, self.units[:axes]))
        self.grid = Grid(shape, affine, has_directions or not header.startswith(b"NRRD"), is_measured)

    def load(self) -> np.ndarray:
        values = itk().GetArrayFromImage(self._reader.Execute())
        if self._reader.GetDimension() == 4:
            values = np.moveaxis(values, 0, 3)
        return values.reshape(*self.grid.shape, self.bands)

    def write_like(self, path: Path, values: np.ndarray) -> None:
        _write(path, values, self, self._reader.GetImageIO(), {})


def _units(header: bytes) -> tuple[str, ...]:
    """Three, or none. An axis of channels has an empty one."""
    line = _UNITS.search(header)
    names = [name for name in line[1].decode(errors="replace").split('"')[1::2] if name] if line else []
    return tuple((names + names[-1:] * 2)[:3])


def _unit_length(name: str) -> float | None:
    """In millimetres. None if it is no length that we know, such as "pixel"."""
    spelt_out = re.fullmatch(r"(\w*)met(?:er|re)s?", name.lower())
    return MILLIMETRES.get(_PREFIXES.get(spelt_out[1], "") if spelt_out else name.lower())


def _millimetres(units: Sequence[str]) -> np.ndarray:
    return np.array([_unit_length(name) or 1.0 for name in units] or [1.0] * 3)


def _write(path: Path, values: np.ndarray, like: Volume, driver: str, fields: dict[str, str]) -> None:
    """In the place and the units of `like`."""
    in_units = like.grid.affine[:3] / _millimetres(like.units)[:, None]
    steps, origin = in_units[:, 2::-1], in_units[:, 3]
    spacing = np.linalg.norm(steps, axis=0)
    direction = steps / spacing
    image = itk().GetImageFromArray(values, isVector=values.ndim == 4)
    image.SetDirection(direction.ravel().tolist())
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(origin.tolist())
    for key, text in fields.items():
        image.SetMetaData(key, text)
    address = str(reachable(path))
    try:  # ITK passes over some failed writes, so the file is read back.
        itk().WriteImage(image, address, useCompression=True, imageIO=driver)
        _state_units(path, like)
        is_whole = np.array_equal(itk().GetArrayFromImage(itk().ReadImage(address, imageIO=driver)), values)
    except RuntimeError:
        is_whole = False
    if not is_whole:
        raise OSError(errno.EIO, "A volume could not be written whole")


def _state_units(path: Path, like: Volume) -> None:
    """ITK writes no units, and a spacing of 1 for none."""
    units = like.units if like.grid.is_measured else (_NO_UNIT,) * 3
    if not units:
        return
    header = _header(path)
    if header.startswith(b"NRRD"):
        stated = header + b"\nspace units: " + " ".join(f'"{name}"' for name in units).encode()
    else:
        stated = re.sub(rb"ElementSpacing.*\n", b"", header)
    path.write_bytes(stated + path.read_bytes()[len(header) :])


def write_segmentation(
    path: Path, values: np.ndarray, like: Volume, segments: Sequence[tuple[str, np.ndarray, int]]
) -> None:
    """A `.seg.nrrd`, with any layers last. The segments have the values from 1, and each a name, RGB from 0 to 1 and a layer."""
    fields = {"Segmentation_MasterRepresentation": "Binary labelmap", "Labels": MODEL_MADE}
    extent = " ".join(f"0 {side - 1}" for side in values.shape[2::-1])
    for number, (name, color, layer) in enumerate(segments):
        own = {
            "ID": f"Segment_{number + 1}",
            "Name": " ".join(name.split()),
            "Color": " ".join(f"{part:.4f}" for part in color),
        }
        own |= {
            "LabelValue": str(number + 1),
            "Layer": str(layer),
            "Extent": extent,
            "NameAutoGenerated": "0",
            "ColorAutoGenerated": "0",
        }
        fields |= {f"Segment{number}_{key}": text for key, text in own.items()}
    _write(path, values, like, "NrrdImageIO", fields)
    if values.ndim == 4:  # As Slicer calls that axis.
        path.write_bytes(path.read_bytes().replace(b"\nkinds: vector ", b"\nkinds: list ", 1))


def _geometry(reader: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Direction, spacing and origin in three dimensions, with the columns first as ITK has them."""
    dimensions = reader.GetDimension()
    kept = min(dimensions, 3)
    direction, spacing, origin = np.eye(3), np.ones(3), np.zeros(3)
    direction[:kept, :kept] = np.reshape(reader.GetDirection(), (dimensions, dimensions))[:kept, :kept]
    spacing[:kept], origin[:kept] = reader.GetSpacing()[:kept], reader.GetOrigin()[:kept]
    return direction, spacing, origin


def _segments(reader: Any) -> tuple[Segment, ...]:
    """Older versions of Slicer give each segment a layer of its own, and no value."""

    def field(number: int, name: str, default: object) -> str:
        key = f"Segment{number}_{name}"
        return str(reader.GetMetaData(key)).strip() if reader.HasMetaDataKey(key) else str(default)

    numbers = takewhile(lambda number: field(number, "ID", "") or field(number, "Name", ""), count())
    return tuple(
        Segment(
            name=field(number, "Name", "") or field(number, "ID", ""),
            layer=int(field(number, "Layer", number if reader.GetNumberOfComponents() > 1 else 0)),
            value=int(field(number, "LabelValue", 1)),
        )
        for number in numbers
    )
