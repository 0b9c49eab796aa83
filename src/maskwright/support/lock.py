"""One writer for each folder. The system frees the lock when its process ends, however it ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from maskwright.errors import FileError
from maskwright.support.console import say
from maskwright.support.files import remove_leftovers

_PATIENCE = 3.0
"""Seconds. A job that was just killed can take a moment to go."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and hold it. What a killed writer left half-written in it is removed.

    A process that is forked meanwhile, such as a loader's worker, does not hold the lock.
    """
    folder.mkdir(parents=True, exist_ok=True)
    # A soft lock is a marker file, which would outlive a killed job.
    lock = FileLock(folder / ".maskwright-lock", timeout=_PATIENCE, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            raise FileError(
                folder, "is in use by another command. Wait for that to end, or choose another --out."
            ) from None
        except OSError as error:
            if error.filename is not None:  # The file cannot be opened, which is no lack of locks.
                raise
            say(f"  warning: {folder} cannot be locked ({error.strerror}). Make sure that no other command writes it.")
        remove_leftovers(folder)
        yield
