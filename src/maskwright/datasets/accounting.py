"""Every file of a data set is used, or left out for a stated reason."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.content import spread_over
from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.layout.looks import look_of_files
from maskwright.datasets.shapes.unread import describe_unread
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.sample import Sample

_FILES_LOOKED_AT = 3


def account_for_files(files: Sequence[Path], samples: Sequence[Sample], options: DataOptions, notes: Notes) -> None:
    """Give `notes` a reason for each file that no sample uses."""
    used = {path for sample in samples for path in sample.sources.files}
    unexplained = [path for path in files if path not in used and path not in notes.consulted]
    unexplained = [path for path in unexplained if path not in notes.left_out]
    in_problems = {name for problem in notes.problems for name in problem.files}
    notes.leave_out("file(s) with a problem, as named below", *(p for p in unexplained if notes.name(p) in in_problems))
    unexplained = [path for path in unexplained if path not in notes.left_out]

    pictures = [path for path in unexplained if is_raster(path)]
    others = [path for path in unexplained if not is_raster(path)]
    if options.images or options.masks:
        notes.leave_out("picture(s) that --images or --masks does not name", *pictures)
    notes.leave_out("picture(s) whose image or label is left out", *pictures)
    for description, paths in unread_labels(others, notes.root).items():
        notes.leave_out("label(s) in a form that is not used", *paths)
        if not options.masks:
            notes.warn("unsupported", description, *paths)
    notes.leave_out("other file(s), neither picture nor label", *others)


def unread_labels(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """The files that look like labels in a format that is not read, by what they are and what to export instead.

    Of many files of one type in like folders, a few are looked at.
    """
    families = defaultdict(list)
    for path in files:
        families[path_words.folder_pattern(path, root), path.suffix.lower()].append(path)
    found: dict[str, list[Path]] = defaultdict(list)
    for paths in families.values():
        looked_at = {path: describe_unread(path) for path in spread_over(paths, _FILES_LOOKED_AT)}
        descriptions = set(looked_at.values())
        for path in paths:
            is_like_the_rest = len(descriptions) == 1 and len(paths) > 4 * _FILES_LOOKED_AT
            description = next(iter(descriptions)) if is_like_the_rest else describe_unread(path)
            if description:
                found[description].append(path)
    return found


def warn_of_masks_among_images(unlabelled: Sequence[Path], notes: Notes) -> None:
    """Pictures that were taken for images, got no label, and look like masks themselves."""
    by_folder = defaultdict(list)
    for path in unlabelled:
        by_folder[path_words.folder_pattern(path, notes.root), path.suffix.lower()].append(path)
    for paths in spread_over(list(by_folder.values()), 4 * _FILES_LOOKED_AT):
        if look_of_files(paths) == "mask":
            message = (
                "These pictures look like masks, and are not used. If they are the labels, name them with --masks."
            )
            notes.warn("unused-labels", message, *paths)
