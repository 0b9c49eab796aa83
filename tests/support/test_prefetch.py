"""Work on a thread of its own."""

import pytest

from maskwright.support.prefetch import prefetch


def test_work_done_ahead_keeps_its_order_and_its_errors():
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(prefetch(6 // number for number in (1, 2, 3, 0)))
    assert found == [6, 3, 2]
