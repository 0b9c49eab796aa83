"""Mapping over many small files in forked processes, where threads would mostly wait for Python's lock."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

import cv2

from maskwright.errors import FileError
from maskwright.support.console import progress
from maskwright.support.threads import MAX_WORKERS, guarded, in_batches, in_threads, usable_cores

T = TypeVar("T")
R = TypeVar("R")
_MIN_ITEMS = 128


def in_forks(label: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R | FileError]:
    """As `in_threads`, which it is for few items, and where a fork is not safe. Only what `work` returns comes back.

    Whatever a process fails to deliver is done here, so that an error is raised as it would be without processes.
    """
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    number = min(usable_cores(), MAX_WORKERS) if can_fork and len(items) >= _MIN_ITEMS else 1
    if number == 1:
        yield from in_threads(label, work, items)
        return

    def work_on(batch: Sequence[T]) -> list[R | FileError]:
        return [guarded(work, item) for item in batch]

    batches = in_batches(items)
    with ExitStack() as stack:
        pipes: list[Connection] = []
        with suppress(OSError):  # The system refuses a further process.
            for first in range(number):
                pipes.append(stack.enter_context(_forked(map(work_on, batches[first::number]), pipes)))
        advance = stack.enter_context(progress(label, len(items)))  # A bar has a thread, so it starts last.
        for index, batch in enumerate(batches):
            try:
                results = pipes[index % number].recv()
            except (EOFError, OSError, IndexError):
                results = None
            yield from results or work_on(batch)
            advance(by=len(batch))


@contextmanager
def _forked(results: Iterable[object], others: Sequence[Connection]) -> Iterator[Connection]:
    """A process that makes and sends them. It closes the `others`, so that each process ends when this one has gone."""
    reader, writer = Pipe(duplex=False)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of the libraries' idle threads.
        process = os.fork()
    if not process:
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            cv2.setNumThreads(0)  # Its threads are not forked.
            for pipe in (reader, *others):
                pipe.close()
            for result in results:
                writer.send(result)
        finally:
            os._exit(0)
    writer.close()
    try:
        yield reader
    finally:
        reader.close()
        with suppress(ChildProcessError):  # A program that ignores SIGCHLD has nothing to wait for.
            if not os.waitpid(process, os.WNOHANG)[0]:
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)
