"""One of the processes of `--processes N`. It leaves its result, or its error, in the launcher's private folder."""

import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

import maskwright
from maskwright.errors import MaskwrightError, PeerLost, ProcessFailed
from maskwright.support.files import atomic
from maskwright.support.memory import keep_freed_memory, rare_full_collections
from maskwright.training.distributed.launcher import CALL_FILE, LAUNCHED, OUTCOME_PREFIX, Call

_POLL_SECONDS = 0.2


def _exit_with_launcher() -> None:
    """It polls, because on Windows a thread that waits on a pipe can hang the imports of others."""
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(int(os.environ[LAUNCHED]))
        while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    os._exit(1)


def _outcome_of(pickled_call: bytes, rank: str) -> object:
    """The command's result, or an error that can be pickled."""
    try:
        call: Call = pickle.loads(pickled_call)
        return getattr(maskwright, call.command)(*call.arguments, **call.options)
    except (MaskwrightError, PeerLost, OSError, KeyboardInterrupt, SystemExit) as error:
        return error
    except Exception as error:
        traceback.print_exc()
        return ProcessFailed(f"Process {rank} failed: {error!r}")


@rare_full_collections()
def main(folder: Path) -> int:
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    keep_freed_memory()
    rank = os.environ["RANK"]
    sys.stdout = sys.stderr  # Standard output is the launcher's.
    sys.path, sys.argv, pickled_call = pickle.loads((folder / CALL_FILE).read_bytes())
    outcome = _outcome_of(pickled_call, rank)
    with atomic(folder / f"{OUTCOME_PREFIX}{rank}", durable=False) as temporary:
        temporary.write_bytes(pickle.dumps(outcome))
    if isinstance(outcome, BaseException):
        sys.stderr.flush()
        os._exit(1)  # Tearing down a process group in mid-step can wait for ever.
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
