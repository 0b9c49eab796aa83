"""`Raster`, the interface of every open image file, and the limits on its size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from maskwright.errors import FileError, MaskwrightError, TooLarge
from maskwright.schema.window import Window
from maskwright.support.files import PATH_FAULTS, unopened
from maskwright.support.memory import check_upload_size, release_pages

MAX_DECODED_BYTES = 2 << 30
MAX_PIXELS = 20 * 10**9
MAX_BANDS = 512
ORIENTATION_TAG = 274
FIRST_SIDEWAYS = 5
"""From this orientation on, rows and columns change places."""

Read = Callable[[Window], np.ndarray]
"""Gives the pixels, labels or other values of a window."""
Positions = Sequence[int] | None
"""Some of an image's bands, counted from 0, or None for all."""


@dataclass(frozen=True)
class Geo:
    """Where a raster lies: a transform or control points, in `crs`."""

    crs: Any
    transform: Any = None
    gcps: Any = None


class PixelSize(NamedTuple):
    height: float
    width: float
    unit: str


class Raster:
    """An image, upright. `read` gives the values as stored, [height, width, bands], with any alpha band last."""

    path: Path
    height: int
    width: int
    bands: int
    dtype: np.dtype
    alpha: bool = False
    palette: np.ndarray | None = None
    """The code 0xRRGGBB of each index."""
    transparent: tuple[tuple[int, ...], ...] = ()
    """The stored levels, colours or palette indices that the file calls wholly transparent."""
    nodata: float | None = None
    """Of the first band, and as a rule of all."""
    band_nodata: tuple[float | None, ...] = ()
    """Of each band, if they differ."""
    has_mask: bool = False
    """Whether `masked` can hide anything."""
    band_names: tuple[str, ...] = ()
    descriptions: tuple[str | None, ...] = ()
    """Of the bands, to show. Unlike `band_names`, some may be missing or alike."""
    scaling: tuple[tuple[float, float], ...] | None = None
    """Each band's scale and offset, which `read` does not apply. None if the format cannot state them."""
    geo: Geo | None = None
    pixel_size: PixelSize | None = None
    """As a microscope or a scanner states it."""
    orientation: int = 1
    format: str = ""
    lossy: bool = False
    one_bit: bool = False
    """Such an image is read as 0 for black and 255 for white."""
    white_is_zero: bool = False
    """Whether the set bits of a one-bit image are its black ones."""
    parts: tuple["Raster", ...] = ()
    """The files that it is made of, if there is one for each band."""

    @property
    def whole(self) -> Window:
        return Window(0, 0, self.height, self.width)

    def describe_as(self, other: "Raster") -> None:
        """Take over all that `other` says about itself, but its size."""
        for name in Raster.__annotations__.keys() - {"height", "width"}:
            setattr(self, name, getattr(other, name))

    def read(self, window: Window | None = None) -> np.ndarray:
        raise NotImplementedError

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        """Where a mask band says that one of these bands has no data, if the file has one."""
        return None

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ArrayRaster(Raster):
    """An image that is held whole, or mapped. `hidden` is where its mask band says that there is no data."""

    def __init__(self, array: np.ndarray, path: Path = Path("the array"), hidden: np.ndarray | None = None) -> None:
        self.path = path
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
            raise FileError(path, f"contains {array.dtype} of shape {array.shape}, not height x width x bands numbers.")
        if array.dtype == bool:
            array, self.one_bit = (array != 0) * np.uint8(255), True
        self._array = array if array.ndim == 3 else array[..., None]
        self._hidden, self.has_mask = hidden, hidden is not None
        self.height, self.width, self.bands = self._array.shape
        self.dtype = array.dtype.newbyteorder("=")
        check_limits(path, self.height, self.width, self.bands)

    def read(self, window: Window | None = None) -> np.ndarray:
        part = self._array[(window or self.whole).slices]
        if not isinstance(part, np.memmap) or part.mode != "r":
            return np.ascontiguousarray(part, self.dtype)
        copied = np.array(part, self.dtype, order="C")
        release_pages(part)
        return copied

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        return None if self._hidden is None else self._hidden[(window or self.whole).slices]

    def close(self) -> None:
        """Windows cannot delete or replace a file while it is mapped."""
        if isinstance(self._array, np.memmap):
            del self._array


def check_limits(path: Path, height: int, width: int, bands: int, decoded_bytes: int = 0) -> None:
    """`decoded_bytes` is what one pixel takes, if all of them are about to be decoded at once."""
    check_upload_size(path, height * width, bands)
    if bands > MAX_BANDS:
        raise TooLarge(path, f"has {bands} bands, and the limit is {MAX_BANDS}. Is it height x width x bands?")
    if height * width > MAX_PIXELS:
        raise TooLarge(path, f"has {height}x{width} pixels, and the limit is {MAX_PIXELS:,}. Cut it into scenes.")
    if height * width * decoded_bytes > MAX_DECODED_BYTES:
        raise TooLarge(
            path,
            f"needs {height * width * decoded_bytes / 2**30:.1f} GiB to decode, and the limit is "
            f"{MAX_DECODED_BYTES >> 30} GiB. Convert it to a tiled TIFF, which is read in windows.",
        )


def upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation, 1 to 8."""
    if orientation >= FIRST_SIDEWAYS:
        array = array.swapaxes(0, 1)
    return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def valid_orientation(tag: Any) -> int:
    return int(tag) if tag in range(1, 9) else 1


def distinct_names(names: Sequence[str | None], bands: int) -> tuple[str, ...]:
    """The names, if each band has one of its own. Else they are no guide to the bands."""
    stated = tuple(name for name in names if name)
    return stated if len(names) == len(set(stated)) == bands else ()


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Turn whatever a decoder raises into a FileError."""
    try:
        yield
    except (MaskwrightError, MemoryError):
        raise
    except Exception as error:  # Decoders raise nearly every type on damaged input.
        if isinstance(error, OSError) and error.errno in PATH_FAULTS:
            raise unopened(path, error) from None
        *_, cause = str(error.__cause__ or error).strip().splitlines() or [""]  # ITK's own source file comes first.
        raise FileError(path, f"is damaged or cut short ({cause}). Copy or export it again.") from None
