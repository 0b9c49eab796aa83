"""The lock on a run's folder."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from helpers import write

from maskwright import MaskwrightError
from maskwright.support import lock
from maskwright.support.lock import locked

HOLDER = """
import sys
from pathlib import Path
from maskwright.support.lock import locked

with locked(Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""
HOLDER_WITH_WORKER = """
import os, sys
from pathlib import Path
from maskwright.support.lock import locked

with locked(Path(sys.argv[1])):
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        sys.stdin.read()
        os._exit(0)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE", 0)


@contextmanager
def running(program, folder):
    """The program and what it forks end when their standard input is closed."""
    command = [sys.executable, "-c", program, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


def is_free(folder):
    try:
        with locked(folder):
            return True
    except MaskwrightError:
        return False


def test_the_lock_ends_with_a_killed_process(tmp_path):
    with running(HOLDER, tmp_path) as holder:
        holder.stdout.readline()
        assert not is_free(tmp_path)
        holder.kill()
        holder.wait()
        assert is_free(tmp_path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork")
def test_a_forked_worker_neither_frees_the_lock_nor_keeps_it_after_its_parent_is_killed(tmp_path):
    with running(HOLDER_WITH_WORKER, tmp_path) as holder:
        worker = psutil.Process(int(holder.stdout.readline()))
        assert not is_free(tmp_path)
        holder.kill()
        holder.wait()
        assert is_free(tmp_path)
        assert worker.status() != psutil.STATUS_ZOMBIE


def test_a_second_holder_in_the_same_process_is_refused_and_leaves_the_first_its_lock(tmp_path):
    with locked(tmp_path):
        with pytest.raises(MaskwrightError, match="in use by another command"), locked(tmp_path):
            pass
        assert not is_free(tmp_path)
    assert is_free(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, capsys, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    assert is_free(tmp_path)
    assert "cannot be locked" in capsys.readouterr().err


def test_what_a_killed_writer_left_is_removed(tmp_path):
    leftover = write(tmp_path / ".partial-0123abcd-1-0123456789ab.json", "{")
    os.utime(leftover, (0, 0))
    with locked(tmp_path):
        assert not leftover.exists()
