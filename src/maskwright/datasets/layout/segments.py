"""Labels of volumes that name their segments, and the DICOM series that a label belongs to."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from maskwright.datasets.layout.listing import is_picture
from maskwright.datasets.layout.owners import Matches
from maskwright.errors import FileError
from maskwright.rasters.base import naming_errors
from maskwright.rasters.raster import grid_of
from maskwright.rasters.volume_labels import segment_names
from maskwright.schema.catalog import Notes
from maskwright.schema.mask_forms import Segments
from maskwright.schema.sample import Label
from maskwright.volumes.dicom_files import header_of, is_dicom_label, slices_in
from maskwright.volumes.dicom_labels import DicomLabel
from maskwright.volumes.positions import are_same


def with_segments(labels: Mapping[Path, Label], notes: Notes) -> dict[Path, Label]:
    """Each file numbers its segments anew, so they are classes by their names."""
    read = {}
    for key, label in labels.items():
        try:
            names = segment_names(label.path) if label.is_plain_mask else None
        except FileError as error:
            notes.unreadable(error)
        else:
            read[key] = label if names is None else replace(label, form=Segments(names))

    named = [label.path for label in read.values() if isinstance(label.form, Segments)]
    numbered = [label.path for label in read.values() if label.is_plain_mask]
    if named and numbered:
        message = "Some labels name their segments, and others only hold numbers. Export all alike, or use --masks."
        raise notes.stop("ambiguous", message, named[0], numbered[0])
    if named:
        notes.assume("Each segment is the class of its name.")
    return read


def declared_segments(labels: Iterable[Label]) -> list[str]:
    """In the order of the file that has the most."""
    lists = [label.form.names for label in labels if isinstance(label.form, Segments)]
    return list(dict.fromkeys(name for names in sorted(lists, key=len, reverse=True) for name in names))


def with_series_of_labels(matches: Matches, images: Iterable[Path]) -> Matches:
    """A SEG or an RTSTRUCT says which series it was drawn on. Any label may lie among the slices of its own."""
    series = {image for image in images if not is_picture(image) and image.is_dir()}
    if not series:
        return matches
    by_uid = defaultdict(list)
    for folder in sorted(series):
        header = next(filter(None, map(header_of, slices_in(folder))))
        by_uid[header.series].append(folder)

    found = {}
    for label, by_name in matches.items():
        drawn_on = [folder for uid in sorted(_series_of(label)) for folder in by_uid[uid]]
        around = [label.parent] if label.parent in series else []
        found[label] = drawn_on if len(drawn_on) == 1 else by_name or around or drawn_on
    return found


def with_lone_volume(matches: Matches, images: Collection[Path]) -> Matches:
    """Beside one volume, a label on its grid is its own, unless a number in its name may be that of another case."""
    grid = grid_of(next(iter(images))) if len(images) == 1 and not all(map(is_picture, images)) else None
    if grid is None:
        return matches

    def is_its_own(label: Path) -> bool:
        its_grid = None if any(map(str.isdecimal, label.name)) else grid_of(label)
        return its_grid is not None and are_same(grid, its_grid)

    return {label: fits or (list(images) if is_its_own(label) else []) for label, fits in matches.items()}


def _series_of(label: Path) -> set[str]:
    with suppress(FileError), naming_errors(label):  # The scan names the file and the cause.
        if is_dicom_label(label):
            return DicomLabel(label).series
    return set()
