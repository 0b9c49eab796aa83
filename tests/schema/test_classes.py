"""Which class is the background."""

import pytest

from maskwright.schema.classes import Class, Classes, is_background


@pytest.mark.parametrize("name", ["background", "_background_", "__Background__", "bg", "BG", "_background", "sky"])
def test_one_rule_says_which_names_mean_the_background(name):
    items = Class(name="road", value=1, color="#ff0000"), Class(name=name, value=2, color="#000000")
    classes = Classes(items=items, table={1: 0, 2: 1})
    assert is_background(name) == (classes.background == 1)
