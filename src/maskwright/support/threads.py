"""Work on threads: prefetching an iterator, handing items to a consumer, and mapping over many files."""

import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from maskwright.errors import FileError
from maskwright.support.console import progress

T = TypeVar("T")
_END = object()
_POLL_SECONDS = 0.005
R = TypeVar("R")
MAX_WORKERS = 8
_QUEUED_PER_THREAD = 4
"""Bounds the results that wait in memory."""
_ITEMS_FOR_EACH_IN_A_BATCH = 256
_MAX_BATCH = 16
"""Many files are small as a rule, and handing each to a worker would take about as long as its work."""


def usable_cores() -> int:
    import psutil

    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        return min(cores, len(os.sched_getaffinity(0)))
    return cores


def compute_threads() -> int:
    """How many threads a network may use: as many as torch does, or would if it were imported."""
    if "torch" in sys.modules:
        return sys.modules["torch"].get_num_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else usable_cores()


def describe_cpu() -> str:
    threads = compute_threads()
    return "one CPU core" if threads == 1 else f"{threads} CPU cores"


def prefetch(items: Iterable[T]) -> Generator[T, None, None]:
    """The same items and errors, made one in advance. Closing the result waits for the item being made."""
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(1)
    closed = threading.Event()

    def produce() -> None:
        source = iter(items)
        try:
            for item in source:
                ready.put((item, None))
                if closed.is_set():
                    return
            ready.put((_END, None))
        except BaseException as error:
            ready.put((_END, error))
        finally:
            if hasattr(source, "close"):
                source.close()

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        while True:
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            yield item
    finally:
        closed.set()
        while thread.is_alive():  # It may be waiting for room in the queue.
            with suppress(queue.Empty):
                ready.get_nowait()
            thread.join(_POLL_SECONDS)


class _BrokenOff(BaseException):
    """The items will not come to their end, so nothing that is half done may be kept."""


def hand_over(items: Iterable[T], consume: Callable[[Iterator[T]], None], most: int = 1) -> None:
    """`consume(items)` on another thread, while this one makes the items up to `most` in advance.

    A model belongs on the caller's thread. On another it gets a second team of OpenMP threads, and with more of those
    than cores they sleep between operations, which slows a small model by a third.
    """
    ready: queue.Queue[Any] = queue.Queue(most)
    failures: list[BaseException] = []

    def received() -> Iterator[T]:
        while (item := ready.get()) is not _END:
            if item is _BrokenOff:
                raise _BrokenOff
            yield item

    def run() -> None:
        try:
            consume(received())
        except BaseException as error:
            failures.append(error)

    def send(item: object) -> bool:
        while thread.is_alive():
            with suppress(queue.Full):
                ready.put(item, timeout=_POLL_SECONDS)
                return True
        return False

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    last: object = _BrokenOff
    try:
        for item in items:
            if not send(item):
                break
        last = _END
    finally:
        send(last)
        thread.join()
    if failures:
        raise failures[0]


def guarded(work: Callable[[T], R], item: T) -> R | FileError:
    try:
        return work(item)
    except FileError as error:
        return error.with_traceback(None)


def in_batches(items: Sequence[T]) -> list[Sequence[T]]:
    size = min(1 + len(items) // _ITEMS_FOR_EACH_IN_A_BATCH, _MAX_BATCH)
    return [items[start : start + size] for start in range(0, len(items), size)]


def in_threads(
    label: str, work: Callable[[T], R], items: Sequence[T], most: int = MAX_WORKERS
) -> Iterator[R | FileError]:
    """`work` on each item, in order and with a progress bar. A FileError is given in place of the result."""
    threads, batches = min(os.cpu_count() or 1, MAX_WORKERS, most), in_batches(items)
    pending: deque[Future[list[R | FileError]]] = deque()
    with ThreadPoolExecutor(threads) as pool, progress(label, len(items)) as advance:
        for number, batch in enumerate(batches, 1):
            pending.append(pool.submit(list, (guarded(work, item) for item in batch)))
            while pending and (number == len(batches) or len(pending) == _QUEUED_PER_THREAD * threads):
                results = pending.popleft().result()
                yield from results
                advance(by=len(results))


def raising(results: Iterable[R | FileError]) -> Iterator[R]:
    """Those of `in_threads`, for work that cannot go on without any one."""
    for result in results:
        if isinstance(result, FileError):
            raise result
        yield result
