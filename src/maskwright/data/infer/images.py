"""Which files make one image: 2-D files or volumes, DICOM series, and a file for each band."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from maskwright.data import notes
from maskwright.data.infer import path_words
from maskwright.data.infer.pairing import are_counted
from maskwright.data.listing import is_image_file, is_raster, list_files
from maskwright.data.text import fold
from maskwright.errors import FileError, count, some
from maskwright.io.dicom import header_of, is_dicom, is_dicom_label, slices_among
from maskwright.io.images import is_grey, open_image
from maskwright.io.opening import files_of, grid_of, is_medical, is_zarr, open_raster, zarr_around
from maskwright.io.volume import are_same
from maskwright.schema.sample import Sources
from maskwright.support.files import stem_of, suffix_of

Kind = Callable[[list[Path]], list[Path]]
"""From a folder's files to those that count."""
_MAY_BE_STACKS = (".tif", ".tiff", ".zarr")
Stacks = dict[Path, Sources]
"""By the path that the image would have as one file."""
Groups = dict[Path, dict[str, Path]]
"""For each such path, the file of each band's name."""
_COLOR_ORDER = ("red", "green", "blue")
_RESOLUTION = re.compile(r"r?\d{1,3}m")
_DATE = re.compile(r"(19|20)\d\d(\d{3,4}(t\d+)?)?")
_MADE_FROM_AN_IMAGE = re.compile(r"prob|flow|dist|weight|copy|aug|flip|rot")
_MAX_BANDS_BY_ANY_NAME = 32
_SEPARATOR = r"[\s_\-.]"
_UNNAMED = "image"


def only_2d(files: list[Path]) -> list[Path]:
    """This needs none of the libraries for volumes."""
    return [path for path in files if is_image_file(path) or not is_medical(path)]


def only_volumes(files: list[Path]) -> list[Path]:
    return with_series([path for path in files if not is_image_file(path) or path.suffix.lower() in _MAY_BE_STACKS])


def with_series(files: list[Path]) -> list[Path]:
    """With its folder in place of a series' slices, and without files that only hold a header's voxels."""
    by_folder = defaultdict(list)
    for path in files:
        if not is_image_file(path) and is_dicom(path):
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
    files = [path for path in list_files(folder) if not zarr_around(path)]
    for kind in (only_volumes if volumes else only_2d, with_series):
        images = [path for path in kind(files) if is_raster(path) and (is_image_file(path) or not is_dicom_label(path))]
        if images:
            break
    return images


def find_band_files(
    images: Sequence[Path], labelled: Callable[[list[Path]], Collection[Path]], *, by_position: bool
) -> Stacks:
    """`images` have no label of their own. `labelled` says which of some paths a label would fit by name.

    Files are the bands of one image if their names differ in a usual name of a band, or in their last part. In the
    second case they could also be frames, so a label must have their common name, or they must lie at one place.
    """
    for name_of_band in (_band_that_varies(images, notes.root()), last_part):
        groups = grouped_by_image(images, name_of_band, notes.root())
        several = [path for path, files in groups.items() if len(files) > 1]
        named = labelled(several) if several else ()
        if not named and not by_position:
            continue
        needs_place = not named and name_of_band is last_part
        is_sure = name_of_band is not last_part  # Then those without a label are one image each too.
        candidates = (
            groups if is_sure else {path: groups[path] for path in (labelled(list(groups)) if named else several)}
        )
        stacks = _complete(
            {path: files for path, files in candidates.items() if _are_bands(files, needs_place=needs_place)}
        )
        if stacks:
            return stacks
    return {}


def channels_of_cases(cases: Iterable[list[Path]]) -> Stacks:
    """Volumes on one grid, in one folder with their label, are its channels if all cases name them alike."""
    groups: Groups = {}
    for files in {fits[0]: fits for fits in cases}.values():
        start = re.sub(r"[^\s_\-.]*$", "", os.path.commonprefix([stem_of(path) for path in files]))
        bands = {stem_of(path).removeprefix(start): path for path in files}
        are_others = are_counted(files) or any(_MADE_FROM_AN_IMAGE.search(fold(band)) for band in bands)
        wholes = {path_without(path, band, notes.root()) for band, path in bands.items()}
        first, *grids = [None] if are_others or len(wholes) > 1 or is_image_file(files[0]) else map(grid_of, files)
        if not first or not all(grid and are_same(first, grid) for grid in grids):
            return {}
        groups[wholes.pop()] = bands
    return _complete(groups) if len(set(map(frozenset, groups.values()))) <= max(1, len(groups) // 2) else {}


def usual_band_names(path: Path, root: Path) -> list[str]:
    """`B02` for `T33_B02_10m.tif`, and `nir` for `train_nir/a.tif`. The nearest to the path's end comes first."""
    names = (stem_of(path), *reversed(path_words.folders(path, root)))
    chunks = (chunk for name in names for chunk in reversed(path_words.chunks(name)))
    return list(dict.fromkeys(chunk for chunk in chunks if path_words.BAND.fullmatch(fold(chunk))))


def _band_that_varies(images: Sequence[Path], root: Path) -> Callable[[Path, Path], str | None]:
    """Both `red` and `T1` could be the band of `red_a_T1.tif`. Beside `nir_a_T1.tif` it is `red`."""
    wholes = {path: {band: path_without(path, band, root) for band in usual_band_names(path, root)} for path in images}
    files = Counter(whole for by_band in wholes.values() for whole in by_band.values())

    def name_of_band(path: Path, _: Path) -> str | None:
        varying = (band for band, whole in wholes[path].items() if files[whole] > 1)
        return next(varying, None) or next(iter(wholes[path]), None)

    return name_of_band


def last_part(path: Path, root: Path) -> str | None:
    """`0001` for `case_0001.png`. A date is another image, and `a_prob.tif` is none of a's bands."""
    *start, last = path_words.chunks(stem_of(path)) or [""]
    is_other = _DATE.fullmatch(fold(last)) or _MADE_FROM_AN_IMAGE.match(fold(last)) or fold(last) in path_words.KNOWN
    return None if is_other or not last or (not start and last.isdigit()) else last


def path_without(path: Path, band: str, root: Path) -> Path:
    """The path that all of an image's files share: `T33/R10m/T33_B02_10m.tif` gives `T33/T33.tif`."""
    folders = path_words.folders(path, root)
    base = path.parents[len(folders)]
    is_usual = path_words.BAND.fullmatch(fold(band))
    stem = _name_without(stem_of(path), band, everywhere=bool(is_usual))
    kept = [_name_without(folder, band, everywhere=True) for folder in folders] if is_usual else list(folders)
    return base.joinpath(*filter(None, kept), (stem or _UNNAMED) + suffix_of(path))


def _name_without(name: str, band: str, *, everywhere: bool) -> str:
    if not everywhere:
        return re.sub(rf"{_SEPARATOR}*{re.escape(band)}$", "", name)
    part = f"(?:{re.escape(band)}|{_RESOLUTION.pattern})"
    name = re.sub(rf"(?:^|{_SEPARATOR}){part}(?={_SEPARATOR}|$)", "", name, flags=re.IGNORECASE)
    return name.lstrip(" _-.")


def grouped_by_image(images: Iterable[Path], name_of_band: Callable[[Path, Path], str | None], root: Path) -> Groups:
    """Of one band at several resolutions, the first by name is taken: `10m` before `20m`."""
    groups: Groups = defaultdict(dict)
    for path in sorted(images, key=str):
        band = name_of_band(path, root)
        if band:
            groups[path_without(path, band, root)].setdefault(band, path)
    if name_of_band is last_part:
        return {path: files for path, files in groups.items() if len(files) <= _MAX_BANDS_BY_ANY_NAME}
    return groups


def _are_bands(files: dict[str, Path], *, needs_place: bool) -> bool:
    """Whether the first file holds one band and, with `needs_place`, all lie at one place on the map."""
    try:
        with open_raster(next(iter(files.values()))) as first:
            if (
                (first.bands != 1 and not is_grey(first))
                or first.palette is not None
                or (needs_place and first.geo is None)
            ):
                return False
        if needs_place:
            open_image(list(files.values())).close()  # Refuses tiles, which lie side by side.
    except FileError:
        return False
    return True


def _complete(groups: Groups) -> Stacks:
    """The images that have the usual bands. One that lacks any is an error."""
    usual = Counter(frozenset(files) for files in groups.values() if len(files) > 1).most_common(1)
    if not usual:
        return {}
    names = tuple(sorted(usual[0][0], key=band_order))
    lacking = {path: absent for path, files in groups.items() if (absent := set(names) - set(files))}
    if lacking:
        bands = some(sorted(set().union(*lacking.values()), key=band_order))
        message = f"The files of the bands {bands} are missing for {some(map(notes.name, lacking))}. Add them."
        notes.error("bands", message, *(file for path in lacking for file in groups[path].values()))
    stacks = {
        path: Sources(tuple(files[name] for name in names), band_names=names, stands_for=path)
        for path, files in groups.items()
        if path not in lacking
    }
    notes.assume(f"Each image is {count(len(names), 'file')}, one for each band, in the order {', '.join(names)}.")
    return stacks


def band_order(name: str) -> tuple[int, list[tuple[int, str]]]:
    """Red, green and blue, and then as people count: B2, B8, B8A, B11."""
    color = _COLOR_ORDER.index(fold(name)) if fold(name) in _COLOR_ORDER else len(_COLOR_ORDER)
    return color, [(int(run), "") if run.isdecimal() else (0, run) for run in re.findall(r"\d+|\D+", fold(name))]


def list_new_images(
    inputs: Sequence[Path], names: Sequence[str], *, volumes: bool = False
) -> list[tuple[Sources, Path]]:
    """Each image among the files and under the folders, with its path relative to them, for a model with these bands."""
    found = []
    # Files that are named one after the other may be the bands of one image.
    for parent, group in groupby(inputs, lambda path: path.parent if path.is_file() or is_zarr(path) else None):
        paths = list(group)
        listed = [(parent, paths)] if parent else [(folder, list_images(folder, volumes=volumes)) for folder in paths]
        for root, images in listed:
            found += [(image, _relative(image.path, root)) for image in _stack_for_model(images, names, root)]
    return found


def _relative(image: Path, root: Path) -> Path:
    """A DICOM series can be the very folder that was named. `relative_to` takes seconds for a large folder."""
    return Path(*image.parts[len(root.parts) :] or [Path(os.path.abspath(root)).name])


def _stack_for_model(images: Sequence[Path], names: Sequence[str], root: Path) -> list[Sources]:
    """New images, where those that are a file for each of a model's bands are put together."""
    bands = {fold(name): name for name in names} if len(names) > 1 else {}

    def name_of_band(path: Path, root: Path) -> str | None:
        return next((name for name in _band_names(path, root) if fold(name) in bands), None)

    stacks = {}
    for path, files in grouped_by_image(images if bands else (), name_of_band, root).items():
        by_name = {bands[fold(name)]: file for name, file in files.items()}
        if len(by_name) == len(names):
            stacks[path] = Sources(tuple(by_name[name] for name in names), band_names=tuple(names), stands_for=path)
    found: dict[Path, Sources] = {}
    for path in images:
        # Also for a band that the model does not use, or a coarser copy of one.
        wholes = (path_without(path, band, root) for band in _band_names(path, root)) if stacks else ()
        stack = next((stacks[whole] for whole in wholes if whole in stacks), None)
        found[stack.path if stack else path] = stack or Sources((path,))
    return list(found.values())


def _band_names(path: Path, root: Path) -> list[str]:
    """The usual ones, and then each ending of its name, longest first."""
    stem = stem_of(path)
    endings = [stem[start.end() :] for start in re.finditer(rf"^|{_SEPARATOR}+", stem)]
    return [*usual_band_names(path, root), *(endings if last_part(path, root) or not is_image_file(path) else ())]
