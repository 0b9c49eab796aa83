"""The classes of predicted masks, aligned to those of their labels."""

from collections.abc import Sequence
from pathlib import Path

from maskwright.datasets.classes.align import Matches, do_not_fit, match_classes, unfit_classes, with_matches
from maskwright.datasets.classes.class_files import side_files
from maskwright.datasets.classes.decision import decide_classes
from maskwright.datasets.classes.table import ClassTable, FoundClass
from maskwright.datasets.scan.facts import MaskFacts
from maskwright.errors import some
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import IGNORE, Class, Classes, code_of, display_color


def align_predictions(
    masks: Sequence[MaskFacts], files: list[Path], folder: Path, truth: Classes, notes: Notes
) -> tuple[Classes, Classes]:
    """The classes for reading the labels, and the same for reading the predictions. `files` lie in `folder`."""
    target = _as_predictions_hold(truth, masks)
    ignored = {code for mask in masks for code in mask.visible_codes.tolist() if target.table.get(code) == IGNORE}
    options = DataOptions(ignore=tuple(map(str, ignored)) if truth.reading != "color" else ())
    own_notes = Notes(notes.root)
    try:
        predicted = decide_classes(masks, options, side_files(files, folder), own_notes, expected=target)
    finally:
        notes.problems += [problem for problem in own_notes.problems if problem.kind != "ignore"]
    matches = match_classes(predicted, target, notes)
    extra = unfit_classes(predicted, matches)
    if not extra:
        return truth, with_matches(predicted, matches, truth.items)
    if not _are_extra_classes(extra, predicted, matches, truth):
        raise do_not_fit(predicted, truth, extra, notes, ("predictions", "labels"))
    shown = some(found.name or found.value for found in extra)
    notes.warn("values", f"Only the predictions hold {shown}; each scores 0.")
    return _with_extra_classes(truth, predicted, matches, extra)


def _as_predictions_hold(truth: Classes, masks: Sequence[MaskFacts]) -> Classes:
    """Predictions hold the classes' values, after any renumbering. In masks of 0 and 255 alone, 255 is the object."""
    values = {code_of(item.value): index for index, item in enumerate(truth.items)}
    table = {code_of(truth.void): IGNORE} | truth.table | values
    held = {code for mask in masks if not mask.lossy for code in mask.visible_codes.tolist()}
    if len(truth) == 2 and held <= {0, 255} and table.get(255) == IGNORE:
        del table[255]
    return truth.replace(table=table)


def _are_extra_classes(extra: list[FoundClass], predicted: ClassTable, matches: Matches, truth: Classes) -> bool:
    """A model may predict a class that these labels lack. If nothing fits but the background, it is another encoding."""
    if (predicted.classes.reading == "color") != (truth.reading == "color") and any(not one.name for one in extra):
        return False
    others_fit = any(code_of(found.value) != 0 and index != IGNORE for found, index in matches.items())
    one_stray_value = len(extra) == 1 and extra[0].name is None and len(truth) > 2 and extra[0].value != 255
    return others_fit or one_stray_value or len(truth) == 1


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
