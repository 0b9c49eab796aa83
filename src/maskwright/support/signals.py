"""Ctrl-C, SIGTERM and SIGUSR1: they end the work at once, or inside a stage of training after the next step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from maskwright.errors import Stopped

SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
SIGNAL_EXIT_BASE = 128
"""As in a shell, the exit code after a signal is this plus the signal's number."""


def stop_error(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Stopped(SIGNAL_EXIT_BASE + number)


@contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Install a signal handler for the block. Only the main thread can, so elsewhere this does nothing."""
    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            earlier_handlers[number] = signal.signal(number, lambda received, _: handler(received))
    try:
        yield
    finally:
        for number, earlier in earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def stop_now(number: int) -> None:
    raise stop_error(number)


class StopRequest:
    """A handler that only takes note. A second Ctrl-C does not wait."""

    number = 0

    def __call__(self, number: int) -> None:
        # Among several processes one Ctrl-C arrives twice: from the terminal and from the launcher.
        if number == self.number == signal.SIGINT and os.environ.get("WORLD_SIZE", "1") == "1":
            stop_now(number)
        self.number = number


def ignore_signals() -> None:
    """Ignore the signals in a loader process, which must outlast a signal to the whole job until the state is saved."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
