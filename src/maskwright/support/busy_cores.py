"""Sharing the CPU with other programs.

OpenMP's threads spin while they wait for each other. That is a tenth faster on an idle machine, and up to twenty times
slower on a busy one. GNU OpenMP reads its wait policy only as it loads, but it stops spinning while a process has more
of its threads than there are cores. So spare teams of threads, asleep, turn spinning off, and change no result.
"""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from maskwright.support.threads import compute_threads

_POLL_SECONDS = 0.5
_BUSY, _CALM = 0.3, 0.1
"""The fractions of the time spent waiting for a core, above which spinning stops, and below which it starts again."""
_PARALLEL_SIZE = 1 << 17
"""torch gives a tensor of this size to a team."""


def seconds_waited(thread: int | None = None) -> float:
    """How long a thread, or else this one, has been ready to run without a core. 0 where the system does not say."""
    try:
        return (
            int(Path(f"/proc/self/task/{thread or threading.get_native_id()}/schedstat").read_text().split()[1]) / 1e9
        )
    except OSError:
        return 0.0


@contextmanager
def yielding_busy_cores() -> Iterator[None]:
    """Inside the block, OpenMP does not spin for as long as this thread has to queue for a core."""
    thread, workers, is_over = threading.get_native_id(), compute_threads() - 1, threading.Event()

    def waiting() -> float:
        before = seconds_waited(thread)
        return 0 if is_over.wait(_POLL_SECONDS) else (seconds_waited(thread) - before) / _POLL_SECONDS

    def watch() -> None:
        while not is_over.is_set():
            if waiting() > _BUSY:
                is_calm, teams = threading.Event(), len(os.sched_getaffinity(0)) // workers
                with ThreadPoolExecutor(teams) as holders, ExitStack() as stack:
                    stack.callback(is_calm.set)
                    for _ in range(teams):
                        holders.submit(_hold_a_team, is_calm)
                    while waiting() > _CALM:
                        pass

    with ThreadPoolExecutor(1) as watcher:
        if workers and "torch" in sys.modules:
            watcher.submit(watch)
        try:
            yield
        finally:
            is_over.set()


def _hold_a_team(until: threading.Event) -> None:
    """A thread's team lasts as long as the thread."""
    sys.modules["torch"].zeros(_PARALLEL_SIZE).add_(1)
    until.wait()
