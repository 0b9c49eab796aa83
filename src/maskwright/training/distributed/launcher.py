"""`--processes N`: the same call in N new processes on this machine.

torch's `elastic_launch` would kill them 30 seconds after a signal, keep the caller's signal handlers replaced, and hand
back an error as text.
"""

import functools
import math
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
from typing import Any, NamedTuple, ParamSpec, TypeVar

from maskwright.errors import MaskwrightError, PeerLost, ProcessFailed
from maskwright.support.signals import handling, stop_error
from maskwright.support.threads import usable_cores

P = ParamSpec("P")
T = TypeVar("T")

LAUNCHED = "MASKWRIGHT_LAUNCHED"
"""The launcher's process number, in the environment of those that it starts. None outlives it."""
CALL_FILE = "call"
OUTCOME_PREFIX = "outcome-"
"""With a rank, the file in which a worker leaves its result or its error."""

_MAX_PROCESSES = 256
_GRACE_SECONDS = 5.0
"""After one process has ended badly, how long the others get to say why."""
_POLL_SECONDS = 0.05
_LOOPBACK = "127.0.0.1"
_PICKLED_MAIN = b"\x8c\x08__main__"
"""The module name `__main__` inside a pickle. A worker has another main module, and could not load it."""


class Call(NamedTuple):
    command: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def is_one_of_several() -> bool:
    """Whether torchrun or this launcher has started this process beside others."""
    return os.environ.get("WORLD_SIZE", "1") != "1"


def in_processes(command: Callable[P, T]) -> Callable[P, T]:
    """Act on the command's `processes` option. The command itself only ever sees one of the processes."""

    @functools.wraps(command)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        number = options.pop("processes", 1)
        if not isinstance(number, int) or not 1 <= number <= _MAX_PROCESSES:
            raise MaskwrightError(f"--processes must be from 1 to {_MAX_PROCESSES}.")
        if number == 1:
            return command(*arguments, **options)
        if is_one_of_several():
            raise MaskwrightError("torchrun has started the processes already. Leave out --processes.")
        return _launch(number, Call(command.__name__, arguments, options))

    return call


def _launch(number: int, call: Call) -> Any:
    children: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []

    def forward(signal_number: int) -> None:
        if signal_number == signal.SIGINT and signal.SIGINT in signals:
            raise KeyboardInterrupt
        signals.append(signal_number)
        if signal_number == signal.SIGINT and sys.platform == "win32":
            return  # Windows cannot send it, and its console has given it to them all.
        for child in children:
            child.send_signal(signal_number)

    with tempfile.TemporaryDirectory(prefix="maskwright-") as temporary, handling(forward):
        folder = Path(temporary)
        environment = _environment(number)
        # The call is pickled apart, because a worker needs our `sys.path` before it can load it.
        (folder / CALL_FILE).write_bytes(pickle.dumps((sys.path, sys.argv, pickled_for_others(call))))
        try:
            for rank in range(number):
                children.append(_start_worker(rank, folder, environment))
            exit_codes = _wait(children)
        finally:
            for child in children:
                child.kill()
                child.wait()
        outcomes = _read_outcomes(folder)
    if all(code == 0 for code in exit_codes):
        return outcomes[0]
    raise _first_cause(exit_codes, outcomes, signals)


def pickled_for_others(value: object) -> bytes:
    try:
        pickled = pickle.dumps(value)
        if _PICKLED_MAIN in pickled:
            raise TypeError("it is defined in the main script")
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise MaskwrightError(
            f"An argument cannot be pickled for other processes ({error}). "
            "Define it in a module that can be imported, or start your script with torchrun."
        ) from None
    return pickled


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        _, port = probe.getsockname()
    return port


def _environment(number: int) -> dict[str, str]:
    """The environment variables that all the workers share."""
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // number))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    if sys.platform == "win32":
        defaults["USE_LIBUV"] = "0"  # torch is built without it there.
    group = {
        "WORLD_SIZE": str(number),
        "LOCAL_WORLD_SIZE": str(number),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(_free_port()),
        LAUNCHED: str(os.getpid()),
    }
    return {**defaults, **os.environ, **group}


def _start_worker(rank: int, folder: Path, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "maskwright.training.distributed.worker", str(folder)]
    ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment | ranks)


def _wait(children: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Exit codes, and None for a process that is still running at the end of its grace."""
    deadline = math.inf
    while True:
        exit_codes = [child.poll() for child in children]
        if None not in exit_codes or time.monotonic() >= deadline:
            return exit_codes
        if any(exit_codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)


def _read_outcomes(folder: Path) -> dict[int, Any]:
    """By rank, the earliest first."""
    files = sorted(folder.glob(f"{OUTCOME_PREFIX}*"), key=lambda path: path.stat().st_mtime_ns)
    return {int(path.name.removeprefix(OUTCOME_PREFIX)): pickle.loads(path.read_bytes()) for path in files}


def _first_cause(exit_codes: list[int | None], outcomes: dict[int, Any], signals: list[int]) -> BaseException:
    """The earliest error that is not merely a process missing another."""
    errors = [outcome for outcome in outcomes.values() if isinstance(outcome, BaseException)]
    for error in errors:
        if not isinstance(error, PeerLost):
            return error
    if signals:
        return stop_error(signals[0])
    for rank, code in enumerate(exit_codes):
        if code and rank not in outcomes:
            how = f"was killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"exited with {code}"
            return ProcessFailed(f"Process {rank} {how}. `maskwright resume` continues a run.")
    return errors[0]
