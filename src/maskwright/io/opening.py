"""Opening any image or volume file as a Raster. Medical formats go by the suffix, and all others by the content."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from maskwright.errors import FileError, MaskwrightError
from maskwright.io import dicom, itk, nifti
from maskwright.io.gdal import (
    DRIVERS,
    PLACED_BY_WORLD_FILES,
    GdalRaster,
    aux_file,
    mask_side_file,
    place_of_image,
    world_file,
    world_suffixes,
)
from maskwright.io.pillow import PLUGINS, decode
from maskwright.io.pyramid import Pyramid
from maskwright.io.raster import ArrayRaster, Raster, naming_errors
from maskwright.io.volume import Grid, Volume, VolumeRaster, as_raster
from maskwright.support.files import digest, map_array, sampled_digest, suffix_of

MEDICAL_SUFFIXES = (*nifti.SUFFIXES, *itk.READERS, *dicom.SUFFIXES)
PILLOW_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".webp", ".ppm", ".pgm", ".pbm")
_TIFF_SUFFIXES = (".tif", ".tiff", ".gtif", ".gtiff", ".geotiff", ".btf", ".tf2", ".tf8")
SCANNERS_SUFFIXES = (".svs", ".ndpi", ".scn", ".qptiff", ".bif")
_UNREAD_SLIDES = (".mrxs", ".czi", ".vsi", ".isyntax", ".vms")
SLIDE_SUFFIXES = (*SCANNERS_SUFFIXES, *_UNREAD_SLIDES, ".zarr")
SUFFIXES = frozenset({*PILLOW_SUFFIXES, *_TIFF_SUFFIXES, *SLIDE_SUFFIXES, ".npy", ".jp2"})
SIDE_FILES = (".aux.xml", ".msk", *{ending for suffix in SUFFIXES for ending in world_suffixes(suffix)})
"""How their names end."""
_HASHED_WHOLE = 1 << 26
"""In bytes."""
_ZARR_METADATA = ("zarr.json", ".zattrs", ".zgroup", ".zarray")
_PICKLE = b"{'descr': '|O'"


def is_pickled_session(path: Path) -> bool:
    """Cellpose's `NAME_seg.npy`. A plain array of that name is a mask."""
    if not str(path).endswith("_seg.npy"):
        return False
    with suppress(OSError), path.open("rb") as stream:
        return _PICKLE in stream.read(32)
    return False


def is_zarr(path: Path) -> bool:
    """A `.zarr` folder, or a group inside one."""
    return ".zarr" in str(path).lower() and any(os.path.isfile(path / name) for name in _ZARR_METADATA)


def zarr_around(path: Path) -> Path | None:
    """The image that a label image lies in."""
    if path.parent.name != "labels":
        return None
    return next((folder for folder in path.parents[1:3] if folder.suffix.lower() == ".zarr"), None)


def is_series(path: Path) -> bool:
    """Whether an image is a folder of DICOM slices. Its name then has no suffix, whatever dots are in it."""
    return path.is_dir() and not is_zarr(path)


def is_medical(path: Path) -> bool:
    return suffix_of(path).lower() in MEDICAL_SUFFIXES or dicom.is_dicom(path) or is_series(path)


def open_volume(path: Path) -> Volume:
    suffix = suffix_of(path).lower()
    if path.is_dir():
        return dicom.Series(path)
    if suffix in nifti.SUFFIXES:
        return nifti.Nifti(path)
    if suffix in itk.READERS:
        return itk.ItkFile(path, itk.READERS[suffix])
    return dicom.DicomFile(path)


def files_of(path: Path) -> list[Path]:
    """Those that contain what a path stands for: the slices of a series, or a header and its voxels.

    The metadata stands for a Zarr's countless chunks.
    """
    if is_zarr(path):
        return [path / name for name in _ZARR_METADATA if os.path.isfile(path / name)]
    if path.is_dir():
        return dicom.slices_in(path)
    voxels = itk.data_file(path) if path.suffix.lower() in itk.READERS else None
    return [path, voxels] if voxels else [path]


def open_raster(path: Path, *, pages_as_bands: bool = False) -> Raster:
    """Raises FileError for anything that cannot be read. Never share the result across a fork.

    With `pages_as_bands`, a TIFF's pages of one size are its bands even if it does not say what they are.
    """
    with naming_errors(path):
        if is_zarr(path):
            from maskwright.io.ome_zarr import open_zarr

            return open_zarr(path)
        if path.suffix.lower() in _UNREAD_SLIDES:
            remedy = "Export it as a pyramidal OME-TIFF, as QuPath can, or convert it with bioformats2raw."
            raise FileError(path, f"is a slide in a format that is not read. {remedy}")
        if path.suffix.lower() not in SUFFIXES and is_medical(path):
            return as_raster(open_volume(path))
        with path.open("rb") as stream:
            head = stream.read(32)
        if head.startswith(b"\x93NUMPY"):
            if _PICKLE in head:
                cause = "is a Python pickle, as Cellpose writes, and opening it could run code."
                raise FileError(path, f"{cause} Save the masks as PNG or TIFF.")
            return _load_array(path)
        for magic, plugin in PLUGINS.items():
            if head.startswith(magic):
                return _with_place(decode(path, plugin, head))
        for magic, driver in DRIVERS.items():
            if head.startswith(magic):
                slide = _as_slide(path) if driver == "GTiff" else None
                return slide or _open_with_gdal(path, driver, pages_as_bands=pages_as_bands)
    if head.startswith(b"version https://git-lfs"):
        raise FileError(path, "is a Git LFS pointer and not the image. Run `git lfs pull`.")
    cause = "is not a PNG, JPEG, TIFF, GIF, BMP, WebP, PPM, JPEG 2000 or NumPy file" if head else "is empty"
    raise FileError(path, f"{cause}. Copy or export it again.")


def _as_slide(path: Path) -> Raster | None:
    """A TIFF that tifffile cannot parse is left to GDAL, unless it is called a slide."""
    from maskwright.io.slides import open_slide

    try:
        return None if has_side_file(path) else open_slide(path)
    except Exception as error:
        if isinstance(error, MaskwrightError) or path.suffix.lower() in SCANNERS_SUFFIXES:
            raise
        return None


def _with_place(image: Raster) -> Raster:
    if image.format in ("PNG", "JPEG") and image.orientation == 1:
        image.geo = place_of_image(image.path, image.format)
    return image


def has_side_file(path: Path) -> bool:
    """Whether anything about this raster is taken from another file."""
    if world_file(path) or os.path.exists(aux_file(path)):
        return True
    return path.suffix.lower() not in PLACED_BY_WORLD_FILES and os.path.exists(mask_side_file(path))


def beside_side_files(paths: Iterable[Path]) -> set[Path]:
    """Those whose folder holds any side file. Listing it once is far cheaper than `has_side_file` for each."""

    @cache
    def holds_any(folder: str) -> bool:
        try:
            return any(name.lower().endswith(SIDE_FILES) for name in os.listdir(folder))
        except OSError:
            return True

    return {path for path in paths if holds_any(str(path).rpartition(os.sep)[0])}


def grid_of(path: Path) -> Grid | None:
    """None unless the file is a volume that can be opened."""
    try:
        with open_raster(path) as raster:
            return raster.grid if isinstance(raster, VolumeRaster) else None
    except FileError:
        return None


def is_slide(path: Path) -> bool:
    """Whether it opens as a Pyramid."""
    with suppress(FileError):
        if path.suffix.lower() in (*_TIFF_SUFFIXES, *SLIDE_SUFFIXES) or is_zarr(path):
            with open_raster(path) as raster:
                return isinstance(raster, Pyramid)
    return False


def content_digest(*paths: Path, whole: bool = False) -> str:
    """A hash of all that these paths stand for. Large slides are only sampled, unless they are wanted `whole`."""
    files, are_slides = [], not whole
    for path in paths:
        if is_zarr(path):
            from maskwright.io.ome_zarr import image_files

            files += image_files(path)
        else:
            files += files_of(path)
            are_slides = are_slides and _is_large_slide(path)
    return sampled_digest(files) if are_slides and files else digest(*files)


def _is_large_slide(path: Path) -> bool:
    if path.suffix.lower() not in (*_TIFF_SUFFIXES, *SCANNERS_SUFFIXES) or path.stat().st_size <= _HASHED_WHOLE:
        return False
    slide = _as_slide(path)
    if slide:
        slide.close()
    return slide is not None


def _load_array(path: Path) -> Raster:
    array = map_array(path)
    if array.ndim == 3 and array.shape[0] < min(array.shape[1:]) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    return ArrayRaster(array, path)


def _open_with_gdal(path: Path, driver: str, *, pages_as_bands: bool) -> Raster:
    first = GdalRaster(path, driver)
    if not first.has_more_pages and (first.geo or driver != "GTiff"):
        return first
    with ExitStack() as stack:
        stack.enter_context(first)
        if driver != "GTiff":
            raise FileError(path, "contains several images. Save each as a file, or all as bands.")
        from maskwright.io.tiff import open_tiff

        image = open_tiff(first, pages_as_bands=pages_as_bands)
        if image is first:
            stack.pop_all()
    return image
