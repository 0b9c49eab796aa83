"""Masks that `predict` wrote into a data set's folder. They are no labels, until someone has corrected them."""

from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.listing import is_raster
from maskwright.errors import count
from maskwright.runs.ledger import Ledger
from maskwright.schema.catalog import Notes

UNEDITED = "unedited mask(s) from `predict`"
"""The reason for which they are left out."""


def without_own_predictions(files: list[Path], chosen_labels: list[Path], notes: Notes) -> list[Path]:
    """Those that `--masks` names stay, with a warning."""
    predicted, corrected = _from_predict([*files, *chosen_labels], notes.root)
    if corrected:
        example = notes.name(corrected[0])
        notes.assume(f"Took {count(len(corrected), 'edited mask')} from `predict` for labels, such as {example}.")
    chosen = sorted(predicted.intersection(chosen_labels))
    if chosen:
        message = "These labels are a model's own unedited predictions, so scores on them measure agreement with it."
        notes.warn("predictions", message, *chosen)
    unchosen = predicted.difference(chosen)
    if unchosen:
        left_out = sorted(unchosen)
        notes.leave_out(UNEDITED, *left_out)
        example = notes.name(left_out[0])
        notes.assume(f"Left out {count(len(left_out), 'unedited mask')} that `predict` wrote, such as {example}.")
    return [path for path in files if path not in unchosen]


def _from_predict(files: list[Path], root: Path) -> tuple[set[Path], list[Path]]:
    """The masks that are as it wrote them, and those that have changed since."""
    rasters = list(dict.fromkeys(filter(is_raster, files)))
    one_in_each_folder = {path.parent: path for path in rasters}.values()
    folders = {
        folder for path in one_in_each_folder for folder in path.parents[: len(path_words.folders(path, root)) + 1]
    }
    ledgers = [Ledger(folder) for folder in folders if Ledger.is_in(folder)]
    listed = [(path, ledger) for ledger in ledgers for path in rasters if ledger.lists(path)]
    unedited = {path for path, ledger in listed if ledger.origins(path)}
    return unedited, [path for path, _ in listed if path not in unedited]
