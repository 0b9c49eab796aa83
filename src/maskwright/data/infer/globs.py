"""The files that a flag such as `--masks` names, and the flag that would name some files."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from wcmatch import glob

from maskwright.data import notes
from maskwright.data.infer import path_words
from maskwright.data.listing import list_files
from maskwright.data.text import fold
from maskwright.errors import MaskwrightError
from maskwright.io.opening import is_zarr
from maskwright.support.files import stem_of, suffix_of

Rival = tuple[Path, Sequence[Path]]
"""A file, and the files of one of several that could be its partner."""
_TWICE = "If the folder contains the data twice, pass the folder of one copy."
_MAX_CHOICES = 8
_GLOB_RULES = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX


def select(root: Path, files: list[Path], pattern: str, flag: str) -> list[Path]:
    """The files that a folder, file or glob names. A glob may match a file's name, its path or a folder above it."""
    if not (root / pattern).exists():
        pattern = pattern.replace("\\", "/")
    target = Path(os.path.normpath(root / Path(pattern).expanduser()))
    if target.is_file() or is_zarr(target):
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
        if Path(pattern).exists() and not Path(pattern).is_absolute():
            remedy = f"For the one in the working directory, pass {flag} {shlex.quote(os.path.abspath(pattern))}"
        raise MaskwrightError(f"{flag} {pattern!r} matches no file in {root}. {remedy}")
    return chosen


def select_all(root: Path, files: list[Path], patterns: Iterable[str], flag: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in select(root, files, pattern, flag)}, key=str)


def _matching(files: list[Path], root: Path, pattern: str) -> list[Path]:
    pattern = fold(pattern if "/" in pattern else f"**/{pattern}")
    matcher = glob.compile([pattern, f"{pattern}/**"], flags=_GLOB_RULES)
    return [file for file in files if matcher.match(fold(file.relative_to(root).as_posix()))]


def suggest_flags(flag: str, rivals: Sequence[Rival], settled: Sequence[Rival] = ()) -> str:
    """A sentence with a flag for each set among the rivals. `settled` pairs have no rival, but may belong to a set."""
    root = notes.root()
    files_of = defaultdict(list)
    for anchor, paths in (*rivals, *settled):
        files_of[anchor].append(paths[0])
    cases = {tuple(files): anchor for anchor, files in files_of.items()}
    uses = Counter(
        mark for files, anchor in cases.items() for mark in {m for path in files for m in _marks(anchor, path)}
    )
    sets: dict[frozenset[str], list[Path]] = defaultdict(list)
    for place, (anchor, paths) in enumerate((*rivals, *settled)):  # A mark of one case, such as its name, is of no set.
        marks = frozenset(mark for mark in _marks(anchor, paths[0]) if uses[mark] > 1 or len(cases) == 1)
        if place < len(rivals) or marks in sets:
            sets[marks] += paths
    everything = {path for _, paths in rivals for path in paths}
    choices = []
    for paths in sorted(sets.values(), key=len, reverse=True)[:_MAX_CHOICES]:
        pattern = common_glob(list(map(notes.name, paths)))
        others = [path for path in everything.difference(paths) if path.is_relative_to(root)]
        # `a_*.png` would name `a_1_new.png` too, and ask the same question again.
        for tried in (pattern, "*[0-9]".join(pattern.rsplit("*", 1))):
            names_all = tried == pattern or len(_matching(paths, root, tried)) == len(paths)
            if names_all and not _matching(others, root, tried):
                choices.append(f"{flag} '{tried}'")
                break
    if len(sets) == 1 or not choices:
        return f"No glob separates them, so list the pairs in a spec. {_TWICE}"
    more = f" and {len(sets) - len(choices):,} more" * (len(sets) > len(choices))
    return f"Choose: {', '.join(choices)}{more}. {_TWICE} For other pairs, choose, add --write-spec FILE.yaml to `check`, and edit that."


def _marks(anchor: Path, path: Path) -> set[str]:
    """The files of one set differ from their partners in the same way: by their folder, an ending or their type."""
    in_name = set(path_words.chunks(stem_of(path))).difference(path_words.chunks(stem_of(anchor)))
    folders = (name for name in path_words.folders(path, notes.root()) if name not in anchor.parts)
    # `01_gold` beside `01` is in one set with `02_gold`.
    chunks = (chunk for name in folders for chunk in path_words.chunks(name) if chunk not in anchor.parts)
    place = {
        f"{word}/" for chunk in chunks for word in path_words.words(chunk) or (chunk,) if word not in path_words.SPLITS
    }
    return {suffix_of(path), *place, *(re.sub(r"\d{3,}", "#", chunk) for chunk in in_name)}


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
