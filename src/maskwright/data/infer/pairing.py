"""Pairing labels with images: by name, and by the folder of their case.

Names are compared in the rounds of `Round`, each only for the labels that are still unpaired.
Folders decide between equal names.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from maskwright.data.formats.base import file_name, listed_path
from maskwright.data.infer import path_words
from maskwright.data.listing import is_raster
from maskwright.data.text import fold
from maskwright.io.dicom import is_dicom_label
from maskwright.support.files import NAMES_KEPT, stem_of, suffix_of, with_suffix

FEW_FILES = 4
"""Among so few, nothing can be told from how often a part recurs."""
_MAX_MARKERS = 6
"""A marker is on at least one in so many files of its family, so a family may have several: `_left`, `_right`."""
_NOT_A_PLACE = path_words.UNTELLING | {"tr", "ts"}
_UPLOAD_PREFIX = re.compile(r"([0-9a-f]{8})(?:(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})?(?:-|__)(?=.)")
"""Label Studio puts a random prefix before the name of each file that is uploaded."""
_MAX_NAMESAKES = 64
"""With more, only the label's own place is searched, so that the time stays linear."""
Matches = dict[Path, list[Path]]
"""The images that fit each label."""
Name = tuple[str, ...]
_MAX_IN_A_CASE = 12
_MIN_FRACTION = 0.1
"""Fewer masks than this that fit no name are slips, and no layout."""


class Round(IntEnum):
    """Each round disregards more of a name than the one before."""

    EXACT = 0
    WITHOUT_USUAL_WORDS = 1
    """`a_mask` is `a`."""
    WITHOUT_MARKERS = 2
    """`a_1stHO` is `a`."""
    WITHOUT_MARKERS_INSIDE_CHUNKS = 3
    """`t001` is `001`."""
    WITHOUT_LEADING_ZEROS = 4
    """`001` is `1`."""


class Key(NamedTuple):
    text: str
    lost_a_marker: bool = False


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    chunks: tuple[str, ...]
    place: tuple[str, ...]
    """The words of its folders that tell neither role nor split: `tile`, `1` for `train/Tile 1/masks`."""
    split: str | None
    family: Hashable
    """Shared by files with one suffix in folders that are named alike."""

    @classmethod
    def of(cls, path: Path, root: Path) -> "File":
        return cls(
            path,
            chunks=path_words.chunks(stem_of(path)),
            place=_place(path_words.folders(path, root)),
            split=path_words.split_of_folders(path, root) or path_words.split_named(stem_of(path)),
            family=(path_words.folder_pattern(path, root), suffix_of(path).lower()),
        )

    @property
    def parts(self) -> set[str]:
        """The chunks of its name, and the words in them."""
        return set(map(fold, self.chunks)).union(*map(path_words.words, self.chunks))


@lru_cache(NAMES_KEPT)
def _place(folders: Name) -> Name:
    return tuple(word for folder in folders for word in path_words.all_words(folder) if word not in _NOT_A_PLACE)


@lru_cache(NAMES_KEPT)
def _unusual_words(chunk: str) -> Name:
    return tuple(word for word in path_words.words(chunk) if word not in path_words.KNOWN)


class Side:
    """The images, or the labels."""

    def __init__(self, paths: Iterable[Path], root: Path, *, are_images: bool) -> None:
        self.files = [File.of(path, root) for path in paths]
        self._are_images = are_images
        self._family_sizes = Counter(file.family for file in self.files)
        self.place_words = {word for place in {file.place for file in self.files} for word in place}

    @cached_property
    def _uses(self) -> dict[Hashable, Counter[str]]:
        """By family. Names that pair as they are need none of this."""
        uses: dict[Hashable, Counter[str]] = defaultdict(Counter)
        for file in self.files:
            uses[file.family].update(file.parts)
        return uses

    @cached_property
    def vocabulary(self) -> set[str]:
        return set().union(*self._uses.values())

    @cached_property
    def _are_bands(self) -> bool:
        """Each file has the name of a band, and those recur: the 2 of `T2` then numbers no image."""
        names = [next(filter(path_words.BAND.fullmatch, map(fold, file.chunks[::-1])), None) for file in self.files]
        return self._are_images and all(names) and len(set(names)) <= len(names) / 2

    def is_marker(self, part: str, file: File, other: "Side") -> bool:
        """A part that recurs on this side and never occurs on the other, as `vessels` in `1_vessels`, `2_vessels`.

        A number is one only if every image has it, as in `case_1_0000`. If labels could lose a number too,
        `tile1_5` would meet `tile2_5`.
        """
        if part in other.vocabulary:
            return False
        family_size, uses = self._family_sizes[file.family], self._uses[file.family][part]
        if part.isdigit():
            return self._are_images and family_size > 1 and uses == family_size
        return family_size <= FEW_FILES or uses >= max(2, family_size / _MAX_MARKERS)

    def key(self, file: File, round_: Round, other: "Side") -> Key:
        """The name as this round compares it."""
        if round_ == Round.EXACT:
            return Key(fold(stem_of(file.path)))
        unusual: list[str] = []
        kept: list[str] = []
        for chunk in file.chunks:
            words = _unusual_words(chunk)
            unusual += words
            kept += self._without_markers(chunk, words, file, round_, other)
        return Key(_spelling(kept, without_zeros=round_ == Round.WITHOUT_LEADING_ZEROS), lost_a_marker=kept != unusual)

    def _without_markers(self, chunk: str, words: Name, file: File, round_: Round, other: "Side") -> Sequence[str]:
        """A chunk is not dropped whole if it is all of the name, or holds a number that the other side has too."""
        if round_ < Round.WITHOUT_MARKERS:
            return words
        is_band = self._are_bands and path_words.BAND.fullmatch(fold(chunk))
        looks_inside = round_ >= Round.WITHOUT_MARKERS_INSIDE_CHUNKS and not is_band
        is_needed = len(file.chunks) == 1 or (
            looks_inside and any(word.isdigit() and len(word) > 1 and word in other.vocabulary for word in words)
        )
        if not is_needed and self.is_marker(fold(chunk), file, other):
            return []
        if looks_inside:
            return [word for word in words if not self.is_marker(word, file, other)]
        return words


def _spelling(words: list[str], *, without_zeros: bool) -> str:
    """Numbers are set off, so that `1_23` and `12_3` stay apart."""
    return "".join([f"/{word.lstrip('0') if without_zeros else word}/" if word.isdigit() else word for word in words])


def has_upload_prefixes(names: Iterable[str]) -> bool:
    """Whether the names start like `5e2cfa6e-a.jpg`. If all start like `20240131-a.jpg`, those are dates."""
    matches = (_UPLOAD_PREFIX.match(file_name(name)) for name in names)
    return any(match and not match[1].isdecimal() for match in matches)


def _as_uploaded(stem: str) -> str:
    """An upload turns `my cat (2)` into `my_cat_2`."""
    return re.sub(r"[^-\w.]", "", stem.strip().replace(" ", "_"))


def _without_prefix(stem: str) -> str:
    match = _UPLOAD_PREFIX.match(stem)
    return stem[match.end() :] if match else stem


class ImageIndex:
    def __init__(self, images: list[Path], root: Path) -> None:
        self._root = root
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[fold(image.stem)].append(image)

    def named(self, name: str, file: Path, *, has_prefix: bool | None = None) -> list[Path]:
        """The images that fit a name in `file` equally well.

        If it is known whether the name `has_prefix`, it was uploaded: `5e2cfa6e-my_cat.jpg` is then `my cat.jpg`, and
        the reverse. It is never `77aa01bc-my_cat.jpg`.
        """
        by_stem = self._by_stem if has_prefix is None else self._by_upload[has_prefix]
        for listed in (PurePosixPath(fold(str(listed_path(name)))), PurePosixPath(fold(unquote(name)))):
            for stem in _possible_stems(listed):
                key = stem if has_prefix is None else _as_uploaded(_without_prefix(stem) if has_prefix else stem)
                if key in by_stem:
                    return closest_namesakes(by_stem[key], listed, file, self._root)
        return []

    @cached_property
    def _by_upload(self) -> dict[bool, dict[str, list[Path]]]:
        found: dict[bool, dict[str, list[Path]]] = {True: defaultdict(list), False: defaultdict(list)}
        were_uploaded = has_upload_prefixes(self._by_stem)
        for stem, images in self._by_stem.items():
            found[True][_as_uploaded(stem)] += images
            if were_uploaded:
                found[False][_without_prefix(stem)] += images
        return found


def _possible_stems(listed: PurePosixPath) -> tuple[str, ...]:
    """A name may lack its suffix. The end of `1.2.276.5` is none, so that name never means `1.2.276.png`."""
    if is_raster(Path(listed.name)):
        return listed.stem, listed.name
    if listed.suffix[1:2].isalpha():
        return listed.name, listed.stem
    return (listed.name,)


def closest_namesakes(images: list[Path], listed: PurePosixPath, file: Path, root: Path) -> list[Path]:
    """Of images with one stem, those that `file` most likely means by the name `listed`.

    `a.jpg` in `train.json` is `train/a.jpg` rather than `extra/a.jpg`, and never `test/a.jpg`.
    """
    file_split = path_words.split_named(file.stem) or path_words.split_of_folders(file, root)
    closeness = {}
    for image in images:
        image_split = path_words.split_of_folders(image, root)
        if file_split and image_split and file_split != image_split:
            continue
        if are_numbered_siblings(listed.parent.name, fold(image.parent.name)):
            continue
        folders_from_the_end = zip(reversed(image.parts[:-1]), reversed(listed.parts[:-1]), strict=False)
        as_listed = sum(fold(folder) == listed_folder for folder, listed_folder in folders_from_the_end)
        shared = len(image.parts) - len(path_words.folders(image, file.parent))
        in_its_split = file_split is not None and image_split == file_split
        closeness[image] = in_its_split, as_listed, image.suffix.lower() == listed.suffix, shared
    best = max(closeness.values(), default=None)
    return [image for image in closeness if closeness[image] == best]


def are_numbered_siblings(folder: str, other: str) -> bool:
    """`batch1` and `batch2` differ only in a number, so they hold different images under the same names."""
    return folder != other and re.sub(r"\d+", "#", folder) == re.sub(r"\d+", "#", other)


def match_names(labels: Iterable[Path], images: Iterable[Path], root: Path) -> dict[Path, list[Path]]:
    """The images that fit each label equally well: none, one, or several if the names leave it open."""
    label_side, image_side = Side(labels, root, are_images=False), Side(images, root, are_images=True)
    shared_place_words = label_side.place_words & image_side.place_words
    found: dict[Path, list[Path]] = {label.path: [] for label in label_side.files}
    has_plain_pairs = False
    for round_ in Round:
        waiting = [label for label in label_side.files if not found[label.path]]
        if round_ == Round.WITHOUT_LEADING_ZEROS:  # Where like names pair as they are, `01` and `1` are two images.
            paired = {label.family for label in label_side.files if found[label.path]}
            waiting = [label for label in waiting if label.family not in paired]
        if not waiting:
            break
        image_keys = {image.path: image_side.key(image, round_, label_side) for image in image_side.files}
        index = _ImagesByKey(image_side.files, image_keys, shared_place_words)
        taken = {fits[0] for fits in found.values() if len(fits) == 1}
        for label in waiting:
            key = label_side.key(label, round_, image_side)
            fits = index.fits(label, key, round_)
            if has_plain_pairs:
                fits = [image for image in fits if not is_guess(key, image_keys[image], image_is_taken=image in taken)]
            found[label.path] = fits
        if round_ <= Round.WITHOUT_USUAL_WORDS:
            has_plain_pairs = any(found.values())
    if not any(found.values()) and has_upload_prefixes(label.name for label in found):
        originals = ImageIndex([image.path for image in image_side.files], root)
        return {label: originals.named(label.name, label, has_prefix=True) for label in found}
    return found


def is_guess(label: Key, image: Key, *, image_is_taken: bool) -> bool:
    """Whether two leftovers meet only because both lost a part, as `cat_7` and `dog_7` do.

    Beside pairs that need no such help they are two orphans. An image that has a label already is no leftover:
    the match is then a second label, which must be reported.
    """
    return label.lost_a_marker and image.lost_a_marker and not image_is_taken


class _ImagesByKey:
    """The images by their keys of one round."""

    def __init__(self, images: list[File], keys: dict[Path, Key], shared_place_words: set[str]) -> None:
        self._shared_place_words = shared_place_words
        self._by_name: dict[str, list[File]] = defaultdict(list)
        self._by_name_and_place: dict[tuple[str, tuple[str, ...]], list[File]] = defaultdict(list)
        self._by_name_and_case: dict[tuple[str, Path], list[File]] = defaultdict(list)
        for image in images:
            name = keys[image.path].text
            self._by_name[name].append(image)
            self._by_name_and_place[name, self._telling_place(image)].append(image)
        self._names_repeat = any(len({image.place for image in named}) > 1 for named in self._by_name.values())
        for image in images if self._names_repeat else ():
            self._by_name_and_case[keys[image.path].text, image.path.parent.parent].append(image)

    def fits(self, label: File, key: Key, round_: Round) -> list[Path]:
        """A name of usual words alone, as in `case/mask.png`, fits `case/image.png` by its place."""
        is_known = key.text in self._by_name and (key.text or round_ == Round.WITHOUT_USUAL_WORDS)
        return [image.path for image in self._namesakes(label, key.text)] if is_known else []

    def _namesakes(self, label: File, name: str) -> list[File]:
        """Those in the label's place, or else elsewhere. Where names repeat, `north/a` never fits `south/a`."""
        in_place = _in_split_of(label, self._by_name_and_place.get((name, self._telling_place(label)), []))
        anywhere = self._by_name.get(name, [])
        if not in_place and self._names_repeat:
            in_place = self._alone_in_case_of(label, name)
        if in_place or len(anywhere) > _MAX_NAMESAKES:
            return in_place
        if self._names_repeat:
            anywhere = [image for image in anywhere if self._are_nested(label, image)]
        return _in_split_of(label, anywhere)

    def _alone_in_case_of(self, label: File, name: str) -> list[File]:
        """`case2/images/a` for `case2/mask1/a`, although `case1` has a number of that label too."""
        beside = self._by_name_and_case.get((name, label.path.parent.parent), [])
        return _in_split_of(label, beside) if len(beside) == 1 and self._are_nested(label, beside[0]) else []

    def _telling_place(self, file: File) -> tuple[str, ...]:
        """Numbers, and words that both sides have. A word of one side, such as an annotator's name, tells nothing."""
        return tuple(word for word in file.place if word in self._shared_place_words or path_words.is_identifier(word))

    def _are_nested(self, label: File, image: File) -> bool:
        label_words, image_words = set(self._telling_place(label)), set(self._telling_place(image))
        return label_words <= image_words or image_words <= label_words


def _in_split_of(label: File, images: list[File]) -> list[File]:
    """Those in the label's split. Failing that, those where one of the two has no split."""
    same = [image for image in images if image.split == label.split]
    return same or [image for image in images if image.split is None or label.split is None]


def with_owners(matches: Matches, masks: Sequence[Path], images: Sequence[Path], root: Path) -> Matches:
    """`matches`, which go by whole names, with the labels of a case's only image and the parts of labels added.

    `masks/p7/3.png` is the third object of the image p7, although there is an image p3. `masks/7/3.png` could also be
    class 7 of image 3. That is so if there are more such images than such folders.
    """
    by_name = {label: fits[0] for label, fits in matches.items() if len(fits) == 1}
    labels = [label for label in matches if label not in by_name or not is_dicom_label(label)]
    owners = {label: fits for label, fits in images_of_cases(labels, images, root).items() if len(fits) == 1}
    owning, named = {fits[0] for fits in owners.values()}, set(by_name.values())
    have_words = not any(all(map(str.isdecimal, _name(image))) for image in owning)
    if len(owners) >= len(by_name.keys() - owners) and (have_words or len(owning) >= len(named)):
        # A label whose case has lost its image does not go to that of another case by a part of its name.
        patterns = {path_words.folder_pattern(label, root) for label in owners}
        others = (label for label in labels if by_name.get(label) in owning and label not in owners)
        matches = matches | owners
        for label in others:
            if path_words.folder_pattern(label, root) in patterns or not set(_name(by_name[label])) <= set(
                _name(label)
            ):
                matches[label] = []
    orphans = [mask for mask in masks if not matches[mask]]
    if not orphans:
        return matches
    found = owners_by_start(orphans, images)
    if len(found) < _MIN_FRACTION * len(masks) or len(found) <= len(set(found.values()) - named):
        found = {}
    found |= owners_of_second_masks(orphans, by_name)
    return matches | {mask: [image] for mask, image in found.items()}


@lru_cache(NAMES_KEPT)
def plain_name(name: str) -> Name:
    """Without usual words and leading zeros: `img_007` and `7_mask` are both `7`."""
    words = (word for word in path_words.all_words(name) if word not in path_words.KNOWN)
    return tuple(str(int(word)) if word.isdecimal() and len(word) < 20 else word for word in words)


def _name(path: Path) -> Name:
    return plain_name(stem_of(path))


def _by_unique_name(images: Sequence[Path]) -> dict[Name, Path]:
    uses = Counter(names := list(map(_name, images)))
    return {name: image for name, image in zip(names, images, strict=True) if name and uses[name] == 1}


def images_of_cases(labels: Iterable[Path], images: Sequence[Path], root: Path) -> Matches:
    """Those in each label's nearest folder that holds any, as `p1/ct.nii` for `p1/masks/liver.nii` or `masks/p1/liver.nii`.

    A folder also holds the image of its name. An image belongs to the nearest of the labels that claim it.
    """
    held, by_name = defaultdict(list), _by_unique_name(images)
    for image in images:
        for case in _cases(path_words.folders(image, root)):
            held[case].append(image)
    in_folder = defaultdict(list)
    for label in labels:
        in_folder[path_words.folders(label, root)].append(label)
    claims: dict[Path, dict[int, Matches]] = defaultdict(dict)
    for folders, inside in in_folder.items():
        cases = _cases(folders)
        if case := next((one for one in cases if one in held or (one[1:] and one[-1] in by_name)), ()):
            fits = held.get(case) or [by_name[case[-1]]]
            # Beside `masks/1.png` for the only image `1.png`, `masks/2.png` has lost its own image.
            name = set(_name(fits[0]) if len(fits) == 1 else ()).difference(*cases[0])
            own = [label for label in inside if name <= set(_name(label))] or inside
            claims[fits[0]].setdefault(len(case), {}).update(dict.fromkeys(own, fits))
    nearest = (max(by_depth.items()) for by_depth in claims.values())
    return {
        label: fits
        for depth, found in nearest
        if depth > 1 or len(found) == 1 or not any(map(_name, found))  # Else a whole split is no case.
        for label, fits in found.items()
        if depth > 1 or len(fits) == 1 or label.parent == fits[0].parent
    }


@lru_cache(NAMES_KEPT)
def _cases(folders: Name) -> list[tuple[Name, ...]]:
    """Each of the folders as the plain names that lead to it, nearest first, and last the whole split. `masks` is no case."""
    split = tuple(filter(None, map(path_words.split_named, folders)))[-1:]
    names = tuple(filter(None, map(plain_name, folders)))
    return [(split, *names[:depth]) for depth in range(len(names), -1, -1)]


def images_to_choose_from(matches: Matches, masks: Sequence[Path], images: Sequence[Path], root: Path) -> Matches:
    """The images of the case of each mask that fits no one name, unless they may each have a mask of their own there."""
    if all(len(matches[mask]) == 1 for mask in masks):
        return {}
    cases = {m: fits for m, fits in images_of_cases(masks, images, root).items() if 1 < len(fits) <= _MAX_IN_A_CASE}
    sizes = Counter(fits[0] for fits in cases.values())
    named = {fits[0] for mask, fits in cases.items() if len(matches[mask]) == 1}
    return {
        mask: fits
        for mask, fits in cases.items()
        if fits[0] not in named and (sizes[fits[0]] == 1 or (sizes[fits[0]] != len(fits) and not are_counted(fits)))
    }


def are_counted(images: Iterable[Path]) -> bool:
    """As frames and slices are: two names differ only in numbers."""
    return max(Counter((image.parent, path_words.without_numbers(_name(image))) for image in images).values()) > 1


def owners_by_start(masks: Sequence[Path], images: Sequence[Path]) -> dict[Path, Path]:
    """`a_car_2.png` starts with the name of `a.png`. But among images `t_1` and `t_1_1`, `t_1_2` has lost its own."""
    by_name = _by_unique_name(images)
    patterns = {path_words.without_numbers(name) for name in by_name}
    owners = {}
    for mask in masks:
        name = _name(mask)
        starts = (name[:length] for length in range(len(name) - 1, 0, -1))
        image = next((by_name[start] for start in starts if start in by_name), None)
        if image and path_words.without_numbers(name) not in patterns:
            owners[mask] = image
    return owners


def owners_of_second_masks(masks: Sequence[Path], by_name: Mapping[Path, Path]) -> dict[Path, Path]:
    """`a_mask_1.png` belongs to the image of `a_mask.png`."""
    images = {fold(str(with_suffix(label, ""))): image for label, image in by_name.items()}
    firsts = {mask: fold(str(mask.parent / re.sub(r"[ _-]+\(?\d\)?$|(?<=\D)\d$", "", stem_of(mask)))) for mask in masks}
    return {mask: images[first] for mask, first in firsts.items() if first in images}
