"""What the words in a path say: whether it is an image or a label, and which split it is in."""

import re
import unicodedata
from functools import lru_cache
from pathlib import Path

from maskwright.datasets.text import fold


def _words(text: str) -> frozenset[str]:
    return frozenset(word + ending for word in text.split() for ending in ("", "s"))


LABEL = _words(
    "mask msk label lbl lab annotation annot anno ann gt gtfine gtcoarse groundtruth truth seg segm segmentation "
    "segmap target manual trimap classmap semantic"
)
IMAGE = _words("image img im imagery photo picture pic raw input sat jpeg leftimg original frame scan")
PREDICTED = _words("pred prediction predicted output result")
ASIDE = _words("viz visualization visualisation visualized overlay preview thumbnail depth disparity superpixel")
"""Pictures that are neither image nor label, where there are others."""
SECONDARY = _words("instance inst object panoptic color colour colored coloured part edge boundary contour rgb")
"""Labels that give way to any other label of the same image."""
_FILLER = _words("vis class id ground jpg png tif tiff bmp gif dir set map binary")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
KNOWN = LABEL | IMAGE | PREDICTED | ASIDE | SECONDARY | _FILLER | frozenset(SPLITS)

_GLUED = re.compile("|".join(sorted((word for word in KNOWN if len(word) > 2 or word == "gt"), key=len, reverse=True)))
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_ORDINAL = re.compile(r"\d(st|nd|rd|th)")


def chunks(name: str) -> list[str]:
    """The parts of a name between its separators."""
    return re.findall(r"[^\s_\-.,()\[\]]+", name if name.isascii() else unicodedata.normalize("NFKC", name))


@lru_cache(maxsize=4096)
def words(chunk: str) -> tuple[str, ...]:
    """A chunk cut into numbers and words. `trainannot` and `JPEGImages` come apart; `Dubai` does not."""
    if _ORDINAL.fullmatch(chunk):
        return ()
    found: list[str] = []
    for run in re.findall(r"\d+|\D+", chunk):
        folded = fold(run)
        glued = _GLUED.findall(folded)
        humps = [fold(part) for part in _CAMEL.split(run)]
        if folded in KNOWN:
            found.append(folded)
        elif "".join(glued) == folded:
            found += glued
        elif any(part in KNOWN and len(part) > 3 for part in humps):
            found += humps
        else:
            found.append(folded)
    return tuple(found)


@lru_cache(maxsize=4096)
def all_words(name: str) -> tuple[str, ...]:
    return tuple(word for chunk in chunks(name) for word in words(chunk))


def split_named(name: str) -> str | None:
    """The split that one folder or file name stands for, if it names exactly one."""
    found = all_words(name)
    if len(found) == 2 and found[0] in IMAGE | LABEL and found[1] in ("tr", "ts"):
        return "train" if found[1] == "tr" else "test"
    splits = {
        SPLITS[word] for word, after in zip(found, (*found[1:], ""), strict=False) if word in SPLITS and after != "ids"
    }
    return splits.pop() if len(splits) == 1 else None


def folders(path: Path, root: Path) -> tuple[str, ...]:
    """The folders between `root` and a file. For a file outside it, those past their common start."""
    parts, start = path.parts[:-1], root.parts
    shared = next((i for i, (a, b) in enumerate(zip(parts, start, strict=False)) if a != b), len(start))
    return parts[shared:]


def split_of_folders(path: Path, root: Path) -> str | None:
    return next(filter(None, map(split_named, reversed(folders(path, root)))), None)


def words_in(path: Path, root: Path) -> set[str]:
    return {word for name in (*folders(path, root), path.stem) for word in all_words(name)}


def folder_pattern(path: Path, root: Path) -> tuple[str, ...]:
    """A file's folders with numbers and splits blanked, so that `Tile 1/masks` and `Tile 2/masks` are alike."""
    return tuple(
        " ".join("#" if word.isdigit() or word in SPLITS else word for word in all_words(name))
        for name in folders(path, root)
    )
