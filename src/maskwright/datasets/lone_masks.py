"""Masks that come without their images, as both sides of `score` may. They are read as a data set's masks are."""

from dataclasses import dataclass
from pathlib import Path

from maskwright.datasets.classes.class_files import side_files
from maskwright.datasets.classes.decision import decide_classes
from maskwright.datasets.classes.drawn import Drawn, name_drawn_classes
from maskwright.datasets.classes.found import ClassTable
from maskwright.datasets.classes.names import Entries
from maskwright.datasets.classes.objects import as_numbered, find_numbered_objects
from maskwright.datasets.layout.segments import declared_segments
from maskwright.datasets.layout.sources import with_mask_forms
from maskwright.datasets.scan.facts import MaskFacts
from maskwright.datasets.scan.samples import scan_masks
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import Classes
from maskwright.schema.sample import Label


@dataclass(frozen=True)
class LoneMasks:
    facts: dict[Label, MaskFacts]
    class_files: list[Path]
    drawn: Drawn | None

    def classes(
        self, options: DataOptions, notes: Notes, expected: Classes | None = None, implied: Entries | None = None
    ) -> ClassTable:
        form = next(iter(self.facts)).form
        masks = list(self.facts.values())
        return decide_classes(
            masks, options, self.class_files, notes, drawn=self.drawn, expected=expected, form=form, implied=implied
        )


def read_masks(
    paths: list[Path],
    files: list[Path],
    folder: Path,
    options: DataOptions,
    notes: Notes,
    expected: Classes | None = None,
) -> LoneMasks | None:
    """`files` are all that lie in their `folder`. None if no mask can be read."""
    labels = list(with_mask_forms({path: Label(path) for path in paths}, files, options, notes).values())
    class_files = side_files(files, folder)
    drawn = name_drawn_classes(labels, declared_segments(labels), options.class_file, class_files, notes)
    facts = scan_masks(labels, drawn.codes if drawn else {}, notes)
    plain = [mask for label, mask in facts.items() if label.is_plain_mask]
    numbered = find_numbered_objects(plain, options, class_files, expected, notes)
    if numbered:
        facts = scan_masks([as_numbered(label, numbered) for label in facts], {}, notes)
    return LoneMasks(facts, class_files, drawn) if facts else None
