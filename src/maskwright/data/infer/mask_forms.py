"""Recognising masks that do not hold one value for each class: planes, legends, cut-outs and segments."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskwright.data import notes
from maskwright.data.facts import MaskFacts
from maskwright.data.infer import path_words
from maskwright.data.infer.class_files import Entry, may_list_classes, read_class_file, without_ignore_line
from maskwright.data.infer.pairing import Matches
from maskwright.data.infer.roles import Appearance, appearance_of_region
from maskwright.data.listing import is_image_file, spread_over
from maskwright.data.scan import scan_masks
from maskwright.data.text import fold
from maskwright.errors import FileError, some
from maskwright.io.dicom import DicomLabel, is_dicom_label, series_of
from maskwright.io.masks import mask_kind, opaque_in, segment_names
from maskwright.io.opening import grid_of, is_zarr, open_raster
from maskwright.io.pyramid import at_a_glance
from maskwright.io.raster import Raster, naming_errors
from maskwright.io.volume import VolumeRaster, are_same
from maskwright.schema.classes import BACKGROUNDS, IGNORE_NAME, Reading
from maskwright.schema.sample import Label
from maskwright.schema.spec import Cutout, Layer, Layers, Legend, Planes, Segments
from maskwright.schema.window import blocks, middle
from maskwright.support.files import stem_of

_FILES_LOOKED_AT = 24
_SHARED_BY_SLICES = 0.4
_ONLY_COLORS = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp")
"""Their channels are colours and alpha, so three planes in such a file are read as the colours that they make."""
_OWN_LIST_SUFFIXES = (".yaml", ".yml", ".txt")
_USUAL_VOID = 255
_CUTOUTS_LOOKED_AT = 12
_DIGIT = re.compile(r"\d")


def with_planes(labels: Mapping[Path, Label], *, overlapping: bool) -> dict[Path, Label]:
    """Where classes overlap, a picture's three channels are planes too."""
    masks = [label.path for label in labels.values() if label.is_plain_mask]
    form = find_planes(
        [path for path in masks if overlapping or path.suffix.lower() not in _ONLY_COLORS], overlapping=overlapping
    )
    if form is None or _pages_are_slices(labels):
        return dict(labels)
    rest = "Every pixel is in a plane." if form.complete else "Pixels in no plane are the background, 0."
    notes.assume(f"Masks have a plane for each class, with the values {form.values[0]} to {form.values[-1]}. {rest}")
    return {key: replace(label, form=form) if label.is_plain_mask else label for key, label in labels.items()}


def _pages_are_slices(labels: Mapping[Path, Label]) -> bool:
    """They are if the image is a volume. A mask without its image must show it: neighbouring slices overlap."""
    for key, label in spread_over(list(labels.items()), _FILES_LOOKED_AT):
        with suppress(FileError), open_raster(label.path) as mask:
            if not isinstance(mask, VolumeRaster) or mask.bands > 1:
                return False
            if key != label.path and key.exists():
                return grid_of(key) is not None
            inside = mask.voxels != 0
            if (inside[1:] & inside[:-1]).sum() > _SHARED_BY_SLICES * inside.sum():
                return True
    return False


def find_planes(masks: Sequence[Path], *, overlapping: bool = False) -> Planes | None:
    arrays = []
    are_photos, are_channels = True, overlapping
    for path in spread_over(masks, _FILES_LOOKED_AT):
        try:
            with open_raster(path, pages_as_bands=True) as mask:
                seen = at_a_glance(mask, 1024)
                array = seen.read(middle(blocks(seen.height, seen.width, 1024)))
        except FileError:  # The scan names the file and the cause.
            continue
        highest = array.max()
        if array.shape[2] == 1 or highest not in (0, 1, 255) or not ((array == 0) | (array == highest)).all():
            return None
        arrays.append((array != 0).reshape(-1, array.shape[2]))
        are_photos &= array.dtype == np.uint8 and highest != 1 and not mask.one_bit
        are_channels &= not mask.alpha
    if not arrays or len({array.shape[1] for array in arrays}) > 1:
        return None
    pixels = np.concatenate(arrays)
    is_grey_as_rgb = pixels.shape[1] == 3 and (pixels == pixels[:, :1]).all()
    if is_grey_as_rgb or (are_photos and shows_colors(pixels) and not are_channels):
        return None
    # The first of planes that fill their images is the background, unless classes lie in it.
    first_is_a_class = overlapping and (pixels[:, 0] & pixels[:, 1:].any(1)).any()
    return Planes(pixels.shape[1], complete=bool(pixels.any(1).all() and not first_is_a_class))


def shows_colors(pixels: np.ndarray) -> bool:
    """Whether planes of 0 and 255 are RGB, or have alpha last: alpha is opaque under paint, where a class's plane is not."""
    if pixels.shape[1] not in (2, 4):
        return pixels.shape[1] == 3
    painted, opaque = pixels[:, :-1].any(1), pixels[:, -1]
    return bool((painted & opaque).sum() >= (painted & ~opaque).sum())


def with_legends(labels: Mapping[Path, Label], files: list[Path]) -> dict[Path, Label]:
    """Only where the lists contradict each other. Otherwise the set has one numbering, and is read as any other."""
    masks = {image: label.path for image, label in labels.items() if label.is_plain_mask}
    lists = _lists_of_files(masks, files) or _lists_of_folders(masks, files)
    if len(set(lists.values())) < 2:
        return dict(labels)
    reading = _reading(next(iter(masks.values())))
    legends = {path: _read_legend(path, reading) for path in set(lists.values())}
    if not contradict([legend for legend in legends.values() if legend]):
        return dict(labels)

    notes.assume("The class files number the classes differently, so each mask is read with the one beside it.")
    folders = {path.parent for path in legends}
    notes.consult(*legends, *(path for path in files if path.parent in folders and may_list_classes(path)))
    read = {key: label for key, label in labels.items() if key not in masks}
    for key, mask in masks.items():
        legend = legends.get(lists[key]) if key in lists else None
        if legend:
            read[key] = replace(labels[key], form=legend)
        else:
            message = "Each mask has class names of its own, but no usable list lies beside this one. Add one."
            notes.error("classes", message, mask)
    return {key: read[key] for key in labels if key in read}


def with_names_in_zarr(labels: Mapping[Path, Label]) -> dict[Path, Label]:
    """An OME-Zarr's labels may name their values. That counts only if all do."""
    masks = {key: label for key, label in labels.items() if label.is_plain_mask}
    if not masks or not all(is_zarr(label.path) for label in masks.values()):
        return dict(labels)
    from maskwright.io.ome_zarr import label_names

    names = {key: label_names(label.path) for key, label in masks.items()}
    if not all(names.values()):
        return dict(labels)
    legends = {key: Legend(tuple(({0: BACKGROUNDS[0]} | found).items()), "index") for key, found in names.items()}
    return dict(labels) | {key: replace(masks[key], form=legend) for key, legend in legends.items()}


def _lists_of_folders(masks: Mapping[Path, Path], files: list[Path]) -> dict[Path, Path]:
    """For each mask, the class file in the nearest folder above it that has one. One named for classes comes first."""
    by_folder: dict[Path, Path] = {}
    for path in sorted(
        filter(may_list_classes, files), key=lambda path: not any(w in fold(stem_of(path)) for w in ("class", "label"))
    ):
        by_folder.setdefault(path.parent, path)
    if len(by_folder) < 2:
        return {}
    nearest = {key: next((by_folder[f] for f in mask.parents if f in by_folder), None) for key, mask in masks.items()}
    return {key: path for key, path in nearest.items() if path}


def _lists_of_files(masks: Mapping[Path, Path], files: list[Path]) -> dict[Path, Path]:
    """For each mask, the file of its name or its image's, if such files are lists that start with the background."""
    by_stem = defaultdict(list)
    for path in files:
        if path.suffix.lower() in _OWN_LIST_SUFFIXES:
            by_stem[fold(stem_of(path))].append(path)
    namesakes = {
        key: by_stem.get(fold(stem_of(mask))) or by_stem.get(fold(stem_of(key)), []) for key, mask in masks.items()
    }
    lists = {key: found[0] for key, found in namesakes.items() if len(found) == 1}
    first = _read_legend(next(iter(lists.values())), "index") if lists else None
    return lists if first and fold(first.names[0][1]) in BACKGROUNDS else {}


def _reading(mask: Path) -> Reading:
    try:
        with open_raster(mask) as raster:
            return "color" if mask_kind(raster) == "color" else "index"
    except FileError:
        return "index"


def _read_legend(path: Path, reading: Reading) -> Legend | None:
    try:
        entries = read_class_file(path)
    except FileError:
        return None
    if not all(entry.name for entry in entries):
        return None
    if reading == "color" and all(entry.color is not None for entry in entries):
        return Legend(tuple((entry.color or 0, _name(entry)) for entry in entries), "color")
    entries = without_ignore_line(entries)
    names = {place if entry.value is None else entry.value: _name(entry) for place, entry in enumerate(entries)}
    return Legend(tuple(({0: "background", _USUAL_VOID: IGNORE_NAME} | names).items()), "index")


def _name(entry: Entry) -> str:
    return IGNORE_NAME if entry.ignore else entry.name or ""


def contradict(legends: list[Legend]) -> bool:
    """`cat` as 1 and `dog` as 1 do, and so do `cat` as 1 and as 2. A list that only stops earlier does not."""
    pairs = {(code, fold(name)) for legend in legends for code, name in legend.names if fold(name) not in BACKGROUNDS}
    max_in_one = max((len(legend.names) - len({name for _, name in legend.names}) for legend in legends), default=0)
    repeated_names = len(pairs) - len({name for _, name in pairs})
    return len({code for code, _ in pairs}) < len(pairs) or repeated_names > max_in_one


def with_folder_classes(labels: Mapping[Path, Label]) -> dict[Path, Label]:
    """For `--class-field folder`. A folder whose masks are all empty, such as `good`, is no class."""
    names = _folder_names([label.path for label in labels.values() if label.is_plain_mask])
    facts = scan_masks([Label(path) for path in names], {})
    filled = {names[label.path]: label.path for label, mask in facts.items() if mask.visible_codes.any()}
    if "" in filled:
        message = "No folder names the class of this mask. Move it into one, or leave out --class-field folder."
        raise notes.stop("classes", message, filled[""])
    if filled:
        notes.assume(f"Each mask is one class, named by its folder: {some(sorted(filled), 12)}.")
    forms = {path: Layers((Layer(path, name if name in filled else "background"),)) for path, name in names.items()}
    return {key: replace(label, form=forms.get(label.path, label.form)) for key, label in labels.items()}


def offer_folder_classes(masks: Sequence[MaskFacts]) -> None:
    """For masks of two classes. The folders could as well be sites or cameras, so this is no warning."""
    uses = Counter(_folder_names([mask.path for mask in masks if mask.visible_codes.any()]).values())
    if 2 <= len(uses) < uses.total() and all(name and not _DIGIT.search(name) for name in uses):
        shown = some(sorted(uses), 8)
        notes.assume(f"The masks in {shown} are one class. If each folder is a class, pass --class-field folder.")


def _folder_names(masks: Sequence[Path]) -> dict[Path, str]:
    """What sets each one's folders apart, without words for splits and roles. Numbered folders count only alone."""

    def own_name(folder: str) -> str:
        return "_".join(
            c for c in path_words.chunks(folder) if not path_words.UNTELLING.issuperset(path_words.words(c))
        )

    folders = {path: path_words.folders(path, notes.root()) for path in masks}
    own = {found: [name for name in map(own_name, found) if name] for found in set(folders.values())}
    shared = set.intersection(*map(set, own.values())) if own else set()
    only_shared = all(shared.issuperset(names) for names in own.values())
    for found, names in own.items():
        names = names[-1:] if only_shared else [name for name in names if name not in shared]
        own[found] = [name for name in names if not _DIGIT.search(name)] or names[:1]
    return {path: "_".join(own[found]) for path, found in folders.items()}


def with_cutouts(labels: Mapping[Path, Label]) -> dict[Path, Label]:
    if not are_cutouts([label.path for label in labels.values() if label.is_plain_mask]):
        return dict(labels)
    notes.assume(
        "The masks are cut-outs of photos, so their alpha is the mask. Pixels that are at least half opaque are the object."
    )
    return {key: replace(label, form=Cutout()) if label.is_plain_mask else label for key, label in labels.items()}


def are_cutouts(paths: Sequence[Path]) -> bool:
    """Flat colours on a transparent ground could be classes, so one such file speaks against all."""
    appearances = []
    for path in spread_over(paths, _CUTOUTS_LOOKED_AT):
        try:
            with open_raster(path) as raster:
                if not raster.alpha or raster.dtype.kind != "u":
                    return False
                appearances.append(_appearance_of_opaque_part(raster))
        except FileError:  # The scan names the file and the cause.
            continue
    return "mask" not in appearances and appearances.count("photo") > appearances.count(None)


def _appearance_of_opaque_part(raster: Raster) -> Appearance | None:
    window = middle(blocks(raster.height, raster.width))
    opaque = opaque_in(raster, window)
    if not opaque.any():
        return "blank"
    appearance = appearance_of_region(raster.read(window)[..., :-1], opaque)
    return None if appearance == "photo" and np.all(opaque) else appearance


def with_segments(labels: Mapping[Path, Label]) -> dict[Path, Label]:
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
        message = "Some labels name their segments, and others only contain numbers. Export all alike, or use --masks."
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
    series = {one: uid for one in images if not is_image_file(one) and (uid := series_of(one)) is not None}
    if not series:
        return matches
    by_uid = defaultdict(list)
    for image in sorted(series):
        by_uid[series[image]].append(image)

    found = {}
    for label, by_name in matches.items():
        drawn_on = [folder for uid in sorted(_series_of(label)) for folder in by_uid[uid]]
        around = [label.parent] if label.parent in series else []
        found[label] = drawn_on if len(drawn_on) == 1 else by_name or around or drawn_on
    return found


def with_lone_volume(matches: Matches, images: Collection[Path]) -> Matches:
    """Beside one volume, a label on its grid is its own, unless a number in its name may be that of another case."""
    grid = grid_of(next(iter(images))) if len(images) == 1 and not all(map(is_image_file, images)) else None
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
