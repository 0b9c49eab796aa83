"""Which files are in a folder."""

import fnmatch
import os
from pathlib import Path

from maskwright.datasets.text import fold
from maskwright.errors import FileError, MaskwrightError, count
from maskwright.rasters.raster import SUFFIXES
from maskwright.schema.catalog import Notes
from maskwright.support.files import DERIVED

MOST_FILES = 2_000_000
MOST_DEPTH = 32
_LITTER = {"thumbs.db", "desktop.ini", "ehthumbs.db", "__macosx", "@eadir", "$recycle.bin", "__pycache__"}
_SIDECARS = (".aux.xml", ".ovr", ".msk", ".tfw", ".pgw", ".jgw", ":zone.identifier")


def is_raster(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def list_files(root: Path, notes: Notes | None = None) -> list[Path]:
    """Every file under `root`, sorted, without what systems and Maskwright's own runs leave behind."""
    if not root.is_dir():
        cause = "is a file. Pass the folder that holds the images and labels." if root.exists() else "does not exist."
        raise FileError(root, cause)
    files: list[Path] = []
    skipped = 0
    pending: list[tuple[Path, tuple[str, ...]]] = [(root, ())]
    while pending:
        folder, above = pending.pop()
        real = os.path.realpath(folder)
        if real in above:
            continue
        if len(above) > MOST_DEPTH or len(files) > MOST_FILES:
            raise FileError(
                root, f"holds over {MOST_FILES:,} files or {MOST_DEPTH} levels. Pass the data's own folder."
            )
        try:
            with os.scandir(folder) as found:
                entries = list(found)
        except OSError as error:
            raise FileError(folder, f"cannot be listed ({error.strerror}). Check its permissions.") from None
        held = {entry.name for entry in entries}
        if above and (DERIVED in held or {"plan.json", "data.json"} <= held):
            continue
        for entry in entries:
            name = entry.name.lower()
            if name.startswith((".", "~$")) or name in _LITTER or name.endswith(_SIDECARS):
                skipped += 1
            elif entry.is_dir():
                pending.append((folder / entry.name, (*above, real)))
            elif entry.is_file() or entry.is_symlink():
                files.append(folder / entry.name)
    if skipped and notes:
        notes.assume(f"Skipped {count(skipped, 'hidden or system file')}.")
    return sorted(files, key=str)


def select(root: Path, files: list[Path], pattern: str, flag: str) -> list[Path]:
    """The files that a folder, file or glob names. A glob may match a file's name, its path or a folder above it."""
    pattern = pattern.replace("\\", "/") if not (root / pattern).exists() else pattern
    target = Path(os.path.normpath(root / Path(pattern).expanduser()))
    if target.is_file():
        return [target]
    if target.is_dir():
        chosen = list_files(target)
    else:
        base = target
        while not base.is_dir():
            base = base.parent
        if not base.is_relative_to(root):
            root, files = base, list_files(base)
        wanted = fold(target.relative_to(root).as_posix()).split("/")
        wanted = ["**", *wanted] if len(wanted) == 1 else wanted
        chosen = [file for file in files if _matches(fold(file.relative_to(root).as_posix()).split("/"), wanted)]
    if not chosen:
        raise MaskwrightError(
            f"{flag} {pattern!r} matches no file in {root}. Give a folder or a quoted glob inside it."
        )
    return chosen


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether the pattern fits a path or a folder above it. `*` stays inside one name, and `**` is any folders."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def list_images(source: Path) -> list[tuple[Path, Path]]:
    """Each picture at or under `source`, with its path relative to it."""
    if source.is_file():
        return [(source, Path(source.name))]
    return [(path, path.relative_to(source)) for path in list_files(source) if is_raster(path)]
