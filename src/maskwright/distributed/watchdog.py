"""Noticing that another process has failed or gone, where no launcher of ours watches them all."""

import os
import sys
import threading
import time
import uuid
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.support.console import print_line, printable

PEER_GONE = (
    "Another process has stopped or cannot be reached; its own output has the cause. `maskwright resume` goes on."
)

# All times are in seconds.
_HEARTBEAT_INTERVAL = 0.5
_GUARD_INTERVAL = 1.0
_LONGEST_SILENCE = 40.0
"""After this long without a heartbeat, a process counts as gone."""
_GRACE_AFTER_FAILURE = 5.0
"""Once a cause is known, how long the main thread gets to end by itself."""
_WAIT_FOR_CAUSE = 1.5
_WAIT_FOR_LISTENER = 2.0
_MOST_CAUSE_CHARACTERS = 2000
_CAUSE_KEY = "cause"


def abort(cause: str) -> None:
    """End this process from any thread, even while its main thread waits in a collective."""
    print_line(f"maskwright: {printable(cause)}", sys.stderr)
    os._exit(1)


class Watchdog:
    """Heartbeats through torchrun's store. A process that is busy, or waits on a GPU, would not notice a lost host.

    The processes form a ring, and each listens to the next. Listening can block on a lost store, so a second thread
    keeps the time.
    """

    def __init__(self) -> None:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        client = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=_LONGEST_SILENCE))
        prefix = kit.on_first(lambda: uuid.uuid4().hex)
        self._store = dist.PrefixStore(prefix, client)
        self._rank = kit.rank()
        self._next_rank = (kit.rank() + 1) % kit.world_size()
        self._last_heard = time.monotonic()
        self._cause = ""
        self._stopped = threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._guard, daemon=True).start()

    def _listen(self) -> None:
        earlier_beats = 0
        with suppress(RuntimeError):  # The store's host is gone, and the silence will tell.
            while not self._cause:
                self._store.add(f"beat-{self._rank}", 1)
                beats = self._store.add(f"beat-{self._next_rank}", 0)
                if beats != earlier_beats:
                    self._last_heard = time.monotonic()
                earlier_beats = beats
                if self._store.check([_CAUSE_KEY]):
                    self._cause = self._store.get(_CAUSE_KEY).decode()
                if self._stopped.wait(_HEARTBEAT_INTERVAL):
                    return

    def _guard(self) -> None:
        last_checked = time.monotonic()
        while not self._stopped.wait(_GUARD_INTERVAL):
            now = time.monotonic()
            was_suspended = now - last_checked > _LONGEST_SILENCE / 2
            if was_suspended:  # So were the others, whose silence then means nothing.
                self._last_heard = now
            last_checked = now
            patience = _GRACE_AFTER_FAILURE if self._cause else _LONGEST_SILENCE
            if now - self._last_heard > patience:
                abort(self._cause or PEER_GONE)

    def report(self, error: Exception) -> None:
        """Tell the others why this process fails, unless another has failed before it."""
        text = str(error) if isinstance(error, MaskwrightError) else repr(error)
        cause = printable(f"Process {self._rank} failed first: {text[:_MOST_CAUSE_CHARACTERS]}")
        with suppress(RuntimeError):
            self._store.compare_set(_CAUSE_KEY, "", cause)

    def first_cause(self) -> str:
        self._listener.join(_WAIT_FOR_CAUSE)
        return self._cause or PEER_GONE

    def stop(self) -> None:
        self._stopped.set()
        self._listener.join(_WAIT_FOR_LISTENER)
