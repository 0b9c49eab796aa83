"""Which files in a folder `predict` wrote, and from what."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright.errors import FileError
from maskwright.files import atomic, digest

_LEDGER = ".maskwright-masks"


class Ledger:
    """Which files in a folder are our own, unchanged. Anything else there may be someone's labels."""

    def __init__(self, folder: Path, writer: int = 0) -> None:
        self._folder = folder.resolve()
        self._own = f"{_LEDGER}-{writer}.jsonl"  # On a network disk, two processes cannot append to one file.
        self._entries: dict[Path, set[tuple[str, str]]] = {}
        for path in folder.glob(f"{_LEDGER}-*.jsonl") if folder.is_dir() else ():
            for line in path.read_bytes().splitlines():
                try:
                    name, origin, content = json.loads(line)
                    self._entries.setdefault(self._folder / name, set()).add((origin, content))
                except (ValueError, TypeError):  # A line that a kill cut short.
                    continue

    def lists(self, path: Path) -> bool:
        return bool(self._entries) and path.resolve() in self._entries

    def is_current(self, target: Path, origin: str) -> bool:
        """Whether `target` was made from this model and image. Raises if it is a file that must not be replaced."""
        if not target.exists():
            return False
        entries, now = self._entries.get(target.resolve(), set()), digest(target)
        if all(content != now for _, content in entries):
            cause = "was changed after `predict` wrote it" if entries else "exists and is not from `predict`"
            raise FileError(target, f"{cause}. Choose another --out, or pass --overwrite.")
        return (origin, now) in entries

    @contextmanager
    def writing(self, target: Path, origin: str) -> Iterator[Path]:
        """Yield a temporary path. It is listed before it becomes `target`, so no kill leaves a file that is not."""
        with atomic(target, durable=False) as temporary:
            yield temporary
            name = Path(os.path.relpath(target.parent.resolve() / target.name, self._folder)).as_posix()
            with (self._folder / self._own).open("a", encoding="utf-8") as stream:
                stream.write("\n" + json.dumps([name, origin, digest(temporary)]))
