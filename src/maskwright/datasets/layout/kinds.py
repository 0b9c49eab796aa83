"""Pictures or volumes: which of a folder's files are meant, where it holds both."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from maskwright.datasets.layout.listing import is_picture, is_raster, list_files
from maskwright.errors import FileError
from maskwright.volumes.dicom_files import header_of, is_dicom, is_dicom_label, slices_among
from maskwright.volumes.opening import files_of, is_medical

Kind = Callable[[list[Path]], list[Path]]
"""From a folder's files to those that count."""

_MAY_BE_STACKS = (".tif", ".tiff")


def only_pictures(files: list[Path]) -> list[Path]:
    """This needs none of the libraries for volumes."""
    return [path for path in files if is_picture(path) or not is_medical(path)]


def only_volumes(files: list[Path]) -> list[Path]:
    return with_series([path for path in files if not is_picture(path) or path.suffix.lower() in _MAY_BE_STACKS])


def with_series(files: list[Path]) -> list[Path]:
    """With its folder in place of a series' slices, and without files that only hold a header's voxels."""
    by_folder = defaultdict(list)
    for path in files:
        if not is_picture(path) and is_dicom(path):
            by_folder[path.parent].append(path)

    parts = _voxel_files(files)
    series = []
    for folder, in_folder in by_folder.items():
        slices = slices_among(in_folder)
        if slices:
            series.append(folder)
        parts.update(slices, filter(_is_neither_image_nor_label, in_folder))
    return sorted([*series, *(path for path in files if path not in parts)], key=str)


def _voxel_files(files: list[Path]) -> set[Path]:
    found: set[Path] = set()
    for path in files:
        if path.suffix.lower() in (".mhd", ".nhdr"):
            with suppress(FileError, OSError):  # The scan names the file and the cause.
                found.update(files_of(path)[1:])
    return found


def _is_neither_image_nor_label(path: Path) -> bool:
    """Such as a dose, a plan or a report."""
    header = header_of(path)
    return header is not None and not header.has_pixels and not is_dicom_label(path)


def list_images(folder: Path, *, volumes: bool) -> list[Path]:
    """Those of the kind that a model takes. If there are none, the others, so that each can be refused by name."""
    files = list_files(folder)
    for kind in (only_volumes if volumes else only_pictures, with_series):
        images = [path for path in kind(files) if is_raster(path) and (is_picture(path) or not is_dicom_label(path))]
        if images:
            break
    return images
