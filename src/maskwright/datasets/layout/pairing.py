"""Finding each label's image by name. Position in a listing is never used.

Names are compared in the rounds of `name_keys.Round`, each only for the labels that are still unpaired.
Folders decide between equal names.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from maskwright.datasets.layout.name_keys import FEW_FILES, File, Key, Round, Side
from maskwright.datasets.shapes.listed_names import ImageIndex, has_upload_prefixes

_MOST_NAMESAKES = 64
"""With more, only the label's own place is searched, so that the time stays linear."""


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
            break  # Where other names pair as they are, `01` and `1` are two pictures.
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
            images = self._namesakes(label, key.text)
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
        if in_place or len(anywhere) > _MOST_NAMESAKES:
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
        return tuple(word for word in file.place if word.isdigit() or word in self._shared_place_words)

    def _are_nested(self, label: File, image: File) -> bool:
        label_words, image_words = set(self._telling_place(label)), set(self._telling_place(image))
        return label_words <= image_words or image_words <= label_words


def _in_split_of(label: File, images: list[File]) -> list[File]:
    """Those in the label's split. Failing that, those where one of the two has no split."""
    same = [image for image in images if image.split == label.split]
    return same or [image for image in images if image.split is None or label.split is None]
