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


def in_threads(label: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R | FileError]:
    """`work` on each item, in order and with a progress bar. A FileError is given in place of the result."""

    def guarded(item: T) -> R | FileError:
        try:
            return work(item)
        except FileError as error:
            return error.with_traceback(None)

    threads = min(os.cpu_count() or 1, 8)
    pending: deque[Future[R | FileError]] = deque()
    with ThreadPoolExecutor(threads) as pool, progress(label, len(items)) as advance:
        for position in range(len(items)):
            while len(pending) < 4 * threads and position + len(pending) < len(items):
                pending.append(pool.submit(guarded, items[position + len(pending)]))
            yield pending.popleft().result()
            advance()
