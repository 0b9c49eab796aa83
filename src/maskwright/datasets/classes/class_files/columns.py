"""Which column of a table, or key of a record, holds which field of an entry."""

import re

from maskwright.datasets.text import fold

_TITLES = {
    "name": "name classname labelname names title class label category classes description",
    "value": (
        "value pixelvalue maskvalue greylevel graylevel greyvalue grayvalue classvalue labelvalue "
        "id classid labelid categoryid index classindex idx code pixel grey gray from number"
    ),
    "color": "color colour hex hexcolor hexcode rgb colorcode colourcode rgbvalues",
    "red": "r red",
    "green": "g green",
    "blue": "b blue",
    "to": "to new newvalue newid mapto mergeinto",
    "ignore": "ignore ignored",
}
"""For each field, in order of preference."""
_NUMBER_ENDINGS = ("id", "index", "idx", "value")
_TITLES_OF_NAME_OR_NUMBER = ("class", "label", "category")


def find_columns(header: list[str]) -> dict[str, int]:
    """The place of each field that the header has. In `id,name,Mask value (8 bit)`, the value is the last.

    Without a column `value` there may be a column `number`, which gives the value only where it holds a number.
    """
    titles = [re.sub(r"\(.*\)|[\W_]", "", fold(cell)) for cell in header]
    columns = {}
    for field, known in _TITLES.items():
        places = [titles.index(title) for title in known.split() if title in titles]
        if places:
            columns[field] = places[0]
    if "value" not in columns:
        place = _number_column(titles, taken=set(columns.values()))
        if place is not None:
            columns["number"] = place
    return columns


def _number_column(titles: list[str], taken: set[int]) -> int | None:
    """The only title that ends like a number's, as in `name,trainId`; else the spare one, as in `class,name`."""
    numbered = [place for place, title in enumerate(titles) if title.endswith(_NUMBER_ENDINGS) and place not in taken]
    if len(numbered) == 1:
        return numbered[0]
    spare = (titles.index(title) for title in _TITLES_OF_NAME_OR_NUMBER if title in titles)
    return next((place for place in spare if place not in taken), None)
