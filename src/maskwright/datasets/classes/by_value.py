"""The class of a model that has the same value as a class of other data, although the files may be saved otherwise."""

import numpy as np

from maskwright.datasets.classes.noise import LOWEST_SPREAD_LEVEL
from maskwright.datasets.classes.table import ClassTable, FoundClass
from maskwright.schema.classes import GREY, IGNORE, SNAP_DISTANCE, Classes, channels, code_of


def index_by_value(found: FoundClass, data: ClassTable, model: Classes) -> int | None:
    """A class index, IGNORE, or None.

    A value means what it meant in the training labels, before their class file renumbered it. One that this data's own
    class file has set means the model's class with that value.
    """
    table = {code_of(item.value): index for index, item in enumerate(model.items)}
    if found.moved:
        return table.get(code_of(found.value))
    table = (model.table | table) if model.drawn else (table | model.table)
    if data.classes.reading == "color" and model.reading != "color":
        return _index_of_color(code_of(found.value), model, table)
    code = _code_as_model_reads(found, data.classes, model)
    if code not in table and (data.classes.snap or model.snap):
        return _nearest(code, table, model)
    return table.get(code)


def _code_as_model_reads(found: FoundClass, data: Classes, model: Classes) -> int:
    code = code_of(found.value)
    if data.reading == "color" or model.reading == "index":
        return code
    if model.reading == "color":
        return found.color if data.palette else code * GREY
    return found.color & 255 if data.palette else code


def _index_of_color(color: int, model: Classes, table: dict[int, int]) -> int | None:
    """The class that the model shows in this colour. Black is the value 0."""
    shown = [index for index, item in enumerate(model.items) if code_of(item.color) == color]
    if len(shown) == 1:
        return shown[0]
    return table.get(0) if color == 0 else None


def _nearest(code: int, table: dict[int, int], model: Classes) -> int | None:
    """Compression turns #ff0000 into #fe0000. Class numbers are never taken for each other."""
    if model.reading != "color" and code < LOWEST_SPREAD_LEVEL:
        return None
    codes = np.array([known for known in table if known >= 0])
    distances = np.abs(channels(codes, model.reading) - channels(np.array(code), model.reading)).max(1)
    return table[int(codes[distances.argmin()])] if distances.min() <= SNAP_DISTANCE else None


def is_recoloured(found: FoundClass, data: ClassTable, model: Classes) -> bool:
    """Whether a palette shows this value in the colour that the model gives another class."""
    if not (data.classes.palette and model.palette and model.reading == data.classes.reading == "index"):
        return False
    index = model.table.get(code_of(found.value), IGNORE)
    colors = [code_of(item.color) for item in model.items]
    return index != IGNORE and colors[index] != found.color and found.color in colors and found.color != 0
