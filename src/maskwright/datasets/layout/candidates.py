"""Every label that could be each image's, and what is wrong with the labels that fit none or several."""

from collections import defaultdict
from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.globs import suggest_flags
from maskwright.datasets.layout.owners import with_owners
from maskwright.datasets.layout.pictures import Pictures, may_pair_by_position
from maskwright.datasets.layout.position import images_under
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Sources

Candidates = dict[Path, list[Label]]
"""By image."""


def find_candidates(pictures: Pictures, drawings: Drawings, notes: Notes, *, images_chosen: bool) -> Candidates:
    """With `images_chosen` by a flag, labels of other images are no fault."""
    labels = {path: Label(path) for path in pictures.masks} | drawings.by_file
    images = list(pictures.images)
    matches = with_owners(pictures.matches, pictures.masks, images, notes.root)
    candidates: Candidates = defaultdict(list)
    if may_pair_by_position(matches):
        matches = _pair_by_position(labels, pictures.images, candidates, notes, images_chosen=images_chosen)
    for path, fits in matches.items():
        if len(fits) == 1:
            candidates[fits[0]].append(labels[path])
    drawings.pair_listed(images, candidates, notes, chosen=images_chosen)

    _report_contested({path: fits for path, fits in matches.items() if len(fits) > 1}, len(labels), notes)
    orphans = [path for path, fits in matches.items() if not fits]
    _report_orphans(orphans, candidates, notes, images_chosen=images_chosen)
    return candidates


def _pair_by_position(
    labels: dict[Path, Label], images: dict[Path, Sources], candidates: Candidates, notes: Notes, *, images_chosen: bool
) -> dict[Path, list[Path]]:
    """Shapes label every image under them, and so does a mask if the images were chosen. Gives the other labels' fits."""
    others = {}
    for path, label in labels.items():
        fits = images_under(label, list(images.values()))
        if fits and (label.shapes is not None or images_chosen):
            notes.assume(f"{notes.name(path)} labels every image that it overlaps on the map.")
        elif len(fits) != 1:
            others[path] = fits
            continue
        for image in fits:
            candidates[image].append(label)
    return others


def _report_contested(contested: dict[Path, list[Path]], labels: int, notes: Notes) -> None:
    """Labels that fit several images. If most do, there are several sets of images."""
    if len(contested) > labels / 2:
        rivals = [(label, image) for label, fits in contested.items() for image in fits]
        message = f"Several images fit each label. {suggest_flags('--images', rivals, notes)}"
        raise notes.stop("ambiguous", message, *next(iter(contested.values())))
    for label, fits in contested.items():
        message = "Several images have this label's name. Keep one, or choose with --images."
        notes.error("duplicate", message, label, *fits)


def _report_orphans(orphans: list[Path], candidates: Candidates, notes: Notes, *, images_chosen: bool) -> None:
    harmless = orphans if images_chosen else _of_another_kind(orphans, candidates, notes.root)
    if harmless:
        notes.leave_out("label(s) of no chosen image", *harmless)
        example = notes.name(harmless[0])
        notes.assume(f"Left out {count(len(harmless), 'label')} of no chosen image, such as {example}.")
    unexplained = sorted(set(orphans) - set(harmless))
    if unexplained:
        message = f"{count(len(unexplained), 'label')} with no image of that name. Add or rename the images."
        notes.error("unpaired", message, *unexplained)


def _of_another_kind(orphans: list[Path], candidates: Candidates, root: Path) -> list[Path]:
    """Instance, edge or key-point labels, in folders from which no label is used."""
    in_use = {path_words.folder_pattern(label.path, root) for labels in candidates.values() for label in labels}
    if not in_use:
        return []
    secondary = [path for path in orphans if path_words.words_in(path, root) & {*path_words.SECONDARY, "keypoints"}]
    return [path for path in secondary if path_words.folder_pattern(path, root) not in in_use]
