"""Pairing labels with images by name.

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
from maskwright.support.files import NAMES_KEPT, stem_of, suffix_of, with_suffix

FEW_FILES = 4
"""Among so few, nothing can be told from how often a part recurs."""
_MAX_MARKERS = 6
"""A marker is on at least one in so many files of its family, so a family may have several: `_left`, `_right`."""
_NOT_A_PLACE = (path_words.KNOWN - path_words.SECONDARY) | {"tr", "ts"}
_UPLOAD_PREFIX = re.compile(r"([0-9a-f]{8})(?:(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})?(?:-|__)(?=.)")
"""Label Studio puts a random prefix before the name of each file that is uploaded."""
_MAX_NAMESAKES = 64
"""With more, only the label's own place is searched, so that the time stays linear."""
Matches = dict[Path, list[Path]]
"""The images that fit each label."""
Name = tuple[str, ...]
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
        looks_inside = round_ >= Round.WITHOUT_MARKERS_INSIDE_CHUNKS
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
        self._images, self._root = images, root
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[fold(image.stem)].append(image)

    def named(self, name: str, file: Path) -> list[Path]:
        """The images that fit a name in `file` equally well."""
        for listed in (PurePosixPath(fold(str(listed_path(name)))), PurePosixPath(fold(unquote(name)))):
            for stem in _possible_stems(listed):
                if stem in self._by_stem:
                    return closest_namesakes(self._by_stem[stem], listed, file, self._root)
        return []

    def named_before_upload(self, name: str, file: Path, *, has_prefix: bool) -> list[Path]:
        """`5e2cfa6e-my_cat.jpg` is `my cat.jpg`, and the reverse. It is never `77aa01bc-my_cat.jpg`."""
        listed = PurePosixPath(fold(str(listed_path(name))))
        for stem in _possible_stems(listed):
            if has_prefix:
                namesakes = self._by_uploaded_stem.get(_as_uploaded(_without_prefix(stem)))
            else:
                namesakes = self._uploaded_by_first_stem.get(_as_uploaded(stem))
            if namesakes:
                return closest_namesakes(namesakes, listed, file, self._root)
        return []

    @cached_property
    def _by_uploaded_stem(self) -> dict[str, list[Path]]:
        by_stem: dict[str, list[Path]] = defaultdict(list)
        for stem, images in self._by_stem.items():
            by_stem[_as_uploaded(stem)] += images
        return by_stem

    @cached_property
    def _uploaded_by_first_stem(self) -> dict[str, list[Path]]:
        by_stem: dict[str, list[Path]] = defaultdict(list)
        if has_upload_prefixes(self._by_stem):
            for stem, images in self._by_stem.items():
                by_stem[_without_prefix(stem)] += images
        return by_stem


def _possible_stems(listed: PurePosixPath) -> tuple[str, ...]:
    """A name may lack its suffix. The end of `1.2.276.5` is none, so that name never means `1.2.276.png`."""
    if is_raster(Path(listed.name)):
        return listed.stem, listed.name
    if listed.suffix[1:2].isalpha():
        return listed.name, listed.stem
    return (listed.name,)


class _Closeness(NamedTuple):
    """How well an image fits a listed name. Earlier fields count first."""

    is_in_the_files_split: bool
    folders_as_listed: int
    has_the_listed_suffix: bool
    folders_shared_with_the_file: int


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
        closeness[image] = _Closeness(
            is_in_the_files_split=file_split is not None and image_split == file_split,
            folders_as_listed=sum(fold(folder) == listed_folder for folder, listed_folder in folders_from_the_end),
            has_the_listed_suffix=image.suffix.lower() == listed.suffix,
            folders_shared_with_the_file=len(image.parts) - len(path_words.folders(image, file.parent)),
        )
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
        if not waiting:
            break
        if round_ == Round.WITHOUT_LEADING_ZEROS and any(found.values()):
            break  # Where other names pair as they are, `01` and `1` are two images.
        image_keys = {image.path: image_side.key(image, round_, label_side) for image in image_side.files}
        index = _ImageIndex(image_side.files, image_keys, shared_place_words)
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
        return {label: originals.named_before_upload(label.name, label, has_prefix=True) for label in found}
    return found


def is_guess(label: Key, image: Key, *, image_is_taken: bool) -> bool:
    """Whether two leftovers meet only because both lost a part, as `cat_7` and `dog_7` do.

    Beside pairs that need no such help they are two orphans. An image that has a label already is no leftover:
    the match is then a second label, which must be reported.
    """
    return label.lost_a_marker and image.lost_a_marker and not image_is_taken


class _ImageIndex:
    """The images by their keys of one round."""

    def __init__(self, images: list[File], keys: dict[Path, Key], shared_place_words: set[str]) -> None:
        self._shared_place_words = shared_place_words
        self._by_name: dict[str, list[File]] = defaultdict(list)
        self._by_name_and_place: dict[tuple[str, tuple[str, ...]], list[File]] = defaultdict(list)
        self._by_place: dict[tuple[str, ...], list[File]] = defaultdict(list)
        self._by_name_and_case: dict[tuple[str, Path], list[File]] = defaultdict(list)
        for image in images:
            name = keys[image.path].text
            self._by_name[name].append(image)
            self._by_name_and_place[name, self._telling_place(image)].append(image)
            self._by_place[image.place].append(image)
        self._names_repeat = any(len({image.place for image in named}) > 1 for named in self._by_name.values())
        for image in images if self._names_repeat else ():
            self._by_name_and_case[keys[image.path].text, image.path.parent.parent].append(image)

    def fits(self, label: File, key: Key, round_: Round) -> list[Path]:
        """A name of usual words alone, as in `case/mask.png`, fits by its place: `case/image.png`, or `case/t1.png`."""
        if key.text:
            images = self._namesakes(label, key.text) if key.text in self._by_name else []
        elif round_ == Round.WITHOUT_USUAL_WORDS:
            images = self._namesakes(label, "") or self._few_in_place_of(label)
        else:
            images = []
        return [image.path for image in images]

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

    def _few_in_place_of(self, label: File) -> list[File]:
        images = self._by_place.get(label.place, [])
        return images if len(images) <= FEW_FILES else []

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
    """`matches`, which go by whole names, with the parts of labels added."""
    matched_images = {matches[mask][0] for mask in masks if len(matches[mask]) == 1}
    by_folder = owners_by_folder(masks, images, root)
    if folders_decide(by_folder, len(masks), len(matched_images)):
        return matches | {mask: [image] for mask, image in by_folder.items()}

    orphans = [mask for mask in masks if not matches[mask]]
    if not orphans:
        return matches
    found = owners_by_start(orphans, images)
    has_several = len(found) > len(set(found.values()) - matched_images)
    if len(found) < _MIN_FRACTION * len(masks) or not has_several:
        found = {}
    found |= owners_of_second_masks(orphans, matches)
    return matches | {mask: [image] for mask, image in found.items()}


def folders_decide(owners: Mapping[Path, Path], masks: int, images_matched_by_name: int) -> bool:
    """`masks/p7/3.png` is the third object of the image p7, although there is an image p3.

    `masks/7/3.png` could also be class 7 of image 3. That is so if there are more such images than such folders.
    """
    images = set(owners.values())
    if len(owners) <= len(images) or len(owners) < masks / 2:
        return False
    have_words = all(not all(map(str.isdecimal, plain_name(stem_of(image)))) for image in images)
    return have_words or len(images) >= images_matched_by_name


@lru_cache(NAMES_KEPT)
def plain_name(name: str) -> Name:
    """Without usual words and leading zeros: `img_007` and `7_mask` are both `7`."""
    words = (word for word in path_words.all_words(name) if word not in path_words.KNOWN)
    return tuple(str(int(word)) if word.isdecimal() and len(word) < 20 else word for word in words)


def _by_unique_name(images: Iterable[Path]) -> dict[Name, Path]:
    by_name = defaultdict(list)
    for image in images:
        by_name[plain_name(stem_of(image))].append(image)
    return {name: found[0] for name, found in by_name.items() if name and len(found) == 1}


def owners_by_folder(masks: Sequence[Path], images: Sequence[Path], root: Path) -> dict[Path, Path]:
    """By the nearest folder that holds just one image, as `case/masks/1.png`, or has an image's name, as `masks/a/1.png`."""
    by_name = _by_unique_name(images)
    held = Counter(folder for image in images for folder in _folders(image, root))
    only_image = {folder: image for image in images for folder in _folders(image, root) if held[folder] == 1}
    owner_of_folder: dict[Name, Path | None] = {}
    owners = {}
    for mask in masks:
        if (folder := mask.parts[:-1]) not in owner_of_folder:
            found = (only_image.get(above) or by_name.get(plain_name(above.name)) for above in _folders(mask, root))
            owner_of_folder[folder] = next(filter(None, found), None)
        if image := owner_of_folder[folder]:
            owners[mask] = image
    # Beside `masks/1.png` for the only image `1.png`, `masks/2.png` has lost its own image.
    named_as_usual = {mask.parts[:-1] for mask, image in owners.items() if _is_its_usual_mask(mask, image)}
    return {mask: image for mask, image in owners.items() if mask.parts[:-1] not in named_as_usual}


def _is_its_usual_mask(mask: Path, image: Path) -> bool:
    name = plain_name(stem_of(image))
    return bool(name) and plain_name(stem_of(mask)) == name and plain_name(mask.parts[-2]) != name


def _folders(path: Path, root: Path) -> Sequence[Path]:
    """Below the root, nearest first. A split is no case, even if it has one image."""
    nearest_first = reversed(path_words.folders(path, root))
    return [path.parents[level] for level, name in enumerate(nearest_first) if plain_name(name)]


def owners_by_start(masks: Sequence[Path], images: Sequence[Path]) -> dict[Path, Path]:
    """`a_car_2.png` starts with the name of `a.png`. But among images `t_1` and `t_1_1`, `t_1_2` has lost its own."""
    by_name = _by_unique_name(images)
    patterns = {_pattern(name) for name in by_name}
    owners = {}
    for mask in masks:
        name = plain_name(stem_of(mask))
        starts = (name[:length] for length in range(len(name) - 1, 0, -1))
        image = next((by_name[start] for start in starts if start in by_name), None)
        if image and _pattern(name) not in patterns:
            owners[mask] = image
    return owners


def _pattern(name: Name) -> Name:
    return tuple("#" if word.isdecimal() else word for word in name)


def owners_of_second_masks(masks: Sequence[Path], matches: Mapping[Path, list[Path]]) -> dict[Path, Path]:
    """`a_mask_1.png` belongs to the image of `a_mask.png`."""
    images = {fold(str(with_suffix(label, ""))): fits[0] for label, fits in matches.items() if len(fits) == 1}
    firsts = {mask: fold(str(mask.parent / re.sub(r"[ _-]+\(?\d\)?$|(?<=\D)\d$", "", stem_of(mask)))) for mask in masks}
    return {mask: images[first] for mask, first in firsts.items() if first in images}
