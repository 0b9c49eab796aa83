"""An overlay's legend."""

import numpy as np

from maskwright.io.colors import with_legend

ENTRIES = [("cell", (255, 0, 0)), ("dust", (0, 0, 255))]
PHOTO = np.zeros((300, 400, 3), np.uint8)


def test_it_takes_the_corner_where_nothing_is_painted():
    painted = np.ones((300, 400), bool)
    painted[:150, 200:] = False
    drawn = with_legend(PHOTO, ENTRIES, painted).any(2)
    assert (drawn.any(), drawn[painted].any()) == (True, False)


def test_only_several_colours_are_worth_hiding_anything():
    painted = np.ones((300, 400), bool)
    assert [with_legend(PHOTO, ENTRIES[:number], painted).any() for number in (1, 2)] == [False, True]
