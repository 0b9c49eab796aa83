"""The class of a model that has the same name as a class of other data."""

from maskwright.datasets.classes.by_value import index_by_value
from maskwright.datasets.classes.found import ClassTable, FoundClass
from maskwright.datasets.text import fold
from maskwright.schema.classes import BACKGROUNDS, Classes


def index_by_name(found: FoundClass, data: ClassTable, model: Classes) -> int | None:
    """A class index, IGNORE, or None. Case and the spelling of `_background_` do not matter."""
    if found.name is None:
        return None
    name = fold(found.name)
    if found.is_place:  # YOLO's class `0` is not the class of the value 0.
        return _of_shapes_in_training(name, model)
    spellings = BACKGROUNDS if name in BACKGROUNDS else (name,)
    namesakes = [index for index, other in enumerate(model.names) if fold(other) in spellings]
    if namesakes:
        same_value = index_by_value(found, data, model)
        return same_value if same_value in namesakes else namesakes[0]  # Two classes can both be called `other`.
    return None if name.isdecimal() or name in BACKGROUNDS else _of_shapes_in_training(name, model)


def _of_shapes_in_training(name: str, model: Classes) -> int | None:
    """By the name that shapes had, before a class file merged, renamed or ignored it."""
    codes = [code for drawn, code in model.drawn.items() if fold(drawn) == name]
    return model.table.get(codes[0]) if codes else None


def names_are_values(data: ClassTable, model: Classes) -> bool:
    """Whether a raster without names holds the numbers that the model's shapes had for names, as 1, 2 and 5."""
    if not model.drawn or "0" in model.names or any(found.name for found in data.found):
        return False
    values = {str(found.value) for found in data.found if found.present and found.value != 0}
    return values <= set(model.names)
