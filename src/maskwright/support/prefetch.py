"""Running an iterator on a thread of its own, so that reading, computing and writing overlap."""

import queue
import threading
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()
_POLL_SECONDS = 0.005


def prefetch(items: Iterable[T], most: int = 1) -> Generator[T, None, None]:
    """The same items and errors, made up to `most` in advance. Closing the result waits for the item being made."""
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(most)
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
