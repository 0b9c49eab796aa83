"""The command line: arguments in, an exit code out."""

import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import maskwright
from maskwright.cli.parser import parse
from maskwright.errors import MaskwrightError, ProcessFailed, Stopped
from maskwright.support.console import printable
from maskwright.support.malloc import keep_freed_memory


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Standard output is for the JSON alone, and compiled code writes there too: gloo does in torch 2.9."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _run(arguments: Sequence[str]) -> tuple[int, dict[str, Any]]:
    try:
        command, positional, options = parse(arguments)
        keep_freed_memory()
        with _output_to_stderr():
            result = getattr(maskwright, command)(*positional, **options)
        return 0 if getattr(result, "ok", True) else 2, result.model_dump()
    except MaskwrightError as error:
        code, message, problems = 2, str(error), [vars(problem) for problem in getattr(error, "problems", ())]
    except KeyboardInterrupt:
        code, message, problems = 130, "Interrupted.", []
    except Stopped as stop:
        code, message, problems = stop.args[0], f"Stopped by signal {stop.args[0] - 128}.", []
    except ProcessFailed as error:
        code, message, problems = 1, str(error), []
    except OSError as error:
        mistaken = isinstance(error, PermissionError | NotADirectoryError | FileExistsError | FileNotFoundError)
        code, problems = 2 if mistaken else 1, []
        message = f"{error}. Check the path, its permissions and the free space, and run the command again."
    except Exception as error:
        traceback.print_exc()
        code, message, problems = 1, f"This is a fault in Maskwright: {error!r}", []
    print(f"maskwright: {printable(message)}", file=sys.stderr)
    return code, {"error": message, "problems": problems}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    code, content = _run(arguments)
    if "--json" in arguments and os.environ.get("RANK", "0") == "0":
        print(json.dumps(content, allow_nan=False, default=os.fspath))
    return code
