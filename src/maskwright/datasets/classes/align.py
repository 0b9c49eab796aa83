"""Reading other data with the classes that a model knows."""

from collections.abc import Sequence
from pathlib import Path

from maskwright.datasets.classes.class_files import Entry
from maskwright.datasets.classes.encoding import Encoding, find_encoding
from maskwright.datasets.classes.names import BACKGROUNDS, choose_entries
from maskwright.datasets.classes.table import ignored_codes, moved_values
from maskwright.datasets.scan.samples import MaskFacts
from maskwright.datasets.text import fold
from maskwright.errors import some
from maskwright.schema.catalog import DataError, DataOptions, Notes
from maskwright.schema.classes import IGNORE, Classes, code_of, value_of


def fit_known_classes(
    known: Classes, masks: Sequence[MaskFacts], options: DataOptions, side_files: list[Path], notes: Notes
) -> Classes:
    """With this call's `--classes` and `--ignore`, and refused if the data disagrees."""
    colors = {code_of(item.value): code_of(item.color) for item in known.items} if known.palette else {}
    ignored, names = ignored_codes(options.ignore, known.reading, colors)
    table = dict(known.table)
    if not known.drawn:
        encoding = Encoding(known.reading, colors=colors)
        encoding.counts.update(code for code, index in table.items() if index != IGNORE)
        chosen, quiet = Path(options.classes) if options.classes else None, Notes(notes.root)
        try:
            entries = choose_entries(chosen, side_files, encoding, set(), quiet)
        except DataError:  # The file does not describe the model's values, so it must describe these masks'.
            void = {*ignored, *(code for code, index in table.items() if index == IGNORE)}
            entries = choose_entries(chosen, side_files, find_encoding(masks, quiet), void, notes)
        if chosen:
            table |= _moves(known, {code: entry for code, entry in entries.items() if code not in ignored}, notes)
        _check_names(known, table, entries, notes)
        _check_palettes(known, table, masks, notes)
    folded = [fold(name) for name in known.names]
    dropped = {folded.index(fold(name)) for name in names if fold(name) in folded}
    if unknown := [name for name in names if fold(name) not in folded and fold(name) not in map(fold, known.drawn)]:
        notes.warn("ignore", f"--ignore {some(unknown)} has no effect: the model has no such class.")
    table = {code: IGNORE if index in dropped else index for code, index in table.items()}
    return known.replace(table=table | dict.fromkeys(ignored, IGNORE), snap=_is_noisy(known, masks, notes))


def _moves(known: Classes, entries: dict[int, Entry], notes: Notes) -> dict[int, int]:
    """The class index of each code that a class file merges, renumbers or ignores."""
    by_name = {fold(name): index for index, name in enumerate(known.names)}
    by_value = {code_of(item.value): index for index, item in enumerate(known.items)}
    moves = {code: IGNORE for code, entry in entries.items() if entry.ignore}
    kept = {code: entry for code, entry in sorted(entries.items()) if not entry.ignore}
    for code, value in moved_values(kept, Notes(notes.root), merge_names=True).items():
        target = kept[code].to
        if isinstance(target, str) and fold(target) in by_name:
            moves[code] = by_name[fold(target)]
        elif target is None and (value == code or code in known.table):
            continue
        elif value in by_value and (value != code or not isinstance(target, str) or target.startswith("#")):
            moves[code] = by_value[value]
        elif known.table.get(code) != IGNORE:
            raise notes.stop(
                "classes",
                f"--classes reads {value_of(code, known.reading)} as {target or value}, which is no class of the model. "
                f"Choose from {some(known.names, 30)}, or their values.",
            )
    if changed := [code for code, index in moves.items() if index != known.table.get(code)]:
        names = [*known.names, "no label"]
        notes.assume(f"--classes reads {some(f'{value_of(c, known.reading)} as {names[moves[c]]}' for c in changed)}.")
    return moves


def _check_names(known: Classes, table: dict[int, int], entries: dict[int, Entry], notes: Notes) -> None:
    folded = [fold(name) for name in known.names]
    for code, entry in entries.items():
        index, name = table.get(code, IGNORE), fold(entry.name or "")
        if index != IGNORE and entry.to is None and name in folded and folded[index] != name:
            raise notes.stop(
                "classes",
                f"This data calls {value_of(code, known.reading)} {entry.name!r}, but the model calls it "
                f"{known.names[index]!r}. Renumber the classes as in the training data, with --classes.",
            )


def _check_palettes(known: Classes, table: dict[int, int], masks: Sequence[MaskFacts], notes: Notes) -> None:
    """Only a warning, because a class file may have given the model other colours than its masks had."""
    if not known.palette or known.reading != "index":
        return
    colors = [code_of(item.color) for item in known.items]
    if odd := [
        mask.path
        for mask in masks
        if mask.palette is not None
        and any(
            table.get(code, IGNORE) != IGNORE
            and table[code] == known.table.get(code)
            and colors[table[code]] != mask.palette[code]
            and mask.palette[code] in colors
            for code in mask.codes.tolist()
            if 0 <= code < len(mask.palette)
        )
    ]:
        notes.warn(
            "classes",
            "These masks are read by index, but show a class in the colour that the model gives another. "
            "If they number the classes differently, the scores are wrong: renumber them with --classes.",
            *odd,
        )


def _is_noisy(known: Classes, masks: Sequence[MaskFacts], notes: Notes) -> bool:
    """Clean masks are never snapped, or a 1 among them would pass for noise around 0."""
    if any(mask.lossy for mask in masks):
        return True
    if not known.snap:
        return False
    own = find_encoding(masks, Notes(notes.root))
    return own.snap or len(own.codes) > len(known.table)


def fit_drawn_classes(known: Classes, shapes: tuple, used: set[str], options: DataOptions, notes: Notes) -> Classes:
    """The model's classes with a code for each name among these shapes. Names decide, never numbers."""
    codes = {fold(name): code for name, code in known.drawn.items() if not name.isdecimal()}
    codes |= {fold(known.names[index]): code for code, index in reversed(known.table.items()) if index != IGNORE}
    spare = max(known.table) + 1
    codes |= dict.fromkeys(("__ignore__", *map(fold, options.ignore)), spare)
    codes = dict.fromkeys(BACKGROUNDS, 0) | codes
    called = {name: fold(shapes[1][shapes[0][name]].name or name) for name in used}
    drawn = {name: codes.get(own, known.drawn.get(own)) for name, own in called.items()}
    if unknown := sorted(called[name] for name, code in drawn.items() if code is None):
        raise notes.stop(
            "classes", f"The model does not know the classes {some(unknown)}. Leave them out with --ignore."
        )
    return known.replace(drawn=drawn or known.drawn, table=known.table | {spare: IGNORE})
