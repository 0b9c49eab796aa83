"""Working with the other processes, so that all end soon after one fails, and name its cause."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from maskwright import kit
from maskwright.distributed.launcher import LAUNCHED, is_one_of_several
from maskwright.distributed.watchdog import PEER_GONE, Watchdog, abort
from maskwright.errors import MaskwrightError, PeerLost
from maskwright.support.memory import is_out_of_memory

_SECONDS_TO_JOIN = 300.0
_COLLECTIVE_TIMEOUT = timedelta(days=7)
"""In effect none: one process may have hours more to do than another."""
_LOST_CONNECTION = re.compile(r"Connection (closed|reset)|Broken pipe|gloo.*(Read|Write|[Tt]imed out)")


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
                "What a run has saved is sound."
            ) from None
        raise


def _is_lost_connection(error: Exception) -> bool:
    return kit.world_size() > 1 and isinstance(error, RuntimeError) and bool(_LOST_CONNECTION.search(str(error)))
