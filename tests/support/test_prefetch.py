"""Work on a thread of its own."""

import itertools
import threading

import pytest

from maskwright.support.threads import hand_over, prefetch


def test_work_done_ahead_keeps_its_order_and_its_errors():
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(prefetch(6 // number for number in (1, 2, 3, 0)))
    assert found == [6, 3, 2]


def test_items_are_made_on_the_callers_thread_and_consumed_in_order_on_another():
    seen = []
    made = ((number, threading.current_thread()) for number in range(9))
    hand_over(made, lambda items: seen.extend((*item, threading.current_thread()) for item in items))
    assert [number for number, *_ in seen] == list(range(9))
    assert all(maker is threading.current_thread() is not consumer for _, maker, consumer in seen)


def test_a_failing_consumer_stops_the_items():
    def consume(items):
        next(items)
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        hand_over(itertools.count(), consume)


def test_an_interrupted_maker_never_lets_the_consumer_finish():
    def interrupted():
        yield 1
        raise KeyboardInterrupt

    finished = []
    with pytest.raises(KeyboardInterrupt):
        hand_over(interrupted(), lambda items: finished.append(list(items)))
    assert not finished
