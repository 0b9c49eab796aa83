"""File names, atomic writes, and the JSON, CSV and XML files that are written."""

import csv
import errno
import glob
import hashlib
import itertools
import json
import os
import re
import shutil
import socket
import tempfile
import threading
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path, PurePath
from typing import Any
from xml.etree import ElementTree

import numpy as np

from maskwright.errors import FileError, NewerFormat

_SUFFIX = re.compile(r"(?<=.)\.(nii\.gz|ome\.zarr|[^\W\d_]\w{0,11})$", re.IGNORECASE)
PathLike = str | os.PathLike[str]
_PARTIAL = ".partial-"
DERIVED = ".maskwright-derived"
"""Marks a folder of images that Maskwright made from others, which are neither images nor labels."""
PATH_FAULTS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)
"""These concern one file, and the next may be sound."""
_PARSING = threading.Lock()
_HOST = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
_WRITER = re.compile(re.escape(_PARTIAL) + r"(?P<host>[0-9a-f]{8})-(?P<process>\d{1,9})-[0-9a-f]{12}(\.|$)")
_WRITE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
NAMES_KEPT = 1 << 17
"""Each rule goes over all of a folder's names in turn, so a cache helps only if it holds them all."""
_CHUNK_BYTES = 1 << 16
_SAMPLED_PIECES = 256
_ABANDONED_SECONDS = 3600
"""A process on another host cannot be asked, but it does not leave a file untouched for so long."""
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def suffix_of(path: PurePath) -> str:
    """`.nii.gz` is one suffix, and the end of a DICOM name such as `1.2.840.7` is none."""
    return _stem_and_suffix(path.name)[1]


def stem_of(path: PurePath) -> str:
    return _stem_and_suffix(path.name)[0]


@lru_cache(NAMES_KEPT)
def _stem_and_suffix(name: str) -> tuple[str, str]:
    match = _SUFFIX.search(name)
    return (name[: match.start()], match.group()) if match else (name, "")


def with_suffix(path: Path, suffix: str) -> Path:
    return path.with_name(stem_of(path) + suffix)


def relative_path(path: Path, start: Path) -> str:
    """The way from the folder `start`, with slashes. On Windows none leads to another drive, so that is absolute."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:
        return Path(os.path.abspath(path)).as_posix()


def below_common_folder(paths: Sequence[PurePath]) -> list[Path]:
    """Absolute paths, less the folders that all share. Where drives differ, each is a folder such as `D`."""
    shared = len(os.path.commonprefix([path.parent.parts for path in paths]))
    return [
        Path(*(part.strip(":\\/") if part == path.anchor else part for part in path.parts[shared:])) for path in paths
    ]


def reachable(path: Path) -> Path:
    """The absolute path or, if that is not Unicode, as GDAL and TensorBoard need, a link that is.

    The files that share its stem can be reached beside the link.
    """
    path = path.absolute()
    if _is_unicode(str(path)):
        return path
    place = Path(_links().name, hashlib.sha256(os.fsencode(path)).hexdigest()[:32])
    if _is_unicode(path.name):
        _link(place, path.parent)
        return place / path.name
    place.mkdir(exist_ok=True)
    for sibling in path.parent.glob(glob.escape(path.stem) + "*"):
        _link(place / _escaped(sibling.name), sibling)
    return place / _escaped(path.name)


def _is_unicode(text: str) -> bool:
    return _escaped(text) == text


def _escaped(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def _link(link: Path, target: Path) -> None:
    with suppress(FileExistsError):
        link.symlink_to(target)


@cache
def _links() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="maskwright-")


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is removed if it does not.

    The block may make a file there, or a folder when `path` does not exist yet.
    With `durable`, the content reaches the disk before it gets its name.
    """
    with naming_writes(path), temporary_beside(path) as temporary:
        yield temporary
        if durable:
            _flush_to_disk(temporary)
        os.replace(temporary, path)


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A free name with the same suffix. What is made there goes after the block, or else with `remove_leftovers`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{_PARTIAL}{_HOST}-{os.getpid()}-{uuid.uuid4().hex[:12]}{suffix_of(path)}")
    try:
        yield temporary
    finally:
        remove(temporary)


@contextmanager
def naming_writes(path: PathLike) -> Iterator[None]:
    """The error of a full disk names no file, or a temporary one. It gets this path."""
    try:
        yield
    except OSError as error:
        if error.errno in _WRITE_FAULTS and (not error.filename or _PARTIAL in str(error.filename)):
            error.filename = os.fspath(path)
        raise


def remove_leftovers(folder: Path) -> None:
    """What `atomic` was writing there for processes that were killed, and nothing of a user's with a like name."""
    with suppress(OSError):
        for path in folder.glob(f"{_PARTIAL}*"):
            writer = _WRITER.match(path.name)
            if writer and _is_abandoned(path, writer):
                remove(path)


def _is_abandoned(partial: Path, writer: re.Match[str]) -> bool:
    import psutil

    if writer["host"] != _HOST:
        return time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS
    try:
        return psutil.Process(int(writer["process"])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _flush_to_disk(path: Path) -> None:
    """A file, or the files of a folder."""
    files = list(path.iterdir()) if path.is_dir() else [path]
    for file in files:
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def unopened(path: Path, error: OSError) -> FileError:
    if os.path.islink(path) and not os.path.exists(path):
        return FileError(path, f"is a link to {os.readlink(path)}, which leads to no file. Fix or remove the link.")
    return FileError(path, f"cannot be opened ({error.strerror}). Check the path and its permissions.")


def unused_name(stem: PathLike, suffix: str = "") -> str:
    """`STEM`, or else the first of `STEM-2`, `STEM-3` and so on that nothing has."""
    names = (f"{stem}-{number}{suffix}" if number > 1 else f"{stem}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def check_new_file(out: Path, *, overwrite: bool) -> None:
    """For a command whose --out names one file."""
    if out.is_dir() or (out.exists() and not overwrite):
        raise FileError(out, "exists. Give --out a new file, or pass --overwrite.")
    remove_leftovers(out.parent)


def mark_derived(folder: Path) -> None:
    """Make the folder, and hide it from whatever looks for images and labels."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / DERIVED).touch()


def digest(*paths: Path) -> str:
    """A hash of the files' content."""
    total = hashlib.sha256()
    for path in paths:
        of_file = hashlib.sha256()  # `file_digest` clears a buffer that takes longer than a small file does.
        with open(path, "rb", buffering=0) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                of_file.update(chunk)
        total.update(of_file.digest())
    return total.hexdigest()[:32]


def sampled_digest(paths: Sequence[Path]) -> str:
    """A hash of the files' sizes, and of pieces from all over them."""
    sizes = np.array([os.path.getsize(path) for path in paths], np.int64)
    total, ends = hashlib.sha256(sizes.tobytes()), sizes.cumsum()
    if ends[-1] <= _SAMPLED_PIECES * _CHUNK_BYTES:
        return digest(*paths)
    for place in np.linspace(0, ends[-1] - _CHUNK_BYTES, _SAMPLED_PIECES).astype(np.int64):
        index = int(ends.searchsorted(place, side="right"))
        with open(paths[index], "rb") as stream:
            stream.seek(place - ends[index] + sizes[index])
            total.update(stream.read(_CHUNK_BYTES))
    return total.hexdigest()[:32]


def map_array(path: Path) -> np.ndarray:
    """A `.npy` file, read-only. NumPy parses its header with `ast`, which two threads at once break in Python 3.11."""
    with _PARSING:
        return np.load(path, mmap_mode="r", allow_pickle=False)


def write_json(path: Path, content: Mapping[str, Any], *, version: int) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps({"format": version, **content}, indent=1, allow_nan=False) + "\n", "utf-8")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with (
        atomic(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        csv.writer(stream).writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    """Text that a spreadsheet would run as a formula, such as `=1+1`, gets an apostrophe before it."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def read_json(path: Path, *, version: int) -> dict[str, Any]:
    """Read a file of `write_json`, refusing a format newer than `version`. The result has its "format"."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror}). Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"is not valid JSON ({error}). Fix it, or restore it from a copy.") from None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise FileError(path, 'has no "format" number, so Maskwright did not write it. Check the path.')
    check_version(path, content["format"], version)
    return content


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise NewerFormat(path, f"has format {found}, and this Maskwright reads up to {known}. Upgrade Maskwright.")


def write_xml(path: Path, root: ElementTree.Element) -> None:
    """A character that XML cannot hold becomes a space."""
    ElementTree.indent(root)
    path.write_text(_NOT_IN_XML.sub(" ", ElementTree.tostring(root, "unicode")), "utf-8")
