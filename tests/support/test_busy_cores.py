"""Sharing the CPU. How much that gains is a timing, so only the switching is tested."""

import sys
import threading
from itertools import count

import pytest

from maskwright.support import busy_cores


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux says how long a thread waits for a core.")
def test_spare_teams_are_held_only_while_the_cores_are_busy(monkeypatch):
    waited, held, released = count(), threading.Event(), threading.Event()
    monkeypatch.setattr(busy_cores, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(busy_cores, "compute_threads", lambda: 2)
    monkeypatch.setattr(busy_cores, "_hold_a_team", lambda until: (held.set(), until.wait(), released.set()))
    monkeypatch.setattr(busy_cores, "seconds_waited", lambda _: 0)
    with busy_cores.yielding_busy_cores():
        assert not held.wait(0.02)
        monkeypatch.setattr(busy_cores, "seconds_waited", lambda _: next(waited))
        assert held.wait(5)
        assert not released.wait(0.02)
        monkeypatch.setattr(busy_cores, "seconds_waited", lambda _: 0)
        assert released.wait(5)
