"""Images that come as a file for each band, such as `a_B02.tif` and `a_B03.tif`, or `case_0000.png` and `case_0001.png`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold
from maskwright.errors import FileError, count, some
from maskwright.rasters.composed import open_image
from maskwright.rasters.raster import open_raster
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Sources
from maskwright.support.names import stem_of, suffix_of

Stacks = dict[Path, Sources]
"""By the path that the image would have as one file."""
Groups = dict[Path, dict[str, Path]]
"""For each such path, the file of each band's name."""

_BAND = re.compile(
    r"(b|band|ch?|channel|w)\d{1,3}|b8a|red|green|blue|yellow|nir|swir\d?|rededge\d?|[vh][vh]|"
    r"dapi|hoechst|[gyrc]fp|fitc|tritc|cy[357]|mcherry|brightfield|t[12](ce|c|w|n|f)?|flair|adc|dwi"
)
_COLOR_ORDER = ("red", "green", "blue")
_RESOLUTION = re.compile(r"r?\d{1,3}m")
_DATE = re.compile(r"(19|20)\d\d(\d{3,4}(t\d+)?)?")
_MADE_FROM_AN_IMAGE = re.compile(r"prob|flow|dist|weight|copy|aug|flip|rot")
_MOST_BANDS_BY_ANY_NAME = 32
_SEPARATOR = r"[\s_\-.]"
_UNNAMED = "image"


def find_band_files(
    images: Sequence[Path], labelled: Callable[[list[Path]], Collection[Path]], notes: Notes, *, by_position: bool
) -> Stacks:
    """`images` have no label of their own. `labelled` says which of some paths a label would fit by name.

    Files are the bands of one image if their names differ in a usual name of a band, or in their last part. In the
    second case they could also be frames, so a label must have their common name, or they must lie at one place.
    """
    for name_of_band in (_band_that_varies(images, notes.root), last_part):
        groups = grouped_by_image(images, name_of_band, notes.root)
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
            {path: files for path, files in candidates.items() if _are_bands(files, needs_place=needs_place)}, notes
        )
        if stacks:
            return stacks
    return {}


def usual_band_names(path: Path, root: Path) -> list[str]:
    """`B02` for `T33_B02_10m.tif`, and `nir` for `train_nir/a.tif`. The nearest to the path's end comes first."""
    names = (stem_of(path), *reversed(path_words.folders(path, root)))
    chunks = (chunk for name in names for chunk in reversed(path_words.chunks(name)))
    return list(dict.fromkeys(chunk for chunk in chunks if _BAND.fullmatch(fold(chunk))))


def _band_that_varies(images: Sequence[Path], root: Path) -> Callable[[Path, Path], str | None]:
    """Both `red` and `T1` could be the band of `red_a_T1.tif`. Beside `nir_a_T1.tif` it is `red`."""
    wholes = {path: {band: path_without(path, band, root) for band in usual_band_names(path, root)} for path in images}
    files = Counter(whole for by_band in wholes.values() for whole in by_band.values())

    def name_of_band(path: Path, _: Path) -> str | None:
        varying = (band for band, whole in wholes[path].items() if files[whole] > 1)
        return next(varying, None) or next(iter(wholes[path]), None)

    return name_of_band


def last_part(path: Path, root: Path) -> str | None:
    """`0001` for `case_0001.png`. A date is another picture, and `a_prob.tif` is none of a's bands."""
    *start, last = path_words.chunks(stem_of(path)) or [""]
    is_other = _DATE.fullmatch(fold(last)) or _MADE_FROM_AN_IMAGE.match(fold(last)) or fold(last) in path_words.KNOWN
    return None if is_other or not last or (not start and last.isdigit()) else last


def path_without(path: Path, band: str, root: Path) -> Path:
    """The path that all of an image's files share: `T33/R10m/T33_B02_10m.tif` gives `T33/T33.tif`."""
    folders = path_words.folders(path, root)
    base = path.parents[len(folders)]
    is_usual = _BAND.fullmatch(fold(band))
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
        return {path: files for path, files in groups.items() if len(files) <= _MOST_BANDS_BY_ANY_NAME}
    return groups


def _are_bands(files: dict[str, Path], *, needs_place: bool) -> bool:
    """Whether the first file holds one band and, with `needs_place`, all lie at one place on the map."""
    try:
        with open_raster(next(iter(files.values()))) as first:
            if first.bands != 1 or first.palette is not None or (needs_place and first.geo is None):
                return False
        if needs_place:
            open_image(list(files.values())).close()  # Refuses tiles, which lie side by side.
    except FileError:
        return False
    return True


def _complete(groups: Groups, notes: Notes) -> Stacks:
    """The images that have the usual bands. One that lacks any is an error."""
    usual = Counter(frozenset(files) for files in groups.values() if len(files) > 1).most_common(1)
    if not usual:
        return {}
    names = tuple(sorted(usual[0][0], key=band_order))
    stacks = {}
    for path, files in groups.items():
        lacking = [name for name in names if name not in files]
        if lacking:
            message = f"The image {notes.name(path)} lacks the files of the bands {some(lacking)}. Add them."
            notes.error("bands", message, *files.values())
        else:
            stacks[path] = Sources(tuple(files[name] for name in names), band_names=names, stands_for=path)
    notes.assume(f"Each image is {count(len(names), 'file')}, one for each band, in the order {', '.join(names)}.")
    return stacks


def band_order(name: str) -> tuple[int, list[tuple[int, str]]]:
    """Red, green and blue, and then as people count: B2, B8, B8A, B11."""
    color = _COLOR_ORDER.index(fold(name)) if fold(name) in _COLOR_ORDER else len(_COLOR_ORDER)
    return color, [(int(run), "") if run.isdecimal() else (0, run) for run in re.findall(r"\d+|\D+", fold(name))]
