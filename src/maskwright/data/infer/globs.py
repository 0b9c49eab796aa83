"""The files that a flag such as `--masks` names, and the flag that would name some files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from wcmatch import glob

from maskwright.data import notes
from maskwright.data.infer import path_words
from maskwright.data.listing import list_files
from maskwright.data.text import fold
from maskwright.errors import MaskwrightError, some
from maskwright.support.files import stem_of, suffix_of

Rival = tuple[Path, Path]
"""A file, and one of several that could be its partner."""
_GLOB_RULES = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX


def select(root: Path, files: list[Path], pattern: str, flag: str) -> list[Path]:
    """The files that a folder, file or glob names. A glob may match a file's name, its path or a folder above it."""
    if not (root / pattern).exists():
        pattern = pattern.replace("\\", "/")
    target = Path(os.path.normpath(root / Path(pattern).expanduser()))
    if target.is_file():
        return [target]
    if target.is_dir():
        chosen = list_files(target)
    else:
        existing = next(folder for folder in target.parents if folder.is_dir())
        if not existing.is_relative_to(root):
            root, files = existing, list_files(existing)
        chosen = _matching(files, root, target.relative_to(root).as_posix())
    if not chosen:
        remedy = "Give a folder or a quoted glob inside it."
        raise MaskwrightError(f"{flag} {pattern!r} matches no file in {root}. {remedy}")
    return chosen


def select_all(root: Path, files: list[Path], patterns: Iterable[str], flag: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in select(root, files, pattern, flag)}, key=str)


def _matching(files: list[Path], root: Path, pattern: str) -> list[Path]:
    pattern = fold(pattern if "/" in pattern else f"**/{pattern}")
    matcher = glob.compile([pattern, f"{pattern}/**"], flags=_GLOB_RULES)
    return [file for file in files if matcher.match(fold(file.relative_to(root).as_posix()))]


def suggest_flags(flag: str, rivals: Sequence[Rival], settled: Iterable[Rival] = ()) -> str:
    """A sentence with a flag for each set among the rivals. `settled` pairs have no rival, but may belong to a set."""
    sets: dict[object, list[str]] = defaultdict(list)
    for anchor, path in rivals:
        sets[_set_of(anchor, path, notes.root())].append(notes.name(path))
    for anchor, path in settled:
        key = _set_of(anchor, path, notes.root())
        if key in sets:
            sets[key].append(notes.name(path))
    globs = dict.fromkeys(common_glob(names) for names in sorted(sets.values(), key=len, reverse=True))
    if len(globs) == 1:  # No glob tells the sets apart.
        globs = dict.fromkeys(notes.name(path) for _, path in rivals[:4])
    choices = some((f"{flag} '{pattern}'" for pattern in globs), 8)
    return f"Choose: {choices}. If the folder holds the data twice, pass the folder of one copy."


def _set_of(anchor: Path, path: Path, root: Path) -> object:
    """The files of one set differ from their partners in the same way: by their folder, an ending or their type."""
    shared = path_words.chunks(stem_of(anchor))
    marks = tuple(re.sub(r"\d{3,}", "#", chunk) for chunk in path_words.chunks(stem_of(path)) if chunk not in shared)
    of_the_case = path_words.folders(anchor, root)  # `01_gold` beside `01` is in one set with `02_gold`.
    folders = (name for name in path_words.folders(path, root) if name not in anchor.parts)
    chunks = (chunk for name in folders for chunk in path_words.chunks(name) if chunk not in of_the_case)
    place = tuple(
        word for chunk in chunks for word in path_words.words(chunk) or (chunk,) if word not in path_words.SPLITS
    )
    return place, marks, suffix_of(path)


def common_glob(paths: list[str]) -> str:
    """`a/e1_1st.png` and `a/e2_1st.png` give `a/e*_1st.png`."""
    if len({path.count("/") for path in paths}) > 1:
        return f"**/*{_common_end(paths)}"
    levels = zip(*(path.split("/") for path in paths), strict=True)
    return "/".join(_common_name(names) for names in levels)


def _common_name(names: Sequence[str]) -> str:
    if len(set(names)) == 1:
        return names[0]
    start = os.path.commonprefix(names).rstrip("0123456789")
    return f"{start}*{_common_end([name[len(start) :] for name in names])}"


def _common_end(names: Sequence[str]) -> str:
    return os.path.commonprefix([name[::-1] for name in names])[::-1]
