"""File names that `pathlib` or a library gets wrong."""

import glob
import hashlib
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath

_SUFFIX = re.compile(r"(?<=.)\.(nii\.gz|[^\W\d_]\w{0,11})$", re.IGNORECASE)


def suffix_of(path: PurePath) -> str:
    """`.nii.gz` is one suffix, and the end of a DICOM name such as `1.2.840.7` is none."""
    match = _SUFFIX.search(path.name)
    return match.group() if match else ""


def stem_of(path: PurePath) -> str:
    return path.name.removesuffix(suffix_of(path))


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
