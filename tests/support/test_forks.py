"""Work in forked processes gives what a loop gives, whatever befalls them."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
SCRIPT = """
import os, signal, psutil
from maskwright.errors import FileError
from maskwright.support import forks

forks.usable_cores = lambda: 3
parent = os.getpid()

def run(odd_one):
    def work(item):
        if item == 100:
            odd_one()
        return item, os.getpid()
    return list(forks.in_forks("Working", work, range(300)))

def throw(error):
    raise error

results = run(lambda: throw(FileError("a.png", "is bad")))
assert str(results.pop(100)) == "a.png: is bad"
assert [item for item, _ in results] == [*range(100), *range(101, 300)]
assert len({process for _, process in results} - {parent}) == 3

results = run(lambda: os.getpid() == parent or os.kill(os.getpid(), signal.SIGKILL))
assert [item for item, _ in results] == list(range(300))
assert results[100][1] == parent

try:
    run(lambda: throw(KeyError("a fault of ours")))
except KeyError:
    assert not psutil.Process().children()
    print("raised")
"""


def test_results_come_in_order_a_killed_process_costs_only_time_and_errors_are_raised():
    """In a process of its own, since the test runner's threads rule out a fork."""
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("raised\n", "")
