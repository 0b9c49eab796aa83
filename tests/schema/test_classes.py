"""Which class is the background."""

import pytest

from maskwright.schema.classes import Class, Classes, is_background


@pytest.mark.parametrize("name", ["background", "_background_", "__Background__", "bg", "BG", "_background", "sky"])
def test_one_rule_says_which_names_mean_the_background(name):
    items = Class(name="road", value=1, color="#ff0000"), Class(name=name, value=2, color="#000000")
    classes = Classes(items=items, table={1: 0, 2: 1})
    assert is_background(name) == (classes.background == 1)


@pytest.mark.parametrize(("name", "usually", "with_zero"), [("background", 1, 1), ("0", 1, 0), ("sky", 0, 0)])
def test_outputs_show_a_value_0_that_has_a_name_of_its_own(name, usually, with_zero):
    items = tuple(Class(name=one, value=value, color="#000000") for value, one in enumerate([name, "1", "2"]))
    classes = Classes(items=items, table={0: 0, 1: 1, 2: 2})
    assert classes.shown() == [0, 1, 2][usually:]
    assert classes.shown(with_unnamed_zero=True) == [0, 1, 2][with_zero:]
