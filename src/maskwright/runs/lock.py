"""One writer for each folder. The system frees the lock when its process ends, however it ends."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright.errors import FileError
from maskwright.support.console import say
from maskwright.support.files import PARTIAL, remove

_PATIENCE = 3.0
"""A job that was just killed can take a moment to go."""
_held: dict[str, object] = {}
"""The system's locks do not keep a process from itself."""


def _try_lock(descriptor: int, folder: Path) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike `flock`, this works over NFS, and forked loader workers do not inherit it.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        say(f"  warning: {folder} cannot be locked ({error.strerror}). Make sure that no other command writes it.")
    return True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and hold it. What a killed writer left half-written in it is removed."""
    busy = FileError(folder, "is in use by another command. Wait for that to end, or choose another --out.")
    key, mine = os.path.realpath(folder), object()
    if _held.setdefault(key, mine) is not mine:
        raise busy
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("ab") as stream:
            deadline = time.monotonic() + _PATIENCE
            while not _try_lock(stream.fileno(), folder):
                if time.monotonic() > deadline:
                    raise busy
                time.sleep(0.1)
            for leftover in folder.glob(f"{PARTIAL}*"):
                remove(leftover)
            yield
    finally:
        del _held[key]
