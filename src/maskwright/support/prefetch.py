"""Running an iterator on a thread of its own, so that reading, computing and writing overlap."""

import queue
import threading
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()


def prefetch(items: Iterable[T], most: int = 1) -> Generator[T, None, None]:
    """The same items and errors, made up to `most` in advance. Closing the result waits for the item being made."""
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(most)
    closed = threading.Event()

    def make() -> None:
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
            getattr(source, "close", lambda: None)()

    thread = threading.Thread(target=make, daemon=True)
    thread.start()
    try:
        while (taken := ready.get())[0] is not _END:
            yield taken[0]
        if taken[1] is not None:
            raise taken[1]
    finally:
        closed.set()
        while thread.is_alive():
            with suppress(queue.Empty):
                ready.get_nowait()
            thread.join(0.005)
