"""`--processes N`: the same call in N new processes on this machine."""

import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import psutil

from maskwright.errors import MaskwrightError, PeerLost, ProcessFailed
from maskwright.support.signals import handling, stop_error

P = ParamSpec("P")
T = TypeVar("T")
LAUNCHED = "MASKWRIGHT_LAUNCHED"
_MOST_PROCESSES = 256
_GRACE = 5.0
"""After one process has ended badly, how long the others get to say why."""


def in_processes(command: Callable[P, T]) -> Callable[P, T]:
    """Act on the command's `processes` option. The command itself only ever sees one of the processes."""

    @functools.wraps(command)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        number = options.pop("processes", 1)
        if not isinstance(number, int) or not 1 <= number <= _MOST_PROCESSES:
            raise MaskwrightError(f"--processes must be from 1 to {_MOST_PROCESSES}.")
        if number == 1:
            return command(*arguments, **options)
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise MaskwrightError("torchrun has started the processes already. Leave out --processes.")
        return _launch(number, command.__name__, arguments, options)

    return call


def _packed(call: object) -> bytes:
    try:
        packed = pickle.dumps(call)
        if b"\x8c\x08__main__" in packed:
            raise TypeError("it is defined in the main script")
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise MaskwrightError(
            f"An argument cannot be handed to other processes ({error}). "
            "Define it in a module that can be imported, or start your script with torchrun."
        ) from None
    return packed


def _environment(number: int) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cores = psutil.cpu_count(logical=False) or 1
    cores = min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // number)), **loopback}
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(number))
    return {**defaults, **os.environ, **sizes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), LAUNCHED: "1"}


def _launch(number: int, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    children: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def pass_on(got: int) -> None:
        if got == signal.SIGINT and got in received:
            raise KeyboardInterrupt
        received.append(got)
        for child in children:
            child.send_signal(got)

    with tempfile.TemporaryDirectory(prefix="maskwright-") as temporary, handling(pass_on):
        folder, shared = Path(temporary), _environment(number)
        (folder / "call").write_bytes(pickle.dumps((sys.path, sys.argv, _packed((name, arguments, options)))))
        try:
            for rank in map(str, range(number)):
                command = [sys.executable, "-m", "maskwright.distributed.worker", temporary]
                environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
                children.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
            codes = _wait(children)
        finally:
            for child in children:
                child.kill()
                child.communicate()
        files = sorted(folder.glob("outcome-*"), key=lambda path: path.stat().st_mtime_ns)
        outcomes = {int(path.name.partition("-")[2]): pickle.loads(path.read_bytes()) for path in files}
    if all(code == 0 for code in codes):
        return outcomes[0]
    raise _first_cause(codes, outcomes, received)


def _wait(children: list["subprocess.Popen[bytes]"]) -> list[int | None]:
    deadline = float("inf")
    while None in (codes := [child.poll() for child in children]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE)
        time.sleep(0.05)
    return codes


def _first_cause(codes: list[int | None], outcomes: dict[int, Any], received: list[int]) -> BaseException:
    """The earliest error that is not merely a process missing another."""
    errors = [outcome for outcome in outcomes.values() if isinstance(outcome, BaseException)]
    if own := [error for error in errors if not isinstance(error, PeerLost)]:
        return own[0]
    if received:
        return stop_error(received[0])
    for rank, code in enumerate(codes):
        if code and rank not in outcomes:
            how = f"was killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"exited with {code}"
            return ProcessFailed(f"Process {rank} {how}. `maskwright resume` goes on with a run.")
    return errors[0]
