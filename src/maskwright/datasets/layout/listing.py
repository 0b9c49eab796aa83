"""Which files are in a folder."""

import os
from pathlib import Path

from maskwright.errors import FileError, count
from maskwright.rasters.raster import SUFFIXES
from maskwright.runs.folder import Run, is_run_record
from maskwright.schema.catalog import Notes
from maskwright.support.files import DERIVED

MOST_FILES = 2_000_000
MOST_DEPTH = 32
_LITTER = {"thumbs.db", "desktop.ini", "ehthumbs.db", "__macosx", "@eadir", "$recycle.bin", "__pycache__"}
_SIDECARS = (".aux.xml", ".ovr", ".msk", ".tfw", ".pgw", ".jgw", ":zone.identifier")


def is_raster(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def is_litter(name: str) -> bool:
    """What systems and programs leave beside files, such as `.DS_Store`, `Thumbs.db` and `a.tif.ovr`."""
    name = name.lower()
    return name.startswith((".", "~$")) or name in _LITTER or name.endswith(_SIDECARS)


def list_files(root: Path, notes: Notes | None = None) -> list[Path]:
    """Every file under `root`, sorted, without what systems and Maskwright's own runs leave behind."""
    if not root.is_dir():
        cause = "is a file. Pass the folder that holds the images and labels." if root.exists() else "does not exist."
        raise FileError(root, cause)
    files: list[Path] = []
    litter: list[Path] = []
    our_own: set[Path] = set()
    pending: list[tuple[Path, tuple[str, ...]]] = [(root, ())]
    while pending:
        folder, above = pending.pop()
        real = os.path.realpath(folder)
        if real in above:  # A link back up.
            continue
        _check_limits(root, depth=len(above), files=len(files))
        entries = _entries(folder)
        names = {entry.name for entry in entries}
        if above and DERIVED in names:
            our_own.add(folder)
            continue
        our_own.update(_files_of_run(folder, names))
        for entry in entries:
            if our_own and folder / entry.name in our_own:
                continue
            if is_litter(entry.name):
                litter.append(folder / entry.name)
            elif entry.is_dir():
                pending.append((folder / entry.name, (*above, real)))
            elif entry.is_file() or entry.is_symlink():
                files.append(folder / entry.name)
    if notes:
        notes.leave_out("file(s) or folder(s) of Maskwright's own", *filter(Path.exists, our_own))
        notes.leave_out("hidden or system file(s)", *litter)
    if notes and litter:
        notes.assume(f"Skipped {count(len(litter), 'hidden or system file')}.")
    return sorted(files, key=str)


def _check_limits(root: Path, *, depth: int, files: int) -> None:
    if depth > MOST_DEPTH or files > MOST_FILES:
        raise FileError(root, f"holds over {MOST_FILES:,} files or {MOST_DEPTH} levels. Pass the data's own folder.")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError as error:
        raise FileError(folder, f"cannot be listed ({error.strerror}). Check its permissions.") from None


def _files_of_run(folder: Path, names: set[str]) -> list[Path]:
    """What Maskwright wrote, if the folder holds a run. A run may lie among its user's images."""
    if "data.json" not in names or names.isdisjoint({"plan.json", ".lock"}) or not is_run_record(Run(folder).data):
        return []
    return Run(folder).contents()


def list_images(source: Path) -> list[Path]:
    """Each picture at or under `source`."""
    return [source] if source.is_file() else [path for path in list_files(source) if is_raster(path)]
