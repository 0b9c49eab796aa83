"""One of the processes of `--processes N`. It leaves its result, or its error, in the launcher's private folder."""

import os
import pickle
import sys
import threading
import traceback
from pathlib import Path

import maskwright
from maskwright.errors import MaskwrightError, PeerLost, ProcessFailed
from maskwright.support.files import atomic
from maskwright.support.malloc import keep_freed_memory


def _leave_with_launcher() -> None:
    os.read(0, 1)  # The launcher never writes, so this returns when it is gone.
    os._exit(1)


def main(folder: Path) -> int:
    threading.Thread(target=_leave_with_launcher, daemon=True).start()
    keep_freed_memory()
    rank, sys.stdout = os.environ["RANK"], sys.stderr
    sys.path, sys.argv, call = pickle.loads((folder / "call").read_bytes())
    try:
        name, arguments, options = pickle.loads(call)
        outcome = getattr(maskwright, name)(*arguments, **options)
    except (MaskwrightError, PeerLost, OSError, KeyboardInterrupt, SystemExit) as error:
        outcome = error
    except Exception as error:
        traceback.print_exc()
        outcome = ProcessFailed(f"Process {rank} failed: {error!r}")
    with atomic(folder / f"outcome-{rank}", durable=False) as temporary:
        temporary.write_bytes(pickle.dumps(outcome))
    if isinstance(outcome, BaseException):
        sys.stderr.flush()
        os._exit(1)  # Tearing down a process group in mid-step can wait for ever.
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
