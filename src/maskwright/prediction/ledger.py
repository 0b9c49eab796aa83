"""Which files in a folder `predict` wrote, and from what."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from maskwright.errors import FileError
from maskwright.rasters.writing import atomic_raster
from maskwright.support.files import check_version, digest

_LEDGER = ".maskwright-masks"
_FORMAT = 1


class Origin(NamedTuple):
    """What a file was made from."""

    model: str = ""
    image: str = ""
    """Differs whenever the image's content does."""
    path: str = ""

    def is_same_input(self, other: "Origin") -> bool:
        """An image stays the same input when it is moved, or when it is edited in place."""
        return self.image == other.image or self.path == other.path

    def gives_same_output(self, other: "Origin") -> bool:
        return self.model == other.model and self.image == other.image


class _Entry(NamedTuple):
    origin: Origin
    digest: str
    """Of the file as it was written."""


class Ledger:
    """Which files in a folder are our own, unchanged. Anything else there may be someone's labels."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self._folder = folder.resolve()
        # On a network disk, two processes cannot append to one file.
        self._file = self._folder / f"{_LEDGER}-{rank}.jsonl"
        self._entries: dict[Path, list[_Entry]] = {}
        if folder.is_dir():
            for path in folder.glob(f"{_LEDGER}-*.jsonl"):
                self._read(path)

    def _read(self, path: Path) -> None:
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError, KeyError):  # A line that a kill cut short.
                fields = json.loads(line)
                check_version(path, fields["format"], _FORMAT)
                entry = _Entry(Origin(*fields["origin"]), fields["digest"])
                self._entries.setdefault(self._folder / fields["name"], []).append(entry)

    def lists(self, path: Path) -> bool:
        return bool(self._entries) and path.resolve() in self._entries

    def origins(self, target: Path) -> list[Origin]:
        """Nothing, unless `target` is there as we wrote it."""
        if not self.lists(target) or not target.is_file():
            return []
        content = digest(target)
        return [entry.origin for entry in self._entries[target.resolve()] if entry.digest == content]

    def check_replaceable(self, target: Path, origin: Origin) -> list[Origin]:
        """Raise unless `target` is missing, or is our own unchanged file for this input. Return its origins."""
        if not target.exists():
            return []
        origins = self.origins(target)
        if any(origin.is_same_input(earlier) for earlier in origins):
            return origins
        if origins:
            cause = f"belongs to another image, {origins[-1].path}"
        elif self.lists(target):
            cause = "was changed after `predict` wrote it"
        else:
            cause = "exists and is not from `predict`"
        raise FileError(target, f"{cause}. Choose another --out, or pass --overwrite.")

    def is_current(self, target: Path, origin: Origin) -> bool:
        """Whether `target` was made from this model and image. Raises if it is a file that must not be replaced."""
        return any(origin.gives_same_output(earlier) for earlier in self.check_replaceable(target, origin))

    @contextmanager
    def writing(self, target: Path, origin: Origin) -> Iterator[Path]:
        """Yield a temporary path. It is listed before it becomes `target`, so no kill leaves a file that is not."""
        with atomic_raster(target) as temporary:
            yield temporary
            relative = os.path.relpath(target.parent.resolve() / target.name, self._folder)
            name = Path(relative).as_posix()
            fields = {"format": _FORMAT, "name": name, "origin": origin, "digest": digest(temporary)}
            with self._file.open("a", encoding="utf-8") as stream:
                stream.write("\n" + json.dumps(fields))
