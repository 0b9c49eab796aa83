"""The files in a folder, without system files and Maskwright's own."""

import os
import re
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from maskwright.data import notes
from maskwright.errors import FileError, count
from maskwright.io.opening import SIDE_FILES, SUFFIXES, is_medical, is_pickled_session, is_zarr, zarr_around
from maskwright.schema.run_folder import Run, is_run_record
from maskwright.schema.spec import is_spec
from maskwright.support.files import DERIVED

T = TypeVar("T")
MAX_FILES = 2_000_000
MAX_DEPTH = 32
_MAX_LINKS_TO_A_FOLDER = 100
_Entry = os.DirEntry[str]
_LITTER = {"thumbs.db", "desktop.ini", "ehthumbs.db", "__macosx", "@eadir", "$recycle.bin", "__pycache__"}
_SIDECARS = (*SIDE_FILES, ".ovr", ":zone.identifier")


def spread_over(items: Sequence[T], most: int) -> Sequence[T]:
    """A few items from all over the sequence."""
    return items[:: max(1, len(items) // most)][:most]


def is_raster(path: Path) -> bool:
    return (is_image_file(path) and not is_pickled_session(path)) or is_medical(path)


def noun_of(paths: Sequence[Path]) -> str:
    """What messages call these files before they are opened."""
    return "volume" if paths and not is_image_file(paths[0]) and is_medical(paths[0]) else "image"


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or zarr_around(path) is not None


def is_litter(name: str) -> bool:
    """What systems and programs leave beside files, such as `.DS_Store`, `Thumbs.db` and `a.tif.ovr`."""
    name = name.lower()
    return name.startswith((".", "~$")) or name in _LITTER or name.endswith(_SIDECARS)


def list_files(root: Path) -> list[Path]:
    """Every file under `root`, sorted, without what systems and Maskwright's own runs leave behind."""
    with notes.collecting(root):
        return list_data(root)


def list_data(root: Path) -> list[Path]:
    """The same, with a note of what is left out."""
    if not root.is_dir():
        cause = (
            "is a file. Pass the folder that contains the images and labels, or a spec."
            if root.exists()
            else "does not exist."
        )
        raise FileError(root, cause)
    if is_zarr(root):
        raise FileError(root, "is one image. Pass the folder that contains it.")
    try:
        found = _walk(root, each_folder_once=False)
    except _Tangled:
        found = _walk(root, each_folder_once=True)
        notes.assume("Links between folders lead in circles, so each folder is read once, by its shortest path.")
    notes.leave_out("file(s) or folder(s) of Maskwright's own", *filter(Path.exists, found.our_own))
    notes.leave_out("hidden or system file(s)", *found.litter)
    if found.litter:
        notes.assume(f"Skipped {count(len(found.litter), 'hidden or system file')}.")
    return sorted(found.files, key=str)


class _Found(NamedTuple):
    files: list[Path]
    litter: list[Path]
    our_own: set[Path]


class _Tangled(Exception):
    """Following every link would list the same files without end, or nearly so."""


def _walk(root: Path, *, each_folder_once: bool) -> _Found:
    """All real folders come before any link."""
    found = _Found([], [], set())
    visits: Counter[str] = Counter()
    pending: deque[tuple[Path, tuple[str, ...]]] = deque([(root, ())])
    while pending:
        folder, above = pending.popleft()
        real = os.path.realpath(folder)
        is_link_back_up = real in above and Path(above[-1]).is_relative_to(real)
        if is_link_back_up or (each_folder_once and visits[real]):
            continue
        visits[real] += 1
        if real in above or visits[real] > _MAX_LINKS_TO_A_FOLDER:
            raise _Tangled
        entries = _entries(folder, most=MAX_FILES - len(found.files))
        if entries is None or len(above) > MAX_DEPTH:
            raise FileError(
                root, f"contains over {MAX_FILES:,} files or {MAX_DEPTH} levels. Pass the data's own folder."
            )
        for entry in _sort_out(folder, entries, found, is_root=not above):
            add = pending.append if entry.is_symlink() else pending.appendleft
            add((folder / entry.name, (*above, real)))
    return found


def _sort_out(folder: Path, entries: list[_Entry], found: _Found, *, is_root: bool) -> list[_Entry]:
    """Add the files to `found`, and give the subfolders."""
    names = {entry.name for entry in entries}
    if DERIVED in names and not is_root:
        found.our_own.add(folder)
        return []
    found.our_own.update(_files_of_run(folder, names))
    subfolders = []
    for entry in entries:
        path = folder / entry.name
        if found.our_own and path in found.our_own:
            continue
        if is_litter(entry.name):
            found.litter.append(path)
        elif os.path.isdir(path) if entry.is_symlink() else entry.is_dir():  # The entry raises for a link to itself.
            if is_zarr(path):
                from maskwright.io.ome_zarr import label_groups

                found.files.extend([path, *label_groups(path)])
            else:
                subfolders.append(entry)
        elif _holds_a_spec(path, entry):
            found.our_own.add(path)
        elif entry.is_symlink() or entry.is_file():
            found.files.append(path)
    return sorted(subfolders, key=lambda entry: entry.name)


def _entries(folder: Path, most: int) -> list[_Entry] | None:
    """None if there are more."""
    try:
        with os.scandir(folder) as scan:
            entries = list(islice(scan, most + 1))
    except OSError as error:
        raise FileError(folder, f"cannot be listed ({error.strerror}). Check its permissions.") from None
    return entries if len(entries) <= most else None


def _files_of_run(folder: Path, names: set[str]) -> list[Path]:
    """What Maskwright wrote, if the folder holds a run. A run may lie among its user's images."""
    if "data.json" not in names or names.isdisjoint({"plan.json", ".lock"}) or not is_run_record(Run(folder).data):
        return []
    return Run(folder).contents()


def _holds_a_spec(path: Path, entry: _Entry) -> bool:
    """A spec that lies among its data is no class file of it."""
    if not is_spec(path) or not entry.is_file():
        return False
    with suppress(OSError):
        content = path.read_bytes().replace(b"\0", b"")  # The keys are ASCII, also in UTF-16.
        return all(re.search(rb"(?m)^\W{0,4}%b\W?:" % key, content) for key in (b"format", b"pairs", b"classes"))
    return False
