"""The same work on many files at once."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from maskwright.errors import FileError
from maskwright.support.console import progress

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8
_QUEUED_PER_THREAD = 4
"""Bounds the results that wait in memory."""


def in_threads(label: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R | FileError]:
    """`work` on each item, in order and with a progress bar. A FileError is given in place of the result."""

    def guarded(item: T) -> R | FileError:
        try:
            return work(item)
        except FileError as error:
            return error.with_traceback(None)

    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    pending: deque[Future[R | FileError]] = deque()
    with ThreadPoolExecutor(threads) as pool, progress(label, len(items)) as advance:
        for item in items:
            pending.append(pool.submit(guarded, item))
            if len(pending) == _QUEUED_PER_THREAD * threads:
                yield pending.popleft().result()
                advance()
        while pending:
            yield pending.popleft().result()
            advance()
