"""Which files in a folder `predict` wrote, and from what."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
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


class Ledger:
    """Which files in a folder are our own, unchanged. Anything else there may be someone's labels."""

    def __init__(self, folder: Path, writer: int = 0) -> None:
        self._folder = folder.resolve()
        self._own = f"{_LEDGER}-{writer}.jsonl"  # On a network disk, two processes cannot append to one file.
        self._entries: dict[Path, list[tuple[Origin, str]]] = {}
        for path in folder.glob(f"{_LEDGER}-*.jsonl") if folder.is_dir() else ():
            for line in path.read_bytes().splitlines():
                try:
                    entry = json.loads(line)
                    check_version(path, entry["format"], _FORMAT)
                    made = Origin(*entry["origin"]), entry["digest"]
                    self._entries.setdefault(self._folder / entry["name"], []).append(made)
                except (ValueError, TypeError, KeyError):  # A line that a kill cut short.
                    continue

    def lists(self, path: Path) -> bool:
        return bool(self._entries) and path.resolve() in self._entries

    def origins(self, target: Path) -> list[Origin]:
        """Nothing, unless `target` is there as we wrote it."""
        if not self.lists(target) or not target.is_file():
            return []
        now = digest(target)
        return [origin for origin, content in self._entries[target.resolve()] if content == now]

    def is_current(self, target: Path, origin: Origin) -> bool:
        """Whether `target` was made from this model and image. Raises if it is a file that must not be replaced."""
        if not target.exists():
            return False
        if not (origins := self.origins(target)):
            cause = "was changed after `predict` wrote it" if self.lists(target) else "exists and is not from `predict`"
        elif not any(own.image == origin.image or own.path == origin.path for own in origins):
            cause = f"belongs to another image, {origins[-1].path}"
        else:
            return any(own[:2] == origin[:2] for own in origins)
        raise FileError(target, f"{cause}. Choose another --out, or pass --overwrite.")

    @contextmanager
    def writing(self, target: Path, origin: Origin) -> Iterator[Path]:
        """Yield a temporary path. It is listed before it becomes `target`, so no kill leaves a file that is not."""
        with atomic_raster(target) as temporary:
            yield temporary
            name = Path(os.path.relpath(target.parent.resolve() / target.name, self._folder)).as_posix()
            with (self._folder / self._own).open("a", encoding="utf-8") as stream:
                entry = {"format": _FORMAT, "name": name, "origin": origin, "digest": digest(temporary)}
                stream.write("\n" + json.dumps(entry))
