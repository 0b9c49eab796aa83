"""Running a command that serves on loopback. The tests use this too."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit


class Served(NamedTuple):
    process: subprocess.Popen
    address: str

    @property
    def port(self) -> int:
        return urlsplit(self.address).port


@contextmanager
def running(*command: object) -> Iterator[Served]:
    arguments = map(str, command)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", "maskwright", *arguments], stderr=log)
        try:
            while not (found := re.search(r"http://\S+/\S*(?= )", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.05)
            yield Served(process, found.group())
        finally:
            process.terminate()
            process.wait()
            sys.stderr.write(Path(log.name).read_text())
