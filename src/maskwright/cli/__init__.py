"""The command line: arguments in, an exit code out."""

import atexit
import json
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple, NoReturn

import maskwright
from maskwright.cli.parser import parse
from maskwright.errors import MaskwrightError, ProcessFailed, Stopped
from maskwright.support.console import is_first, print_line, printable, say
from maskwright.support.memory import keep_freed_memory, rare_full_collections
from maskwright.support.signals import SIGNAL_EXIT_BASE

_SUCCESS = 0
_FAILURE = 1
_MISTAKE = 2
"""The input or the call is wrong."""
_INTERRUPTED = 130
_MISTAKEN_PATH = (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError)
_STDOUT, _STDERR = 1, 2


class _Outcome(NamedTuple):
    exit_code: int
    content: dict[str, Any]
    """What --json prints."""


@rare_full_collections()
def console() -> NoReturn:
    """The program. It ends after all other exit handlers, without tearing the interpreter down.

    That takes torch a second, and newer releases of Triton then print pages about leaks.
    """
    exit_code: list[int] = []
    atexit.register(lambda: exit_code and os._exit(exit_code[0]))
    exit_code.append(main())
    sys.exit(exit_code[0])


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    _open_standard_streams()
    try:
        outcome = _run(arguments)
    finally:
        print_line("", sys.stdout, end="")  # What --help has left in the buffer.
    if "--json" in arguments and is_first():
        print_line(json.dumps(outcome.content, allow_nan=False, default=os.fspath), sys.stdout)
    return outcome.exit_code


def _open_standard_streams() -> None:
    """After `2>&-`, the next file to be opened would get that number, and with it whatever a library prints."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= _STDERR:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = os.fdopen(_STDERR, "w", closefd=False)


def _run(arguments: Sequence[str]) -> _Outcome:
    try:
        call = parse(arguments)
        from maskwright.cli.next_steps import next_step  # It needs NumPy, which --help does not.

        keep_freed_memory()
        with _output_to_stderr():
            result = getattr(maskwright, call.command)(*call.positional, **call.options)
        say(next_step(call, result))
        is_ok = getattr(result, "ok", True)
        return _Outcome(_SUCCESS if is_ok else _MISTAKE, {} if result is None else result.model_dump())
    except MaskwrightError as error:
        return _fail(_MISTAKE, str(error), getattr(error, "problems", ()))
    except KeyboardInterrupt:
        return _fail(_INTERRUPTED, "Interrupted.")
    except Stopped as stop:
        (exit_code,) = stop.args
        return _fail(exit_code, f"Stopped by signal {exit_code - SIGNAL_EXIT_BASE}.")
    except ProcessFailed as error:
        return _fail(_FAILURE, str(error))
    except OSError as error:
        message = f"{error}. Check the path, its permissions and the free space, and run the command again."
        return _fail(_MISTAKE if isinstance(error, _MISTAKEN_PATH) else _FAILURE, message)
    except Exception as error:
        print_line(traceback.format_exc(), sys.stderr, end="")
        return _fail(_FAILURE, f"This is a fault in Maskwright: {error!r}")


def _fail(exit_code: int, message: str, problems: Iterable[object] = ()) -> _Outcome:
    print_line(f"maskwright: {printable(message)}", sys.stderr)
    return _Outcome(exit_code, {"error": message, "problems": [vars(problem) for problem in problems]})


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Standard output is for the JSON alone, and compiled code writes there too: gloo does in torch 2.9."""
    real_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(real_stdout, _STDOUT)
        os.close(real_stdout)
