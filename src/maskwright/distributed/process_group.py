"""Working with the other processes, so that all end soon after one fails, and name its cause."""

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
from maskwright.distributed.launcher import LAUNCHED
from maskwright.errors import MaskwrightError, PeerLost
from maskwright.support.console import printable
from maskwright.support.memory import is_out_of_memory

_SILENCE = 40.0
_JOINING = 300.0
_LOST = re.compile(r"Connection (closed|reset)|Broken pipe|gloo.*(Read|Write|[Tt]imed out)")
_GONE = "Another process has stopped or cannot be reached; its own output has the cause. `maskwright resume` goes on."


def _give_up(cause: str) -> None:
    print(f"maskwright: {printable(cause)}", file=sys.stderr, flush=True)
    os._exit(1)


class _Watchdog:
    """Heartbeats through torchrun's store. A process that is busy, or waits on a GPU, would not notice a lost host."""

    def __init__(self) -> None:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        client = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=_SILENCE))
        self._store = dist.PrefixStore(kit.on_first(lambda: uuid.uuid4().hex), client)
        self._rank, self._next = kit.rank(), (kit.rank() + 1) % kit.world_size()
        self._heard, self._cause, self._done = time.monotonic(), "", threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._guard, daemon=True).start()

    def _listen(self) -> None:
        beats = 0
        with suppress(RuntimeError):  # The store's host is gone, and the silence will tell.
            while not self._cause:
                self._store.add(f"beat-{self._rank}", 1)
                if beats != (beats := self._store.add(f"beat-{self._next}", 0)):
                    self._heard = time.monotonic()
                if self._store.check(["cause"]):
                    self._cause = self._store.get("cause").decode()
                if self._done.wait(0.5):
                    return

    def _guard(self) -> None:
        woken = time.monotonic()
        while not self._done.wait(1.0):
            asleep, woken = woken, time.monotonic()
            if woken - asleep > _SILENCE / 2:  # The whole job was suspended.
                self._heard = woken
            if woken - self._heard > (5.0 if self._cause else _SILENCE):
                _give_up(self._cause or _GONE)

    def tell(self, error: Exception) -> None:
        with suppress(RuntimeError):
            text = str(error) if isinstance(error, MaskwrightError) else repr(error)
            self._store.compare_set("cause", "", printable(f"Process {self._rank} failed first: {text[:2000]}"))

    def cause(self) -> str:
        self._listener.join(1.5)
        return self._cause

    def stop(self) -> None:
        self._done.set()
        self._listener.join(2.0)


@contextmanager
def join_process_group(device: str | torch.device) -> Iterator[torch.device]:
    """Yield this process's device. One process may have hours more to do than another, so waiting has no limit."""
    theirs = dist.is_available() and dist.is_initialized()
    if str(device).startswith("cuda:") and LAUNCHED in os.environ:
        raise MaskwrightError("Processes cannot share a GPU. Use --device cuda, and choose with CUDA_VISIBLE_DEVICES.")
    with ExitStack() as stack:
        # A host that fails before it has joined cannot be heard from at all.
        alarm = threading.Timer(_JOINING, _give_up, [_GONE])
        if os.environ.get("WORLD_SIZE", "1") != "1":
            alarm.start()
        try:
            found = stack.enter_context(kit.process_group(device, timeout=timedelta(days=7)))
        finally:
            alarm.cancel()
        watchdog = None if theirs or kit.world_size() == 1 or LAUNCHED in os.environ else _Watchdog()
        if watchdog:
            stack.callback(watchdog.stop)
        try:
            yield found
            kit.gather(None)
        except Exception as error:
            if kit.world_size() > 1 and isinstance(error, RuntimeError) and _LOST.search(str(error)):
                raise PeerLost((watchdog and watchdog.cause()) or _GONE) from None
            if watchdog:
                watchdog.tell(error)
            if is_out_of_memory(error):
                raise MaskwrightError(
                    f"Out of memory on {found}. Free some, or use a smaller --micro-batch, model.tile or --model. "
                    "What a run has saved is sound."
                ) from None
            raise
