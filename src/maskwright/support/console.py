"""Lines and progress bars on standard error, from the first process only; and commands to paste into a shell."""

import functools
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ParamSpec, TextIO, TypeVar

from maskwright.support.processes import has_joined, rank

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class _Command:
    verbose: bool
    warnings: set[str] = field(default_factory=set)


_commands: list[_Command] = []
"""Those that are running, the outermost first."""
_listeners: list[Callable[[str], None]] = []
_SECONDS_BETWEEN_LINES = 10.0
"""Of progress, where there is no terminal for a bar."""
PROGRESS_SECONDS = "MASKWRIGHT_PROGRESS_SECONDS"
"""The environment variable with which the painting page asks its commands for more lines."""
_PROGRESS_LINE = re.compile(r"^(\w[\w ]*) (\d+)/(\d+), ", re.MULTILINE)


def is_first() -> bool:
    """Also before the processes have joined, and after they have parted."""
    return rank() == 0 if has_joined() else os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Escape control characters and undecodable bytes, so that a file name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def print_line(text: str, stream: TextIO | None, end: str = "\n") -> None:
    """Print and flush. The work goes on when nobody reads any more, as after `| head` or a closed terminal."""
    if stream is None or stream.closed:
        return
    try:
        print(text, file=stream, end=end, flush=True)
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as nowhere:  # So that no later write fails, whoever makes it.
            os.dup2(nowhere.fileno(), stream.fileno())


def say(text: str, *, verbose: bool = False) -> None:
    """A `verbose` line is printed only under `--verbose`, and always reaches the run's log."""
    if not is_first() or _is_repeated_warning(text):
        return
    text = printable(text)
    if not verbose or any(command.verbose for command in _commands):
        print_line(text, sys.stderr)
    for listener in _listeners:
        listener(text)


def _is_repeated_warning(text: str) -> bool:
    if not _commands or not text.lstrip().startswith("warning: "):
        return False
    is_repeated = text in _commands[0].warnings
    _commands[0].warnings.add(text)
    return is_repeated


def as_command(function: Callable[P, T]) -> Callable[P, T]:
    """Act on the function's `verbose` option, if it has one, and say each warning only once in a call."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        _commands.append(_Command(bool(options.get("verbose"))))
        try:
            return function(*arguments, **options)
        finally:
            _commands.pop()

    return call


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The indented lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, numeric: bool = True) -> list[str]:
    """A column without a value is left out. With `numeric`, all but the first are flush right."""
    columns = [list(column) for column in zip(header, *rows, strict=True) if set(column[1:]) - {"", "-"}]
    if numeric:
        columns[1:] = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns[1:]]
    return aligned(list(zip(*columns, strict=True)))


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Hand every line that is said inside the block to `listener` too."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def duration(seconds: float) -> str:
    seconds = round(seconds)
    if seconds < 100:
        return f"{seconds} s"
    if seconds < 3600:
        return f"{seconds // 60} min {seconds % 60} s".removesuffix(" 0 s")
    return f"{seconds // 3600} h {seconds % 3600 // 60} min".removesuffix(" 0 min")


@contextmanager
def progress(label: str, total: int, *, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(note="", by=1, total=total)`. A terminal gets a bar with the time left; a log, a line every ten seconds."""
    if not is_first():
        yield lambda note="", by=1, total=total: None
    elif sys.stderr and sys.stderr.isatty():
        with _bar(label, total, done) as advance:
            yield advance
    else:
        yield _lines(label, total, done)


@contextmanager
def _bar(label: str, total: int, done: int) -> Iterator[Callable[..., None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = [
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
    ]
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(label, total=total, completed=done, note="")
        yield lambda note="", by=1, total=total: bar.update(task, advance=by, total=total, note=note)


def _lines(label: str, total: int, done: int) -> Callable[..., None]:
    started = shown = time.monotonic()
    position: float = done
    interval = float(os.environ.get(PROGRESS_SECONDS) or _SECONDS_BETWEEN_LINES)

    def advance(note: str = "", by: float = 1, total: int = total) -> None:
        nonlocal position, shown
        position += by
        now = time.monotonic()
        if now - shown >= interval and position > done:
            shown = now
            left = (now - started) / (position - done) * max(total - position, 0)
            line = f"{label} {min(int(position), total)}/{total}, {duration(left)} left  {note}"
            print_line(line.rstrip(), sys.stderr)

    return advance


def last_progress(log: str) -> tuple[str, float] | None:
    """The label and the fraction that is done, from the last line that `progress` has written into a log."""
    found = [(label, min(int(done) / max(int(total), 1), 1)) for label, done, total in _PROGRESS_LINE.findall(log)]
    return found[-1] if found else None


def command_line(*words: str | Path, **options: object) -> str:
    """`maskwright`, the words, and a flag for each option that is not None. Quoted for a POSIX shell."""
    flags = [word for name, value in options.items() for word in _flag(name.replace("_", "-"), value)]
    return shlex.join(["maskwright", *map(str, words), *flags])


def _flag(name: str, value: object) -> Iterator[str]:
    if value is None:
        return
    if isinstance(value, bool):
        yield f"--{name}" if value else f"--no-{name}"
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _flag(name, item)
    elif str(value).startswith("-"):  # Apart, it would be taken for a flag.
        yield f"--{name}={value}"
    else:
        yield from (f"--{name}", str(value))
