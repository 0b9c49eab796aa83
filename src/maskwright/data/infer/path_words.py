"""What the words in a path say: whether it is an image or a label, and which split it is in."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path

from maskwright.data.text import fold
from maskwright.schema.sample import SPLITS
from maskwright.support.files import NAMES_KEPT, stem_of


def _with_plurals(text: str) -> frozenset[str]:
    return frozenset(word + ending for word in text.split() for ending in ("", "s"))


LABEL = _with_plurals(
    "mask msk label lbl lab annotation annot anno ann gt gtfine gtcoarse groundtruth truth seg segm segmentation "
    "segmap target manual trimap classmap semantic"
)
IMAGE = _with_plurals("image img im imagery photo picture pic raw input sat jpeg leftimg original frame scan")
PREDICTED = _with_plurals("pred prediction predicted output result")
ASIDE = _with_plurals("viz visualization visualisation visualized overlay preview thumbnail depth disparity superpixel")
"""Files that are neither image nor label, where there are others."""
SECONDARY = _with_plurals("instance inst object panoptic color colour colored coloured part edge boundary contour rgb")
"""Labels that give way to any other label of the same image."""
_FILLER = _with_plurals("vis class id ground jpg png tif tiff ome bmp gif dir set map binary")
KNOWN = LABEL | IMAGE | PREDICTED | ASIDE | SECONDARY | _FILLER | frozenset(SPLITS)
UNTELLING = KNOWN - SECONDARY
"""These name no class and no place. `road_edge` is another class than `road`."""
BAND = re.compile(
    r"(b|band|ch?|channel|w)\d{1,3}|b8a|red|green|blue|yellow|nir|swir\d?|rededge\d?|[vh][vh]|"
    r"dapi|hoechst|[gyrc]fp|fitc|tritc|cy[357]|mcherry|brightfield|t[12](ce|c|w|n|f)?|flair|adc|dwi"
)
"""The usual names of bands and channels."""

_GLUABLE = [word for word in KNOWN if len(word) > 2 or word == "gt"]
"""Shorter words, such as `im` and `id`, would be found inside names that have nothing to do with them."""
_GLUED = re.compile("|".join(sorted(_GLUABLE, key=len, reverse=True)))
_MIN_TELLING_HUMP = 4
_DECATHLON_SPLITS = {"tr": "train", "ts": "test"}
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_CHUNK = re.compile(r"[^\s_\-.,()\[\]]+")
_HASH = re.compile(r"[0-9a-f]{32,}")
_RUN = re.compile(rf"{_HASH.pattern}|\d+|\D+")
_ORDINAL = re.compile(r"\d(st|nd|rd|th)")


@lru_cache(NAMES_KEPT)
def chunks(name: str) -> tuple[str, ...]:
    """The parts of a name between its separators: `a`, `01` and `mask2` for `a_01 (mask2)`."""
    return tuple(_CHUNK.findall(name if name.isascii() else unicodedata.normalize("NFKC", name)))


@lru_cache(NAMES_KEPT)
def words(chunk: str) -> tuple[str, ...]:
    """A chunk cut into numbers and words. `trainannot` and `JPEGImages` come apart; `Dubai` and a hash do not."""
    if _ORDINAL.fullmatch(chunk):
        return ()
    return tuple(chain.from_iterable(map(_words_of_run, _RUN.findall(chunk))))


@lru_cache(NAMES_KEPT)
def _words_of_run(run: str) -> list[str]:
    """Letters come apart if all of the pieces are known words, or at their capitals if one long piece is."""
    folded = fold(run)
    if folded in KNOWN or folded.isdecimal() or _HASH.fullmatch(run):
        return [folded]
    glued = _GLUED.findall(folded)
    if "".join(glued) == folded:
        return glued
    humps = [fold(hump) for hump in _CAMEL.split(run)]
    if any(hump in KNOWN and len(hump) >= _MIN_TELLING_HUMP for hump in humps):
        return humps
    return [folded]


def is_identifier(word: str) -> bool:
    """A number or a hash."""
    return word.isdigit() or _HASH.fullmatch(word) is not None


def without_numbers(name: tuple[str, ...]) -> tuple[str, ...]:
    return tuple("#" if word.isdecimal() else word for word in name)


@lru_cache(NAMES_KEPT)
def all_words(name: str) -> tuple[str, ...]:
    return tuple(chain.from_iterable(map(words, chunks(name))))


@lru_cache(NAMES_KEPT)
def split_named(name: str) -> str | None:
    """The split that one folder or file name stands for, if it names exactly one: `valid_labels`, or `imagesTr`.

    `trainval` names two. The `train` of `labelTrainIds` is about classes.
    """
    found = all_words(name)
    if len(found) == 2:
        role, ending = found
        if (role in IMAGE or role in LABEL) and ending in _DECATHLON_SPLITS:
            return _DECATHLON_SPLITS[ending]
    splits = {SPLITS[word] for word, following in pairwise((*found, "")) if word in SPLITS and following != "ids"}
    return splits.pop() if len(splits) == 1 else None


def folders(path: Path, root: Path) -> tuple[str, ...]:
    """The folders between `root` and a file. For a file outside it, those past their common start."""
    return _below(path.parts[:-1], root.parts)


@lru_cache(NAMES_KEPT)
def _below(parts: tuple[str, ...], root: tuple[str, ...]) -> tuple[str, ...]:
    for depth, (folder, root_folder) in enumerate(zip(parts, root, strict=False)):
        if folder != root_folder:
            return parts[depth:]
    return parts[len(root) :]


def split_of_folders(path: Path, root: Path, common: Collection[str] = ()) -> str | None:
    """That of the nearest folder that names one: `val` for `train/val/images/a.png`.

    The folders that are `common` to all files come last, so `test/stage1_train` can stand beside `train/stage1_train`.
    """
    nearest_first = reversed(folders(path, root))
    for folder in sorted(nearest_first, key=lambda folder: folder in common):
        split = split_named(folder)
        if split:
            return split
    return None


def words_in_folders(path: Path, root: Path) -> set[str]:
    return {word for folder in folders(path, root) for word in all_words(folder)}


def words_in(path: Path, root: Path) -> set[str]:
    """Those of the file's folders and of its stem."""
    return words_in_folders(path, root).union(all_words(stem_of(path)))


def folder_pattern(path: Path, root: Path) -> tuple[str, ...]:
    """A file's folders with numbers, hashes and splits blanked, so that `Tile 1/masks` and `Tile 2/masks` are alike."""
    return tuple(map(_blanked, folders(path, root)))


@lru_cache(NAMES_KEPT)
def _blanked(name: str) -> str:
    return " ".join("#" if is_identifier(word) or word in SPLITS else word for word in all_words(name))
