"""The value that each code ends up as, after a class file's merges and renumbering."""

from collections.abc import Collection

from maskwright.datasets.classes.class_files import Entry, parse_color
from maskwright.datasets.classes.names import Entries
from maskwright.datasets.text import fold
from maskwright.errors import some
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import TRANSPARENT, WHITE, Classes, Reading


def moved_values(entries: Entries, notes: Notes, *, merge_names: bool) -> dict[int, int]:
    """All moves happen at once, so `1 -> 2` and `2 -> 1` swap. With `merge_names`, codes of one name become the first."""
    value_of_name: dict[str, int] = {}
    for code, entry in entries.items():
        if entry.name and not isinstance(entry.to, str):
            value_of_name.setdefault(fold(entry.name), code if entry.to is None else entry.to)
    targets = {}
    for code, entry in entries.items():
        if isinstance(entry.to, int):
            targets[code] = entry.to
        elif entry.to is not None:
            color = parse_color(entry.to)
            targets[code] = value_of_name.setdefault(fold(entry.to), code) if color is None else color
        elif entry.name and merge_names:
            targets[code] = value_of_name[fold(entry.name)]
        else:
            targets[code] = code
    moved = [f"{entries[code].name or code} as {target}" for code, target in targets.items() if code != target]
    if moved:
        notes.assume(f"--classes reads {some(moved, 12)}.")
    return targets


def place_transparent(
    targets: dict[int, int],
    entries: Entries,
    ignored: Collection[int],
    reading: Reading,
    expected: Classes | None,
    notes: Notes,
) -> None:
    """Transparency around strokes is their background. Beside a background of 0 it is no label."""
    if 0 in ignored or (0 in targets and len(targets) > 1):
        notes.assume("Transparent mask pixels have no label, because the background has a value of its own.")
        return
    if expected and _had_a_background_of_its_own(expected, targets):
        message = "Transparent mask pixels have no label, because the background had a value of its own in training."
        notes.warn("classes", f"{message} If they are the background, save the masks without transparency.")
        return
    notes.assume("Transparent mask pixels are the background.")
    targets[TRANSPARENT] = 0
    entries[TRANSPARENT] = Entry("background")
    if 0 in targets:  # Black strokes on nothing.
        targets[0] = WHITE if reading == "color" else 255


def _had_a_background_of_its_own(expected: Classes, codes: Collection[int]) -> bool:
    """Whether these could be training masks of several classes that only happen to lack the background."""
    return len(expected) > 2 and TRANSPARENT not in expected.table and expected.table.keys() >= {0, *codes}
