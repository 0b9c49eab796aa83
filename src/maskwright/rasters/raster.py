"""Opening any picture file as one kind of object. The format comes from the content, never from the name."""

import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from maskwright.errors import FileError
from maskwright.schema.window import Window
from maskwright.support.files import map_array

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".webp", ".ppm", ".pgm", ".pbm", ".npy"}
    | {".tif", ".tiff", ".gtif", ".gtiff", ".geotiff", ".jp2"}
)
MOST_DECODED_BYTES = 2 << 30
MOST_PIXELS = 20 * 10**9
MOST_BANDS = 512

_PILLOW = {
    b"\x89PNG": "Png",
    b"\xff\xd8\xff": "Jpeg",
    b"GIF8": "Gif",
    b"BM": "Bmp",
    b"RIFF": "WebP",
    **{b"P%d" % kind: "Ppm" for kind in range(1, 7)},
}
_GDAL = {b"II*\0": "GTiff", b"MM\0*": "GTiff", b"II+\0": "GTiff", b"MM\0+": "GTiff", b"\0\0\0\x0cjP": "JP2OpenJPEG"}
_ORIENTATION = 274
_OPENING = threading.Lock()  # Warning filters are shared by all threads.


@dataclass(frozen=True)
class Geo:
    """Where a raster lies: a transform or control points, in `crs`."""

    crs: Any
    transform: Any = None
    gcps: Any = None


class Raster:
    """A picture, upright. `read` gives the values as stored, [height, width, bands], with any alpha band last."""

    path: Path
    height: int
    width: int
    bands: int
    dtype: np.dtype
    alpha: bool = False
    palette: np.ndarray | None = None
    """The code 0xRRGGBB of each index."""
    nodata: float | None = None
    band_names: tuple[str, ...] = ()
    geo: Geo | None = None
    orientation: int = 1
    format: str = ""
    lossy: bool = False
    one_bit: bool = False

    @property
    def whole(self) -> Window:
        return Window(0, 0, self.height, self.width)

    def describe_as(self, other: "Raster") -> None:
        """Take over all that `other` says about itself, but its size."""
        for name in Raster.__annotations__.keys() - {"height", "width"}:
            setattr(self, name, getattr(other, name))

    def read(self, window: Window | None = None) -> np.ndarray:
        raise NotImplementedError

    def masked(self, window: Window | None = None) -> np.ndarray | None:
        """Where a mask band says that there is no data, if the file has one."""
        return None

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ArrayRaster(Raster):
    """A picture that is held whole, or mapped."""

    def __init__(self, array: np.ndarray, path: Path = Path("the array")) -> None:
        self.path = path
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
            raise FileError(path, f"holds {array.dtype} of shape {array.shape}, not height x width x bands numbers.")
        if array.dtype == bool:
            array, self.one_bit = (array != 0) * np.uint8(255), True
        self._array = array if array.ndim == 3 else array[..., None]
        self.height, self.width, self.bands = self._array.shape
        self.dtype = array.dtype.newbyteorder("=")
        _check_size(path, self.height, self.width, self.bands)

    def read(self, window: Window | None = None) -> np.ndarray:
        return np.ascontiguousarray(self._array[(window or self.whole).slices], self.dtype)


def _check_size(path: Path, height: int, width: int, bands: int, decoded_bytes: int = 0) -> None:
    if bands > MOST_BANDS:
        raise FileError(path, f"has {bands} bands, and the limit is {MOST_BANDS}. Is it height x width x bands?")
    if height * width > MOST_PIXELS:
        raise FileError(path, f"has {height}x{width} pixels, and the limit is {MOST_PIXELS:,}. Cut it into scenes.")
    if height * width * decoded_bytes > MOST_DECODED_BYTES:
        raise FileError(
            path,
            f"needs {height * width * decoded_bytes / 2**30:.1f} GiB to decode, and the limit is "
            f"{MOST_DECODED_BYTES >> 30} GiB. Convert it to a tiled TIFF, which is read in windows.",
        )


def upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation, 1 to 8."""
    if orientation >= 5:
        array = array.swapaxes(0, 1)
    return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _valid_orientation(tag: Any) -> int:
    return tag if tag in range(1, 9) else 1


def from_pillow(image: Image.Image, path: Path = Path("the image"), array: np.ndarray | None = None) -> Raster:
    if image.mode in ("CMYK", "YCbCr", "HSV", "LAB", "RGBX", "PA"):
        converted = image.convert("RGBA" if image.mode == "PA" else "RGB")
    else:
        converted = image
    array = np.asarray(converted) if array is None else array
    orientation = _valid_orientation(image.getexif().get(_ORIENTATION))
    raster = ArrayRaster(upright(array, orientation), path)
    raster.orientation, raster.format = orientation, image.format or ""
    raster.alpha = converted.mode in ("LA", "RGBA") and raster.bands in (2, 4)
    raster.lossy = image.format in ("JPEG", "MPO")
    if converted.mode == "P":
        colors = np.array(image.getpalette() or [], np.int64).reshape(-1, 3) @ [65536, 256, 1]
        raster.palette = np.pad(colors, (0, 256 - len(colors)))
    return raster


def _decode(path: Path, plugin: str, head: bytes) -> Raster:
    # The plug-in's own class has no pixel limit, so Pillow's process-wide setting is neither met nor changed.
    reader = getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    with path.open("rb") as stream:
        image = reader(stream)
        deep = plugin == "Png" and head[24] == 16
        bands = len(image.getbands())
        _check_size(path, image.height, image.width, bands, bands * (2 if deep else 1))
        if getattr(image, "is_animated", False):
            raise FileError(path, "holds several frames. Save each as a file of its own.")
        image.load()
        array = None
        if deep and bands > 1:  # Pillow keeps only the high byte of these.
            import cv2

            array = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
            assert array is not None
            array = array[..., [2, 1, 0, 3][: array.shape[2]]]
        raster = from_pillow(image, path, array)
    raster.lossy |= plugin == "WebP" and head[12:16] != b"VP8L"
    return raster


def _load_array(path: Path) -> Raster:
    array = map_array(path)
    if array.ndim == 3 and array.shape[0] < min(array.shape[1:]) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    return ArrayRaster(array, path)


@contextmanager
def gdal() -> Iterator[Any]:
    """rasterio, with a small block cache and without its warning about plain pictures."""
    import rasterio

    if "GDAL_CACHEMAX" not in os.environ:  # The default is a twentieth of the machine's memory, in each process.
        rasterio.env.set_gdal_config("GDAL_CACHEMAX", 64 << 20)
    with _OPENING, warnings.catch_warnings(), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield rasterio


def window_transform(transform: Any, window: Window) -> Any:
    """From the pixels of a window to the map, given the transform of the whole raster."""
    a, b, c, d, e, f = transform[:6]
    return type(transform)(a, b, c + a * window.left + b * window.top, d, e, f + d * window.left + e * window.top)


class _Windowed(Raster):
    def __init__(self, path: Path, driver: str) -> None:
        self.path, self.format = path, driver
        with gdal() as rasterio:
            # With the driver named and the path absolute, the file cannot send GDAL to other files or hosts.
            self._file = file = rasterio.open(path.absolute(), driver=driver)
            try:
                self._describe(file)
            except BaseException:
                file.close()
                raise

    def _describe(self, file: Any) -> None:
        if file.subdatasets:
            raise FileError(self.path, f"holds {len(file.subdatasets)} pages. Save each as a file, or all as bands.")
        self.height, self.width, self.bands = file.height, file.width, file.count
        self.dtype = np.dtype(file.dtypes[0])
        if self.dtype.kind not in "iuf":
            raise FileError(self.path, f"holds {self.dtype} values. Save their amplitude as floats.")
        _check_size(self.path, self.height, self.width, self.bands)
        rows, columns = file.block_shapes[0]
        _check_size(self.path, rows, columns, self.bands, self.dtype.itemsize)
        self.nodata = file.nodata
        self.lossy = file.compression is not None and file.compression.name == "jpeg"
        if all(file.descriptions) and len(set(file.descriptions)) == file.count:
            self.band_names = tuple(file.descriptions)
        if file.gcps[0]:
            self.geo = Geo(file.gcps[1], gcps=file.gcps[0])
        elif file.crs or not file.transform.is_identity:
            self.geo = Geo(file.crs, file.transform)
        kinds = [kind.name for kind in file.colorinterp]
        if kinds[0] == "palette":
            colors = file.colormap(1)
            self.palette = np.array([colors[index][:3] for index in range(len(colors))]) @ [65536, 256, 1]
        self._levels = None
        # GDAL would open a mask in a side file with any driver.
        flags = [] if _is_foreign(mask_side_file(self.path)) else file.mask_flag_enums[0]
        self._has_mask = [flag.name for flag in flags] == ["per_dataset"]
        if self.palette is not None and sorted(self.palette.tolist()) == [0, 0xFFFFFF]:
            self._levels, self.palette, self.one_bit = (self.palette & 255).astype(np.uint8), None, True
        if kinds[-1] == "alpha" and not self.band_names and self.dtype.kind == "u":
            # GDAL calls the fourth of four 8-bit bands alpha by default, so only its values can tell.
            middle = Window(max(self.height // 2 - 256, 0), max(self.width // 2 - 256, 0), 512, 512)
            self.alpha = bool(np.isin(self.read(middle)[..., -1], (0, np.iinfo(self.dtype).max)).mean() > 0.9)

    def read(self, window: Window | None = None) -> np.ndarray:
        rows, columns = (window or self.whole).slices
        with _named(self.path):
            array = self._file.read(window=((rows.start, rows.stop), (columns.start, columns.stop)))
        array = np.ascontiguousarray(array.transpose(1, 2, 0))
        return array if self._levels is None else self._levels[array]

    def masked(self, window: Window | None = None) -> np.ndarray | None:
        if not self._has_mask:
            return None
        rows, columns = (window or self.whole).slices
        with _named(self.path):
            return self._file.read_masks(1, window=((rows.start, rows.stop), (columns.start, columns.stop))) == 0

    def close(self) -> None:
        self._file.close()


def mask_side_file(path: Path) -> Path:
    """Where GDAL keeps a mask band that is not inside the file."""
    return Path(f"{path}.msk")


def has_side_file(path: Path) -> bool:
    """Whether GDAL would take anything about this raster from another file."""
    if path.suffix.lower() in (".png", ".jpg", ".jpeg"):
        return False
    others = Path(f"{path}.aux.xml"), mask_side_file(path), *map(path.with_suffix, (".tfw", ".wld", ".j2w"))
    return any(other.exists() for other in others)


def _is_foreign(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(4) not in _GDAL


def _tiff_orientation(path: Path) -> int:
    """GDAL does not report this tag."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with path.open("rb") as stream:
        head = stream.read(16)
        if head[2:4] not in (b"*\0", b"\0*"):
            return 1
        tags = ImageFileDirectory_v2(head[:8])
        stream.seek(tags.next)
        tags.load(stream)
    return _valid_orientation(tags.get(_ORIENTATION))


def _open_windowed(path: Path, driver: str) -> Raster:
    stored = _Windowed(path, driver)
    orientation = _tiff_orientation(path) if driver == "GTiff" and not stored.geo else 1
    if orientation == 1:
        return stored
    with stored:
        _check_size(path, stored.height, stored.width, stored.bands, stored.bands * stored.dtype.itemsize)
        turned = ArrayRaster(upright(stored.read(), orientation), path)
    turned.describe_as(stored)
    turned.orientation = orientation
    return turned


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise FileError(path, f"cannot be opened ({error.strerror}). Check the path and its permissions.") from None
    except Exception as error:  # Decoders raise nearly every type on damaged input.
        raise FileError(
            path, f"is damaged or cut short ({error.__cause__ or error}). Copy or export it again."
        ) from None


def open_raster(path: Path) -> Raster:
    """Raises FileError for anything that cannot be read. Never share the result across a fork."""
    with _named(path):
        with path.open("rb") as stream:
            head = stream.read(32)
        if head.startswith(b"\x93NUMPY"):
            return _load_array(path)
        for magic, plugin in _PILLOW.items():
            if head.startswith(magic):
                return _decode(path, plugin, head)
        for magic, driver in _GDAL.items():
            if head.startswith(magic):
                return _open_windowed(path, driver)
    if head.startswith(b"version https://git-lfs"):
        raise FileError(path, "is a Git LFS pointer and not the picture. Run `git lfs pull`.")
    cause = "is not a PNG, JPEG, TIFF, GIF, BMP, WebP, PPM, JPEG 2000 or NumPy file" if head else "is empty"
    raise FileError(path, f"{cause}. Copy or export it again.")
