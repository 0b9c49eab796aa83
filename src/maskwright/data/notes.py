"""What a reading assumed, found wrong and left out, collected as `warnings.catch_warnings` collects warnings.

A collection belongs to the thread that opened it, so two readings never mix. Work on other threads returns its results
and FileErrors, and the reading's own thread notes them in the order of the files. A note outside a collection raises.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from maskwright.errors import FileError
from maskwright.schema.catalog import DataError, LeftOut, Problem
from maskwright.schema.sample import Sample


@dataclass
class Notes:
    root: Path
    """Files are named from this folder."""
    is_stored: bool = False
    """Whether the data is a stored run's own."""
    assumptions: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)
    """Why each file is neither an image nor a label of a sample."""
    consulted: set[Path] = field(default_factory=set)
    """The other files that were used, such as lists of classes and the parts of a shapefile."""


_current: ContextVar[Notes] = ContextVar("notes")
current = _current.get


@contextmanager
def collecting(folder: Path | None = None, *, is_stored: bool = False) -> Iterator[Notes]:
    """Collect the block's notes, apart from any collection around it. The root is `folder`, or else that one's."""
    token = _current.set(Notes(folder, is_stored) if folder else Notes(root(), current().is_stored))
    try:
        yield current()
    finally:
        _current.reset(token)


def adopt(other: Notes) -> None:
    """Take over all of another collection."""
    assume(*other.assumptions)
    current().problems += other.problems
    for path, reason in other.left_out.items():
        leave_out(reason, path)
    consult(*other.consulted)


def root() -> Path:
    return current().root


def name(path: Path, folder: Path | None = None) -> str:
    """The path from the root, or from `folder`, with forward slashes. A file outside keeps its whole path."""
    folder = folder or root()
    text, start = str(path), f"{folder}{os.sep}"
    if text.startswith(start):
        return text[len(start) :].replace(os.sep, "/")
    if path == folder:  # A DICOM series.
        return path.name
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


def assume(*texts: str) -> None:
    for text in texts:
        if text not in current().assumptions:
            current().assumptions.append(text)


def warn(kind: str, message: str, *paths: Path) -> None:
    current().problems.append(Problem("warning", kind, tuple(map(name, paths)), message))


def stop_new_runs(kind: str, message: str, *paths: Path) -> None:
    """Raise, but only warn of a stored run's own data, which must stay readable."""
    if not current().is_stored:
        raise stop(kind, message, *paths)
    warn(kind, message, *paths)


def error(kind: str, message: str, *paths: Path) -> None:
    current().problems.append(Problem("error", kind, tuple(map(name, paths)), message))


def unreadable(fault: FileError) -> None:
    error("unreadable", f"This file {fault.cause}", Path(str(fault.path)))


def stop(kind: str, message: str, *paths: Path) -> DataError:
    """The error for a fault that leaving files out cannot fix."""
    error(kind, message, *paths)
    return DataError(f"Cannot read {root()}:", tuple(current().problems))


def leave_out(reason: str, *paths: Path) -> None:
    """`reason` completes "3 files left out:", as "preview(s)" does."""
    for path in paths:
        current().left_out.setdefault(path, reason)


def consult(*paths: Path) -> None:
    current().consulted.update(paths)


def not_left_out(paths: Iterable[Path]) -> list[Path]:
    left_out = current().left_out
    return [path for path in paths if path not in left_out]


def unused(samples: Iterable[Sample]) -> tuple[LeftOut, ...]:
    """The files that are left out, and that none of the samples uses."""
    used = {path for sample in samples for path in sample.sources.files}
    by_reason = defaultdict(list)
    for path, reason in current().left_out.items():
        if path not in used:
            by_reason[reason].append(name(path))
    return tuple(
        LeftOut(reason.replace("(s)", "" if len(names) == 1 else "s"), tuple(sorted(names)))
        for reason, names in by_reason.items()
    )
