"""The class of a model that has the same value as a class of other data, although the files may be saved otherwise."""

import numpy as np

from maskwright.datasets.classes.found import ClassTable, FoundClass
from maskwright.schema.classes import (
    GREY,
    IGNORE,
    LOWEST_SPREAD_LEVEL,
    SNAP_DISTANCE,
    UNNAMED_OBJECT,
    WHITE,
    Classes,
    Value,
    channels,
    code_of,
    is_placeholder,
)

_USUAL_OBJECTS = (1, 255, 65535, WHITE)


def index_by_value(found: FoundClass, data: ClassTable, model: Classes) -> int | None:
    """A class index, IGNORE, or None.

    A value means what it meant in the training labels, before their class file renumbered it. One that this data's own
    class file has set means the model's class with that value.
    """
    of_classes = {code_of(item.value): index for index, item in enumerate(model.items)}
    # The codes of shapes were never values in a file, so for them the classes' values come first.
    table = (model.table | of_classes) if model.drawn else (of_classes | model.table)
    if found.moved:
        index = of_classes.get(code_of(found.value))
        # With `9 -> 2`, the 2 that the masks also hold would mean two things if training had renumbered it.
        return index if not found.has_unmoved_pixels or table.get(code_of(found.value)) == index else None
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


def is_recoloured(data: ClassTable, model: Classes) -> bool:
    """Whether a palette has the model's colours, but at other indices. Other colours altogether say nothing."""
    if not (data.classes.palette and model.palette and model.reading == data.classes.reading == "index"):
        return False
    colors = [code_of(item.color) for item in model.items]
    shown = {model.table.get(code_of(found.value), IGNORE): found.color for found in data.found if found.present}
    shown.pop(IGNORE, None)
    are_distinct = len(set(shown.values())) == len(shown)
    are_the_models = set(shown.values()) <= set(colors)
    return are_distinct and are_the_models and any(colors[index] != color for index, color in shown.items())


def index_of_the_object(found: FoundClass, data: ClassTable, model: Classes) -> int | None:
    """1, if both sides have one class on a background and only write it differently: as 1, 255, white or a shape.

    A colour can be the object of the other side's numbers. But 2 is not 1, and red is not green.
    """
    if len(data.found) > 2 or len(model) != 2 or code_of(model.items[0].value) != 0 or found.moved:
        return None
    item = model.items[1]
    has_name = found.name not in (None, UNNAMED_OBJECT) and not found.is_place
    if (has_name and not is_placeholder(item, model)) or (found.is_place and found.name != "0"):
        return None
    ours = data.is_drawn or _is_usual_object(found.value, other=item.value)
    theirs = bool(model.drawn) or _is_usual_object(item.value, other=found.value)
    return 1 if ours and theirs and code_of(found.value) != 0 else None


def _is_usual_object(value: Value, *, other: Value) -> bool:
    return code_of(value) in _USUAL_OBJECTS or (isinstance(value, str) and not isinstance(other, str))
