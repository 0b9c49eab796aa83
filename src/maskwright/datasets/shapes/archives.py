"""The members of zips, within limits."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from maskwright.datasets.layout.listing import is_litter
from maskwright.errors import FileError

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)


def member_names(path: Path) -> list[PurePosixPath]:
    """Empty for a file that is no zip."""
    try:
        with zipfile.ZipFile(path) as archive:
            return list(_members(archive))
    except _DAMAGE:
        return []


def read_members(path: Path, suffixes: Collection[str], most_bytes: int) -> dict[PurePosixPath, bytes]:
    """The members with these suffixes. zipfile reads no more than the size that a member declares."""
    try:
        with zipfile.ZipFile(path) as archive:
            wanted = {name: member for name, member in _members(archive).items() if name.suffix.lower() in suffixes}
            if sum(member.file_size for member in wanted.values()) > most_bytes:
                raise FileError(path, f"unpacks to more than the limit of {most_bytes >> 20} MiB. Split it.")
            return {name: _read(archive, member) for name, member in wanted.items()}
    except _DAMAGE as error:
        raise FileError(path, f"cannot be unpacked ({error}). Copy or export it again.") from None


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as stream:
        return stream.read(member.file_size)


def _members(archive: zipfile.ZipFile) -> dict[PurePosixPath, zipfile.ZipInfo]:
    members = {PurePosixPath(member.filename): member for member in archive.infolist() if not member.is_dir()}
    return {name: member for name, member in members.items() if not any(map(is_litter, name.parts))}
