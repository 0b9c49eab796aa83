"""The steps of each browser tab, and which of them undo and redo take next."""

from bisect import insort
from collections import defaultdict

from maskwright.schema.painting import ClassChange, Stroke

_EDITS = {
    "delete-object": "deleting an object",
    "merge-objects": "merging objects",
    "split-object": "splitting an object",
    "reclass-object": "an object's new class",
}


class History:
    """An index of stored steps. It holds nothing that their files do not."""

    def __init__(self) -> None:
        self.steps: dict[int, Stroke | ClassChange] = {}
        self.by_id: dict[str, Stroke | ClassChange] = {}
        """What each action made, undid or redid."""
        self._by_tab: dict[str, list[int]] = defaultdict(list)

    def note(self, number: int, step: Stroke | ClassChange) -> None:
        is_new = number not in self.steps
        self.steps[number] = step
        self.by_id.update(dict.fromkeys((step.id, *step.toggled_by), step))
        if is_new and step.tab:
            insort(self._by_tab[step.tab], number)

    def to_undo(self, tab: str) -> int | None:
        return next((number for number in reversed(self._by_tab.get(tab, [])) if not self.steps[number].undone), None)

    def to_redo(self, tab: str) -> int | None:
        """The step that was undone last, unless the tab has done something new since."""
        numbers = self._by_tab.get(tab, [])
        return next((n for n in numbers if self.steps[n].undone and self.steps[n].undone_after >= numbers[-1]), None)


def label_of(step: Stroke | ClassChange) -> str:
    """Completes "Undo"."""
    if isinstance(step, Stroke):
        by_tool = {"brush": "a stroke", "polygon": "a polygon", "fill": "a fill"}[step.tool]
        by_origin = {"click": "an outline", "model": "accepting the prediction"}.get(step.origin)
        return _EDITS[step.edit] if step.edit else by_origin or (by_tool if step.number else "erasing")
    before, after = step.before, step.after
    if before is None:
        return f"adding “{after.name}”"
    if before.deleted != after.deleted:
        return f"{'deleting' if after.deleted else 'restoring'} “{after.name}”"
    return f"renaming “{before.name}”" if before.name != after.name else f"the colour of “{after.name}”"
