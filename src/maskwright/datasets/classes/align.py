"""Which of a model's classes each class of other data is: by name, then by value, and else a stop.

The data has been read as for training, so its own names, values and noise are known. `score` aligns predictions to
their labels in the same way.
"""

from typing import NamedTuple

from maskwright.datasets.classes.by_value import index_by_value, is_recoloured
from maskwright.datasets.classes.noise import LOWEST_SPREAD_LEVEL
from maskwright.datasets.classes.table import ClassTable, FoundClass
from maskwright.datasets.text import fold
from maskwright.errors import count, some
from maskwright.schema.catalog import DataError, DataOptions, Notes
from maskwright.schema.classes import BACKGROUNDS, IGNORE, UNNAMED_OBJECT, Class, Classes, code_of

Matches = dict[FoundClass, int]
"""The model's class index, or IGNORE, for each class of the data that has one."""
_MOST_LISTED = 30


class Aligned(NamedTuple):
    classes: Classes
    """The model's classes, with a table that reads the data's labels."""
    unscored: frozenset[int]
    """The model's classes that this call ignores."""


def align(data: ClassTable, model: Classes, options: DataOptions, notes: Notes) -> Aligned:
    matches = match_classes(data, model, notes)
    unfit = unfit_classes(data, matches)
    # A stray number in a few masks is those files' fault, which --skip-bad can leave out.
    if unfit and not (options.skip_bad and all(found.name is None and not data.is_drawn for found in unfit)):
        raise do_not_fit(data, model, unfit, notes)
    dropped = [_by_name(found, data, model) if found.name else None for found in data.dropped]
    dropped += [index_by_value(found, data, model) for found in data.dropped if _may_go_by_value(found, data, model)]
    dropped += [index for index, name in enumerate(model.names) if fold(name) in map(fold, options.ignore)]
    unscored = frozenset(index for index in dropped if index is not None and index != IGNORE)
    named_to_ignore = {index for index in unscored if fold(model.names[index]) in map(fold, options.ignore)}
    matches = {found: IGNORE if index in named_to_ignore else index for found, index in matches.items()}
    return Aligned(with_matches(data, matches, model.items), unscored - set(matches.values()))


def with_matches(data: ClassTable, matches: Matches, items: tuple[Class, ...]) -> Classes:
    """`items`, with a table from the data's codes to them. A class without a match is left out of the table."""
    index_of = {index: matches[found] for index, found in enumerate(data.found) if found in matches}
    index_of[IGNORE] = IGNORE
    table = {code: index_of[index] for code, index in data.classes.table.items() if index in index_of}
    return data.classes.replace(items=items, table=table)


def unfit_classes(data: ClassTable, matches: Matches) -> list[FoundClass]:
    """A class that is only listed, and has no pixel, needs no match."""
    return [found for found in data.found if found.present and found not in matches]


def match_classes(data: ClassTable, model: Classes, notes: Notes) -> Matches:
    by_name = {found: _by_name(found, data, model) for found in data.found}
    named = {found: index for found, index in by_name.items() if index is not None}
    numbered_alike = all(index_by_value(found, data, model) == index for found, index in named.items())
    matches = dict(named)
    for found in data.found:
        index = None if found in named else _by_value(found, data, model, numbered_alike=numbered_alike)
        if index is not None and (found.moved or index == IGNORE or index not in named.values()):
            matches[found] = index
    _refuse_ignored_object(data, model, matches, notes)
    matches |= _the_one_object(data, model, matches)
    _tell(data, model, matches, named, notes)
    return matches


def is_placeholder(item: Class, classes: Classes) -> bool:
    """Whether we made the name up, as `3` for the value 3 and `foreground` for the other of two."""
    if len(classes) == 2 and item.name in ("foreground", UNNAMED_OBJECT):
        return True
    return item.name == str(item.value)


def _by_name(found: FoundClass, data: ClassTable, model: Classes) -> int | None:
    """Also by a name that shapes had in training, before a class file merged, renamed or ignored it."""
    of_shapes = {fold(name): model.table[code] for name, code in model.drawn.items() if code in model.table}
    names = {fold(name): index for index, name in reversed(list(enumerate(model.names)))}
    if found.name is None:
        return names.get(str(found.value)) if _names_are_the_values(data, model) else None
    name = fold(found.name)
    if name in BACKGROUNDS:
        return next((names[spelling] for spelling in BACKGROUNDS if spelling in names), None)
    if found.is_place:  # YOLO's class 0 is not the value 0.
        return of_shapes.get(name)
    return names.get(name, None if name.isdecimal() else of_shapes.get(name))


def _names_are_the_values(data: ClassTable, model: Classes) -> bool:
    """Polygons of the classes `1`, `2` and `5` got the values 1 to 3. A raster of them holds 1, 2 and 5."""
    values = {str(found.value) for found in data.found if found.present and found.value != 0}
    return bool(model.drawn) and "0" not in model.names and values <= set(model.names)


def _may_go_by_value(found: FoundClass, data: ClassTable, model: Classes) -> bool:
    """Not if both sides have a name for it, and not by a value that we made up for a shape."""
    index = index_by_value(found, data, model)
    if index is None or found.moved:
        return index is not None
    item = None if index == IGNORE else model.items[index]
    if code_of(found.value) == 0 and any(fold(name or "") in BACKGROUNDS for name in (found.name, item and item.name)):
        return True
    if data.is_drawn or is_recoloured(found, data, model):
        return False
    merged_in_training = list(model.table.values()).count(index) > 1 and not model.drawn
    return found.name is None or item is None or is_placeholder(item, model) or merged_in_training


def _by_value(found: FoundClass, data: ClassTable, model: Classes, *, numbered_alike: bool) -> int | None:
    """Once a name has shown that the data numbers its classes otherwise, only 0 and the void keep their meaning."""
    index = index_by_value(found, data, model)
    keeps_meaning = found.moved or code_of(found.value) == 0 or (index == IGNORE and found.name is None)
    return index if (numbered_alike or keeps_meaning) and _may_go_by_value(found, data, model) else None


def _refuse_ignored_object(data: ClassTable, model: Classes, matches: Matches, notes: Notes) -> None:
    """Masks of 0 and 255, for a model whose training masks had 255 for "no label"."""
    if [found.value for found in data.found if found.present] != [0, 255]:
        return
    found = data.found[-1]
    if matches.get(found) == IGNORE and not found.moved:
        example = next(item for item in reversed(model.items))
        message = (
            "These masks hold 0 and 255, and in the model's training 255 meant no label. If it does here too, pass "
            f"--ignore 255. If it is the object, pass --classes with a file of a line such as `255 -> {example.value}`."
        )
        raise notes.stop("ambiguous", message)


def _the_one_object(data: ClassTable, model: Classes, matches: Matches) -> Matches:
    """There are many ways to write one class on a background: 1, 255, white, or a shape. 2 is not among them."""
    unfit = unfit_classes(data, matches)
    if len(unfit) != 1 or len(data.found) > 2 or len(model) != 2 or code_of(model.items[0].value) != 0:
        return {}
    found, code = unfit[0], code_of(unfit[0].value)
    is_class_number = not data.is_drawn and data.classes.reading != "color" and 1 < code < LOWEST_SPREAD_LEVEL
    has_name = found.name not in (None, UNNAMED_OBJECT) and not found.is_place
    names_differ = has_name and not is_placeholder(model.items[1], model)
    if code == 0 or found.moved or is_class_number or names_differ or 1 in matches.values():
        return {}
    return {found: 1}


def _tell(data: ClassTable, model: Classes, matches: Matches, named: Matches, notes: Notes) -> None:
    """Say where values differ, and warn where nothing but a value connects two classes that may differ."""
    changed, doubtful = [], []
    for found, index in matches.items():
        item = None if index == IGNORE else model.items[index]
        text = f"{_shown(found)} as {_shown(item) if item else 'no label'}"
        if found.present and (item is None or item.value != found.value):
            changed.append(text)
        if found.present and item and found not in named and not found.moved and len(model) > 2:
            two_names = found.name and not is_placeholder(item, model)
            if two_names or (model.drawn and code_of(item.value) != 0):
                doubtful.append(text)
    if changed:
        notes.assume(f"Classes are matched by name, then by value: {some(changed, 12)}.")
    if doubtful:
        message = f"No name connects these classes, so they go by value: {some(doubtful, 12)}."
        notes.warn("classes", f"{message} If that is wrong, so are the scores: name the classes with --classes.")


def _shown(item: FoundClass | Class) -> str:
    return str(item.value) if item.name in (None, str(item.value)) else f"{item.name} ({item.value})"


def do_not_fit(
    data: ClassTable, model: Classes, unfit: list[FoundClass], notes: Notes, sides: tuple[str, str] = ("data", "model")
) -> DataError:
    values = all(found.name is None for found in unfit)
    what = count(len(unfit), "value") + " of no known class" if values else "classes that fit none"
    message = f"There {'is' if values and len(unfit) == 1 else 'are'} {what}: {some(map(_shown, unfit), 12)}. "
    if any(is_recoloured(found, data, model) for found in unfit):
        message += "The palette shows them in the colours of other classes, so it may number the classes differently. "
    ours = some((_shown(found) for found in data.found if found.present), _MOST_LISTED)
    theirs = some(map(_shown, model.items), _MOST_LISTED)
    message += f"Classes of the {sides[0]}: {ours}. Classes of the {sides[1]}: {theirs}. "
    if sides[0] == "data":
        message += (
            "To say which is which, pass --classes with a table of `value,name,to`, where `to` is one of the model's. "
            "If one means no label, pass it to --ignore."
        )
    else:
        message += "Save both alike, or put a classes.txt with the labels' names beside the predictions."
    return notes.stop("classes", message)
