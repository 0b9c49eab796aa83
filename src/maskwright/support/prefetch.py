"""Running an iterator, or what consumes it, on a thread of its own, so that reading, computing and writing overlap."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()
_POLL_SECONDS = 0.005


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
