"""Choosing the augmentation: whether names and labels allow mirroring and rotation, and how much colour jitter there is."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.models.families import family_of
from maskwright.schema.classes import Classes, is_background, is_placeholder
from maskwright.schema.plan import Augment, ModelSpec
from maskwright.schema.profile import Imagery, Profile, VolumeProfile

MIN_IMAGES = 10
"""Fewer cannot tell a rule from chance."""
UPRIGHT = 0.02
"""Above this fraction of the labels' variance, the height in the image matters."""
_SIGNIFICANCE = 0.01
_SHUFFLES = 2000
_THUMBNAIL = (64, 64)
_LEFT_WORDS = r"l|lt|lft|links|linke[rs]?|gauche|izquierd[ao]|esquerd[ao]|sinistr[ao]|sinister"
_RIGHT_WORDS = r"r|rt|rgt|rechts|rechte[rs]?|droite?|derech[ao]|direit[ao]|destr[ao]|dext(?:er|ra)"
_LEFT = re.compile(rf"left|左|\b(?:{_LEFT_WORDS})\b")
_RIGHT = re.compile(rf"right|右|\b(?:{_RIGHT_WORDS})\b")
"""`left` and `right` also count inside a word. That is safe, because `upright` pairs only with `upleft`."""
_SIDE = re.compile(f"(?P<left>{_LEFT.pattern})|{_RIGHT.pattern}")
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)")
_PAIRED_PARTS = "eye|eyebrow|brow|ear|arm|hand|leg|foot|shoe|hip|knee|lung|kidney|wing"
_JOINED_INITIAL = re.compile(rf"([LR])([A-Z]{{1,2}})|(?i:([lr])({_PAIRED_PARTS}))")
"""As in `LV` and `lhand`. Any other first letter belongs to its word: `lamp` and `ramp` are no pair."""
_MAX_CHANCE = 0.01
"""That any of the pairs keeps its order by luck."""
_MIN_IMAGES_OF_A_PAIR = 8
"""With fewer, even one pair in perfect order is above that chance."""
_IMAGES_PER_PAIR = 24
_MAX_IMAGES_READ = 72
_MAX_PAIRS = 50
_MAX_SIZE_RATIO = 1.6
_NEARLY_EVERY = 0.85
"""People who are seen from behind have their sides the other way round."""
_DOWN, _ACROSS = 0, 1
_FAINT_LIGHT = 0.08
"""For small networks, which lean on colour and would spend their few steps on unlearning it."""
_USUAL_LIGHT = 0.2
_TILT_OF_PATIENTS = 15.0
_CROPS_AT_OBJECTS = 0.8
_PASSES_TO_LEARN_BY_HEART = (10, 100)
"""Below the first, new patches are variety enough, and changing them only costs time and sharpness."""
_LEFT_TO_RIGHT = 2
"""The axis of a volume."""
_USUALLY: dict[Imagery, str] = {
    "map": "maps have no fixed orientation",
    "grey": "greyscale images, as from a microscope, often have no fixed orientation",
    "multi-band": "multispectral images seldom have a fixed orientation",
    "photo": "colour photos are usually upright",
}


def uprightness(labels: Sequence[np.ndarray], classes: int) -> float | None:
    """The fraction of the labels' variance that the half of the image explains. None if the images are too few to tell."""
    if len(labels) < MIN_IMAGES:
        return None
    upper, lower = np.stack([_fractions_by_half(one, classes) for one in labels], 1)
    explained = _explained_by_half(upper, lower)
    could_be_luck = explained >= UPRIGHT and _p_value(upper - lower) > _SIGNIFICANCE
    return None if could_be_luck else explained


def _fractions_by_half(labels: np.ndarray, classes: int) -> np.ndarray:
    halves = np.split(cv2.resize(labels, _THUMBNAIL, interpolation=cv2.INTER_NEAREST_EXACT), 2)
    return np.array([np.bincount(half[half >= 0], minlength=classes) / half.size for half in halves])


def _explained_by_half(upper: np.ndarray, lower: np.ndarray) -> float:
    """The fraction of the labels' variance that the half explains, beyond what chance would. Both are [image, class]."""
    differences = (upper - lower) / 2
    by_chance = 2 * np.var(differences, 0, ddof=1) / len(differences)
    explained = np.mean(differences, 0) ** 2 - by_chance
    fractions = np.mean((upper + lower) / 2, 0)
    variance = (fractions * (1 - fractions)).sum()
    return max(float(explained.sum() / max(variance, 1e-9)), 0.0)


def _p_value(differences: np.ndarray) -> float:
    """How often the halves differ as much when images are put upside down at random: a permutation test."""
    signs = np.random.default_rng(0).choice([-1, 1], (_SHUFFLES, len(differences)))
    shuffled = np.square(signs @ differences).sum(1)
    return float(np.mean(shuffled >= np.square(differences.sum(0)).sum()))


def named_pairs(names: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The indices of each two names such as `left lung` and `right lung`, or `kidney_L` and `kidney_R`."""
    first_with: dict[tuple[str, ...], tuple[int, list[bool]]] = {}
    for index, name in enumerate(names):
        text = " ".join(_words(name)).casefold()
        sides = [bool(match["left"]) for match in _SIDE.finditer(text)]
        if not sides:
            continue
        other_words = tuple(sorted(_SIDE.sub(" ", text).split()))
        first, its_sides = first_with.setdefault(other_words, (index, sides))
        if sides != its_sides:
            yield first, index


def _words(name: str) -> Iterator[str]:
    for word in _WORD_BREAK.split(name):
        joined = _JOINED_INITIAL.fullmatch(word)
        yield from filter(None, joined.groups() if joined else [word])


class PlacedPair(NamedTuple):
    first: int
    second: int
    side_by_side: bool
    """Or else one above the other."""


class _Places(NamedTuple):
    """[class, axis], in one image. NaN for a class that it lacks."""

    centres: np.ndarray
    deviations: np.ndarray


def placed_pairs(classes: Classes, pixels: np.ndarray, read: Callable[[int], np.ndarray]) -> Iterator[PlacedPair]:
    """Each two classes of like size that lie apart, in the same order, in nearly every image that has both.

    `pixels` is [image, class], and `read` gives the labels of an image by its row there.
    """
    candidates = _candidates(classes, pixels)
    places = [_places(read(row), classes) for row in _rows_to_read(candidates, pixels)]
    for first, second in candidates:
        offsets = np.array([place.centres[second] - place.centres[first] for place in places])
        reaches = np.array([place.deviations[second] + place.deviations[first] for place in places])
        has_both = ~np.isnan(offsets).any(1)
        offsets, reaches = offsets[has_both], reaches[has_both]
        if len(offsets) < _MIN_IMAGES_OF_A_PAIR:
            continue
        axis = int(np.abs(np.median(offsets, 0)).argmax())
        offset, reach = offsets[:, axis], reaches[:, axis]
        in_order = int(max((offset > reach).sum(), (offset < -reach).sum()))
        is_beyond_chance = len(candidates) * _chance_of(in_order, len(offset)) <= _MAX_CHANCE
        if in_order >= _NEARLY_EVERY * len(offset) and is_beyond_chance:
            yield PlacedPair(first, second, side_by_side=axis == _ACROSS)


def _candidates(classes: Classes, pixels: np.ndarray) -> list[tuple[int, int]]:
    """Pairs that their names do not tell apart, and that share enough images. The closest in size come first."""
    present = (pixels > 0).astype(float)
    area_beside = (pixels.T @ present).clip(min=1)
    size_ratio = np.maximum(area_beside / area_beside.T, area_beside.T / area_beside)
    stems = np.array(_names_without_numbers(classes))
    possible = (
        (stems[:, None] == stems) & (present.T @ present >= _MIN_IMAGES_OF_A_PAIR) & (size_ratio <= _MAX_SIZE_RATIO)
    )
    pairs = [(first, second) for first, second in np.argwhere(np.triu(possible, 1)).tolist()]
    pairs = [pair for pair in pairs if classes.background not in pair]
    return sorted(pairs, key=lambda pair: size_ratio[pair])[:_MAX_PAIRS]


def _names_without_numbers(classes: Classes) -> list[str]:
    """The same for `1` and `2`, for `tooth 11` and `tooth 21`, and for colours that have no name."""
    return ["" if is_placeholder(item, classes) else re.sub(r"\d+", "", item.name) for item in classes.items]


def _rows_to_read(pairs: Sequence[tuple[int, int]], pixels: np.ndarray) -> list[int]:
    """For each pair in turn, images that have both, from all over the data."""
    chosen = np.zeros(len(pixels), bool)
    for pair in pairs:
        has_both = pixels[:, pair].all(1)
        unread = np.flatnonzero(has_both & ~chosen)
        wanted = min(_IMAGES_PER_PAIR - (has_both & chosen).sum(), _MAX_IMAGES_READ - chosen.sum(), len(unread))
        if wanted > 0:
            chosen[unread[np.arange(wanted) * len(unread) // wanted]] = True
    return np.flatnonzero(chosen).tolist()


def _places(labels: np.ndarray, classes: Classes) -> _Places:
    positions = np.nonzero(labels >= 0)
    indices = labels[positions]
    areas = classes.by_class(np.bincount(indices, minlength=classes.label_count))

    def mean_by_class(power: int) -> np.ndarray:
        sums = [np.bincount(indices, positions[axis] ** power, classes.label_count) for axis in (_DOWN, _ACROSS)]
        return (classes.by_class(np.array(sums)) / np.where(areas, areas, np.nan)).T

    centres = mean_by_class(1)
    return _Places(centres, np.sqrt((mean_by_class(2) - centres**2).clip(min=0)))


def _chance_of(in_order: int, images: int) -> float:
    """That at least so many tosses of a coin fall the same way: the two-sided sign test."""
    return 2 * sum(math.comb(images, number) for number in range(in_order, images + 1)) / (1 << images)


class _Orientations(NamedTuple):
    mirror: bool
    turn: bool
    why: str


def choose_augment(profile: Profile, spec: ModelSpec) -> tuple[Augment, str]:
    """The augmentation, and why. `--set` is applied later, so the reason is worded to stay true beside it."""
    mirror, turn, why = _choose_orientations(profile)
    is_small = bool(spec.detail) or family_of(spec).recipe().is_small
    augment = Augment(mirror=mirror, turn=turn, light=_FAINT_LIGHT if is_small else _USUAL_LIGHT)
    if profile.volume:
        augment = augment.replace(light=_USUAL_LIGHT, tilt=_TILT_OF_PATIENTS)
    elif profile.has_objects:
        augment = augment.replace(rare=_CROPS_AT_OBJECTS)
    chosen = "flips and rotations" if turn else "flips, but no 90° rotations" if mirror else "no flips or 90° rotations"
    return augment, f"{why}. So {chosen}, unless you set otherwise."


def for_passes(augment: Augment, passes: float) -> Augment:
    """`augment`, made milder for a run that sees its data only a few times."""
    strength = float(np.interp(passes, _PASSES_TO_LEARN_BY_HEART, (0, 1)))
    light = _FAINT_LIGHT + strength * (augment.light - _FAINT_LIGHT)
    return augment.replace(warp=round(strength * augment.warp, 2), light=round(light, 2))


def _choose_orientations(profile: Profile) -> _Orientations:
    """Half a turn swaps left and right as a mirror does, so nothing is turned that may not be mirrored."""
    if profile.named_sides:
        why = f"{_both(profile.named_sides)} are a left and a right"
        return _Orientations(mirror=False, turn=False, why=why)
    if profile.volume:
        return _orientations_of_volumes(profile.volume)
    if profile.side_by_side:
        why = f"{_both(profile.side_by_side)} are of similar size and keep their sides, like a left and a right"
        return _Orientations(mirror=False, turn=False, why=why)
    turn, why = _choose_turns(profile)
    return _Orientations(mirror=True, turn=turn, why=why)


def _orientations_of_volumes(volume: VolumeProfile) -> _Orientations:
    if volume.keeps_a_side:
        which = "" if is_background(volume.keeps_a_side) else f": the class '{volume.keeps_a_side}' keeps to one side"
        why = f"the labels are not left-right symmetric{which}"
        return _Orientations(mirror=False, turn=False, why=why)
    if not volume.spec.is_placed:
        return _Orientations(mirror=True, turn=True, why="microscopy stacks have no fixed orientation")
    if _LEFT_TO_RIGHT in volume.spec.thick_axes:
        return _Orientations(mirror=False, turn=False, why="the slices are sagittal, and all face one way")
    return _Orientations(mirror=True, turn=False, why="scans share one orientation, and no class keeps to one side")


def _choose_turns(profile: Profile) -> tuple[bool, str]:
    if profile.upright is not None and profile.upright >= UPRIGHT:
        return False, "the labels differ between the top and the bottom, so the images are upright"
    if profile.stacked:
        return False, f"{_both(profile.stacked)} nearly always lie one above the other, in the same order"
    if profile.upright is None:
        why = f"there are too few images to tell whether they are upright, but {_USUALLY[profile.imagery]}"
        return profile.imagery != "photo", why
    if profile.imagery in ("map", "slide"):
        return True, f"the images are {profile.imagery}s, which have no fixed orientation"
    return True, "the labels do not differ between the top and the bottom"


def _both(names: tuple[str, str]) -> str:
    return f"the classes '{names[0]}' and '{names[1]}'"
