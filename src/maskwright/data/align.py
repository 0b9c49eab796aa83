"""Matching a data set's classes to a model's: by name, then by value, and else a stop.

The data has been read as for training, so its own names, values and noise are known. `score` aligns predictions to
their labels in the same way. `match_classes` has the rules in order.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.text import fold
from maskwright.errors import count, some
from maskwright.io.codes import channels
from maskwright.schema.catalog import DataError, DataOptions
from maskwright.schema.classes import (
    BACKGROUNDS,
    GREY,
    IGNORE,
    LOWEST_SPREAD_LEVEL,
    SNAP_DISTANCE,
    UNNAMED_OBJECT,
    WHITE,
    Class,
    Classes,
    Reading,
    Value,
    code_of,
    is_placeholder,
    value_of,
)
from maskwright.schema.plan import ANOMALY

_SPARE_NUMBERS = (255, 128, *range(254, 0, -1), 65535)
_SPARE_COLORS = (0, WHITE, *range(GREY, 2 * GREY))
_USUAL_OBJECTS = (1, 255, 65535, WHITE)
_MAX_LISTED = 30
_BY_CLASS_FILE = (
    "To say which is which, give --classes a table of `value,name,to`, where `to` is a name or a value of the "
    "model's, or `ignore`."
)


@dataclass(frozen=True)
class FoundClass:
    """A class with what `align` must know of it."""

    name: str | None
    """None unless the data gives one."""
    value: Value
    color: int
    present: bool
    moved: bool = False
    """Whether `--classes` has set its value."""
    has_unmoved_pixels: bool = False
    """Whether the masks also hold that value itself."""
    is_place: bool = False
    """Whether its name is only its place in a list that was not found, as YOLO's `0`."""


@dataclass(frozen=True)
class ClassTable:
    classes: Classes
    found: tuple[FoundClass, ...]
    """By class index."""
    dropped: tuple[FoundClass, ...] = ()
    """The classes that `--ignore` or `--classes` has taken out."""

    @property
    def is_drawn(self) -> bool:
        return bool(self.classes.drawn)


def default_name(value: int, values: Sequence[int], reading: Reading) -> str:
    """0 and one other value are the background and the foreground. Any other class is called by its value."""
    if len(values) == 2 and 0 in values:
        return "background" if value == values[0] else "foreground"
    return str(value_of(value, reading))


def void_to_write(targets: dict[int, int], stored_void: Collection[int], reading: Reading) -> int:
    """What a written mask holds where there is no class: what the labels hold there, or else a spare code."""
    values = set(targets.values())
    if reading != "color":
        return next(code for code in (*stored_void, *_SPARE_NUMBERS) if code not in values)
    # GDAL applies nodata to each band alone, so it must be a level that no class has in any band.
    levels = {value >> shift & 255 for value in values for shift in (0, 8, 16)}
    greys = [level * GREY for level in (0, *range(255, 0, -1)) if level not in levels]
    greys.sort(key=lambda grey: (grey not in stored_void, grey in targets))
    return next(code for code in (*greys, *stored_void, *_SPARE_COLORS) if code not in values)


def index_by_value(found: FoundClass, data: ClassTable, model: Classes) -> int | None:
    """A class index, IGNORE, or None.

    A value means what it meant in the training labels, before their class file renumbered it. One that this data's own
    class file has set means the model's class with that value.
    """
    # The codes of shapes were never values in a file, so for them the classes' values come first.
    table = (model.table | model.by_value) if model.drawn else (model.by_value | model.table)
    if found.moved:
        index = model.by_value.get(code_of(found.value))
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


Matches = dict[FoundClass, int]
"""The model's class index, or IGNORE, for each class of the data that has one."""


class Aligned(NamedTuple):
    classes: Classes
    """The model's classes, with a table that reads the data's labels."""
    unscored: frozenset[int]
    """The model's classes that this call ignores."""


def align(data: ClassTable, model: Classes, options: DataOptions, remedy: str = _BY_CLASS_FILE) -> Aligned:
    """`remedy` is that for a class that fits none."""
    matches = match_classes(data, model)
    unfit = unfit_classes(data, matches)
    # A stray number in a few masks is those files' fault, which --skip-bad can leave out.
    are_strays = not data.is_drawn and all(found.name is None for found in unfit)
    if unfit and not (options.skip_bad and are_strays):
        raise do_not_fit(data, model, unfit, remedy)

    ignored = {index for index, name in enumerate(model.names) if fold(name) in map(fold, options.ignore)}
    matches = {found: IGNORE if index in ignored else index for found, index in matches.items()}
    unscored = (ignored | _counterparts_of_dropped(data, model)) - {IGNORE, *matches.values()}
    return Aligned(with_matches(data, matches, model.items), frozenset(unscored))


def as_anomalies(data: Classes | None, model: Classes | None) -> Classes:
    """With all of the data's classes beside its background as one. `data` is None where no image has a label."""
    data = data or Classes(items=(Class(name=BACKGROUNDS[0], value=0, color="#000000"),), table={0: 0})
    if data.background == IGNORE:
        raise notes.stop("classes", "Anomalies need labels with a background. Give one class that name in --classes.")
    table = {code: index if index == IGNORE else int(index != data.background) for code, index in data.table.items()}
    good, odd, void = ("#000000", "#ffffff", "#808080") if data.reading == "color" else (0, 255, 128)
    items = Class(name=BACKGROUNDS[0], value=good, color="#000000"), Class(name=ANOMALY, value=odd, color="#e6194b")
    return data.replace(items=model.items if model else items, table=table, void=model.void if model else void)


def match_classes(data: ClassTable, model: Classes) -> Matches:
    named = _by_name(data, model)
    matches = named | _by_value(data, model, named)
    _ask_about_255(data, model, matches)
    unfit = unfit_classes(data, matches)
    if len(unfit) == 1:
        index = index_of_the_object(unfit[0], data, model)
        if index is not None and index not in matches.values():
            matches[unfit[0]] = index
    _tell_of_changed_values(matches, model)
    _warn_of_guesses({found: index for found, index in matches.items() if found not in named}, model)
    return matches


def unfit_classes(data: ClassTable, matches: Matches) -> list[FoundClass]:
    """A class that is only listed, and has no pixel, needs no match."""
    return [found for found in data.found if found.present and found not in matches]


def with_matches(data: ClassTable, matches: Matches, items: tuple[Class, ...]) -> Classes:
    """`items`, with a table from the data's codes to them. A class without a match is left out of the table."""
    index_of = {index: matches[found] for index, found in enumerate(data.found) if found in matches}
    index_of[IGNORE] = IGNORE
    table = {code: index_of[index] for code, index in data.classes.table.items() if index in index_of}
    return data.classes.replace(items=items, table=table)


def _by_name(data: ClassTable, model: Classes) -> Matches:
    if names_are_values(data, model):
        return _by_numbers_as_names(data, model)
    indices = {found: index_by_name(found, data, model) for found in data.found}
    return {found: index for found, index in indices.items() if index is not None}


def _by_numbers_as_names(data: ClassTable, model: Classes) -> Matches:
    """Shapes called `2`, `3` and `4` got the values 1 to 3, so a mask of 2 and 3 could hold either."""
    present = [found for found in data.found if found.present and found.value != 0]
    as_names = {found: model.names.index(str(found.value)) for found in present}
    as_values = {found: index_by_value(found, data, model) for found in present}
    if None not in as_values.values() and as_values != as_names:
        message = (
            f"The values {some(found.value for found in present)} could be the names or the values of the classes "
            f"{some(map(_shown, model.items[1:]), _MAX_LISTED)}. Put a classes.txt with each value and name beside them."
        )
        raise notes.stop("ambiguous", message)
    return as_names


def _by_value(data: ClassTable, model: Classes, named: Matches) -> Matches:
    numbered_alike = all(index_by_value(found, data, model) == index for found, index in named.items())
    matches = {}
    for found in data.found:
        index = index_by_value(found, data, model)
        if found in named or index is None:
            continue
        is_taken = index in named.values() and not merges_values(model, index)
        if found.moved or (not is_taken and value_decides(found, index, data, model, numbered_alike=numbered_alike)):
            matches[found] = index
    return matches


def value_decides(found: FoundClass, index: int, data: ClassTable, model: Classes, *, numbered_alike: bool) -> bool:
    """Whether having the same value makes two classes one, where no name does.

    `numbered_alike` is false once a name has shown that the data numbers its classes otherwise.
    """
    item = None if index == IGNORE else model.items[index]
    if code_of(found.value) == 0 and any(fold(name or "") in BACKGROUNDS for name in (found.name, item and item.name)):
        return True  # `ground` and `background`.
    if data.is_drawn or is_recoloured(data, model):
        return False  # We made the values of shapes up.
    if item is None:  # It meant no label in training.
        return numbered_alike or found.name is None
    has_two_names = found.name is not None and not is_placeholder(item, model)
    if has_two_names and not merges_values(model, index):
        return False
    return numbered_alike or code_of(found.value) == 0


def merges_values(model: Classes, index: int) -> bool:
    """Whether training read several values as this class, as `truck` and `car`, and so lost all names but one."""
    return index == IGNORE or (not model.drawn and list(model.table.values()).count(index) > 1)


def _counterparts_of_dropped(data: ClassTable, model: Classes) -> set[int]:
    indices = set()
    for found in data.dropped:
        index = index_by_name(found, data, model)
        by_value = index_by_value(found, data, model)
        if index is None and by_value is not None and value_decides(found, by_value, data, model, numbered_alike=True):
            index = by_value
        if index is not None:
            indices.add(index)
    return indices


def _ask_about_255(data: ClassTable, model: Classes, matches: Matches) -> None:
    """Masks of 0 and 255, for a model whose training masks had 255 for "no label"."""
    present = [found for found in data.found if found.present]
    if [found.value for found in present] != [0, 255] or matches.get(present[1]) != IGNORE:
        return
    if len(model) > 2 and any(found.name for found in data.found):  # Their class file has no class for 255 either.
        return
    message = (
        "These masks contain 0 and 255, and in the model's training 255 meant no label. If it does here too, pass "
        f"--ignore 255. If it is a class, pass --classes with a file of a line such as `255 -> {model.items[-1].value}`."
    )
    raise notes.stop("ambiguous", message)


def _tell_of_changed_values(matches: Matches, model: Classes) -> None:
    changed = [
        _pairing(found, index, model)
        for found, index in matches.items()
        if found.present and (index == IGNORE or model.items[index].value != found.value)
    ]
    if changed:
        notes.assume(f"Classes are matched by name, then by value: {some(changed, 12)}.")


def _warn_of_guesses(by_value: Matches, model: Classes) -> None:
    """Where the two have different names, or where the model's value is one that we made up for shapes."""
    guesses = []
    for found, index in by_value.items():
        if not found.present or found.moved or index == IGNORE or len(model) == 2:
            continue
        has_two_names = found.name is not None and not is_placeholder(model.items[index], model)
        if has_two_names or (model.drawn and code_of(found.value) != 0):
            guesses.append(_pairing(found, index, model))
    if guesses:
        message = f"These classes have no name in common, so they are matched by value: {some(guesses, 12)}."
        notes.warn(
            "classes", f"{message} If that is wrong, so are the scores: give them the same names in a class file."
        )


def _pairing(found: FoundClass, index: int, model: Classes) -> str:
    return f"{_shown(found)} as {'no label' if index == IGNORE else _shown(model.items[index])}"


def _shown(item: FoundClass | Class) -> str:
    return str(item.value) if item.name in (None, str(item.value)) else f"{item.name} ({item.value})"


def do_not_fit(
    data: ClassTable, model: Classes, unfit: list[FoundClass], remedy: str, sides: tuple[str, str] = ("data", "model")
) -> DataError:
    shown = some(map(_shown, unfit), 12)
    if all(found.name is None for found in unfit):
        sentences = [f"The masks contain {count(len(unfit), 'value')} of no known class: {shown}."]
    else:
        sentences = [f"The classes differ. No match for: {shown}."]
    if is_recoloured(data, model):
        sentences.append("The palette has the same colours at other indices, so it may number the classes differently.")
    ours, theirs = sides
    sentences.append(f"Classes of the {ours}: {some((_shown(one) for one in data.found if one.present), _MAX_LISTED)}.")
    sentences.append(f"Classes of the {theirs}: {some(map(_shown, model.items), _MAX_LISTED)}.")
    return notes.stop("classes", " ".join([*sentences, remedy]))
