"""The classes of predicted masks, aligned to those of their labels."""

from maskwright.datasets.classes.align import Matches, do_not_fit, match_classes, unfit_classes, with_matches
from maskwright.datasets.classes.class_files import Entry
from maskwright.datasets.classes.found import ClassTable, FoundClass
from maskwright.datasets.lone_masks import LoneMasks
from maskwright.errors import some
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import IGNORE, WHITE, Class, Classes, code_of, display_color, is_placeholder


def align_predictions(
    masks: LoneMasks, written: Classes | None, truth: Classes, notes: Notes
) -> tuple[Classes, Classes]:
    """The classes for reading the labels, and the same for reading the predictions.

    `written` are the classes of the model, if `predict` wrote these masks and has left that on record.
    """
    held = {code for mask in masks.facts.values() if not mask.lossy for code in mask.visible_codes.tolist()}
    target = _as_predictions_hold(truth, held)
    if written:
        void = [written.void]
        implied = {
            code_of(c.value): Entry(c.name) for c in written.items if written.drawn or not is_placeholder(c, written)
        }
    else:
        void = [code for code in held if truth.reading != "color" and target.table.get(code) == IGNORE]
        implied = {}
    their_notes = Notes(notes.root)
    try:
        predicted = masks.classes(DataOptions(ignore=tuple(map(str, void))), their_notes, target, implied)
    finally:
        notes.problems += their_notes.problems
    matches = match_classes(predicted, target, notes)
    extra = unfit_classes(predicted, matches)
    if not extra:
        return truth, with_matches(predicted, matches, truth.items)
    if not _are_extra_classes(extra, predicted, matches, truth):
        raise do_not_fit(predicted, truth, extra, notes, are_predictions=True)
    shown = some(found.name or found.value for found in extra)
    notes.warn("values", f"Only the predictions hold {shown}; each scores 0.")
    return _with_extra_classes(truth, predicted, matches, extra)


def _as_predictions_hold(truth: Classes, held: set[int]) -> Classes:
    """Predictions hold the classes' values, after any renumbering. In masks of 0 and 255 alone, 255 is the object."""
    values = {code_of(item.value): index for index, item in enumerate(truth.items)}
    table = {code_of(truth.void): IGNORE} | truth.table | values
    white = WHITE if truth.reading == "color" else 255
    if len(truth) == 2 and held <= {0, 255, WHITE} and table.get(white) == IGNORE:
        del table[white]
    return truth.replace(table=table)


def _are_extra_classes(extra: list[FoundClass], predicted: ClassTable, matches: Matches, truth: Classes) -> bool:
    """A model may predict a class that these labels lack. If nothing fits but the background, it is another encoding."""
    unnamed = [found for found in extra if found.name is None]
    saved_alike = (predicted.classes.reading == "color") == (truth.reading == "color")
    if unnamed and (not saved_alike or any(code_of(found.value) in truth.table for found in unnamed)):
        return False
    others_fit = any(code_of(found.value) != 0 and index != IGNORE for found, index in matches.items())
    return others_fit or len(truth) == 1 or len(extra) == len(unnamed) == 1


def _with_extra_classes(
    truth: Classes, predicted: ClassTable, matches: Matches, extra: list[FoundClass]
) -> tuple[Classes, Classes]:
    color = display_color(len(truth))
    added = {found: Class(name=found.name or str(found.value), value=found.value, color=color) for found in extra}
    items = tuple(sorted([*truth.items, *added.values()], key=lambda item: code_of(item.value)))
    new_index = {IGNORE: IGNORE} | {index: items.index(item) for index, item in enumerate(truth.items)}
    matches = {found: new_index[index] for found, index in matches.items()}
    matches |= {found: items.index(item) for found, item in added.items()}
    table = {code: new_index[index] for code, index in truth.table.items()}
    return truth.replace(items=items, table=table), with_matches(predicted, matches, items)
