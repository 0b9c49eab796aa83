"""Joining the process group, and a watchdog, so that all processes end soon after one fails, and name its cause."""

import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from maskwright import kit
from maskwright.errors import MaskwrightError, PeerLost
from maskwright.support.console import print_line, printable
from maskwright.training.distributed.launcher import LAUNCHED, is_one_of_several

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
_MAX_CAUSE_CHARACTERS = 2000
_CAUSE_KEY = "cause"
_MESSAGE = re.compile("out of memory|can't allocate memory|STATUS_ALLOC_FAILED|ALLOCATION_FAILED")
"""The allocators of the CPU and of Apple's GPUs raise a plain RuntimeError, as do CUDA's driver, cuBLAS and cuDNN."""
_SECONDS_TO_JOIN = 300.0
_COLLECTIVE_TIMEOUT = timedelta(days=7)
"""In effect none: one process may have hours more to do than another."""
_LOST_CONNECTION = re.compile(r"Connection (closed|reset)|Broken pipe|gloo.*(Read|Write|[Tt]imed out)")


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
        cause = printable(f"Process {self._rank} failed first: {text[:_MAX_CAUSE_CHARACTERS]}")
        with suppress(RuntimeError):
            self._store.compare_set(_CAUSE_KEY, "", cause)

    def first_cause(self) -> str:
        self._listener.join(_WAIT_FOR_CAUSE)
        return self._cause or PEER_GONE

    def stop(self) -> None:
        self._stopped.set()
        self._listener.join(_WAIT_FOR_LISTENER)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_MESSAGE.search(str(error)))


@contextmanager
def join_process_group(device: str | torch.device) -> Iterator[torch.device]:
    """Yield this process's device. The block ends when all processes have come to its end."""
    is_callers_group = dist.is_available() and dist.is_initialized()
    has_launcher = LAUNCHED in os.environ
    if has_launcher and str(device).startswith("cuda:"):
        raise MaskwrightError("Processes cannot share a GPU. Use --device cuda, and choose with CUDA_VISIBLE_DEVICES.")
    with ExitStack() as stack:
        with _deadline_to_join():
            local_device = stack.enter_context(kit.process_group(device, timeout=_COLLECTIVE_TIMEOUT))
        watchdog = None
        if kit.world_size() > 1 and not is_callers_group and not has_launcher:
            watchdog = Watchdog()
            stack.callback(watchdog.stop)
        with _naming_causes(watchdog, local_device):
            yield local_device
            kit.gather(None)


@contextmanager
def _deadline_to_join() -> Iterator[None]:
    """Abort if the rendezvous takes too long. A host that fails before it has joined cannot be heard from at all."""
    alarm = threading.Timer(_SECONDS_TO_JOIN, abort, [PEER_GONE])
    if is_one_of_several():
        alarm.start()
    try:
        yield
    finally:
        alarm.cancel()


@contextmanager
def _naming_causes(watchdog: Watchdog | None, device: torch.device) -> Iterator[None]:
    """A lost connection becomes the other process's cause, and a failure here is told to the others."""
    try:
        yield
    except Exception as error:
        if _is_lost_connection(error):
            raise PeerLost(watchdog.first_cause() if watchdog else PEER_GONE) from None
        if watchdog:
            watchdog.report(error)
        if is_out_of_memory(error):
            raise MaskwrightError(
                f"Out of memory on {device}. Free some, or use a smaller --micro-batch, model.tile or --model. "
                "A run's checkpoints are intact."
            ) from None
        raise


def _is_lost_connection(error: Exception) -> bool:
    return kit.world_size() > 1 and isinstance(error, RuntimeError) and bool(_LOST_CONNECTION.search(str(error)))
