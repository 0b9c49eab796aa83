"""Errors that are meant for users."""

import re
from collections.abc import Iterable


class MaskwrightError(Exception):
    """The input or the call is wrong. The message names the file, the cause and the remedy."""


class FileError(MaskwrightError):
    """One file cannot be used, although others in its set may be."""

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class NewerFormat(FileError):
    """A later release has written the file."""


class TooLarge(FileError):
    """A file is past a stated limit, as it is stored, decoded or resampled."""


class ProcessFailed(RuntimeError):
    """One of the processes that work together has failed or is gone."""


class PeerLost(ProcessFailed):
    """This process is sound, but another has gone."""


class Stopped(SystemExit):
    """SIGTERM or SIGUSR1 ended the work. Left alone, it exits with 128 plus the signal's number."""


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items for a message, with a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def without_numbers(message: str) -> str:
    """What messages of one kind have in common."""
    return re.sub(r"\d[\d.]*", "", message)


def count(number: int, noun: str) -> str:
    """`1 image` or `2 images`."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")
