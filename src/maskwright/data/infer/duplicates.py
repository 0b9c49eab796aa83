"""Finding duplicates and near-duplicates: exact, recompressed, resized, brightened, flipped or rotated."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations, islice
from pathlib import Path
from string import digits
from typing import NamedTuple

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from maskwright.data.splits.groups import joined, sharing_a_key
from maskwright.data.splits.leakage import MIN_COPY_LIKENESS, texture_of
from maskwright.data.splits.near_copies import Comparable
from maskwright.io.images import read_image
from maskwright.io.opening import open_raster
from maskwright.io.pyramid import at_a_glance
from maskwright.io.volume import glimpse
from maskwright.support.files import stem_of

_SIDE = 256
_MAX_SIDE_READ = 4096
"""Of a larger scene, only the middle is compared."""
_MAX_KEYPOINTS = 400
_MIN_CONTRAST = 0.02
_MAX_DISTANCE_RATIO = 0.8
"""Lowe's test: a match counts if the second best is clearly worse."""
_MAX_MISFIT = 4.0
"""In pixels, of a match from where one turn, zoom and shift put it."""
_MIN_MATCHES = 8
_MAX_ZOOM = 4.0
_ROBOFLOW_MARK = re.compile(r"\.rf\.[0-9a-f]{16,}$", re.IGNORECASE)
_AUGMENTATION_MARK = re.compile(
    r"[ _-](aug(mented)?|[hv]?flip(ped)?|rot(ated?)?|mirror(ed)?|copy)[ _-]?\d*$", re.IGNORECASE
)
_MAX_PAIRS_TRIED = 6
_PAIRS_OF_A_LARGE_FAMILY = 2
"""So many must match, so that one image that was saved twice does not speak for hundreds."""
_FAMILIES_THAT_PROVE_A_HABIT = 8
Name = tuple[tuple[str, ...] | None, str]
"""A folder and a stem."""
Family = dict[str, int]
"""For each mark that follows one name, such as `_rot_3`, the position of an image. The original's mark is empty."""
_IMAGES_KEPT = 16
_MIN_SIGNATURE_LIKENESS = 0.75
_MAX_CANDIDATES = 4
"""Signatures are cheap and rough. Only so many of the nearest are compared in full."""
_SIGNATURE_FREQUENCIES = slice(2, 14)
"""Lower ones are shared by many images, and higher ones do not survive resizing."""
_ROWS_AT_ONCE = 256


class Keypoints(NamedTuple):
    places: np.ndarray
    descriptors: np.ndarray | None


def small_grey(path: Path) -> np.ndarray:
    """uint8, of one size and with its contrast stretched, so that tiny and 16-bit images have keypoints too."""
    with open_raster(path) as file:
        image = at_a_glance(glimpse(file), _MAX_SIDE_READ)
        _, _, height, width = middle = image.whole.centre(_MAX_SIDE_READ)
        pixels, missing = read_image(image, middle, range(min(3, image.bands - image.alpha)))
    colors = pixels[..., :3] if missing is None else np.where(missing[..., None], 0, pixels[..., :3])
    grey = colors.mean(2, dtype=np.float32)
    zoom = _SIDE / max(height, width)
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    grey = cv2.resize(grey, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    low, high = np.percentile(grey, (0.5, 99.5))
    return ((grey - low) / max(high - low, 1e-20) * 255).clip(0, 255).astype(np.uint8)


def keypoints_line_up(grey: np.ndarray, other: np.ndarray) -> bool:
    """Takes two results of `small_grey`."""
    first = _keypoints(grey)
    return any(_consistent_matches(first, _keypoints(side)) >= _MIN_MATCHES for side in (other, other[:, ::-1]))


def _keypoints(grey: np.ndarray) -> Keypoints:
    sift = cv2.SIFT.create(nfeatures=_MAX_KEYPOINTS, contrastThreshold=_MIN_CONTRAST)
    points, descriptors = sift.detectAndCompute(np.ascontiguousarray(grey), None)
    return Keypoints(np.array([point.pt for point in points], np.float32), descriptors)


def _consistent_matches(first: Keypoints, second: Keypoints) -> int:
    """How many places in the images one turn, zoom and shift brings together."""
    if first.descriptors is None or second.descriptors is None or len(second.places) < _MIN_MATCHES:
        return 0
    nearest = cv2.BFMatcher().knnMatch(first.descriptors, second.descriptors, k=2)
    matches = [best for best, runner_up in nearest if best.distance < _MAX_DISTANCE_RATIO * runner_up.distance]
    if len(matches) < _MIN_MATCHES:
        return 0
    return _inliers(first, second, matches)


def _inliers(first: Keypoints, second: Keypoints, matches: Sequence[cv2.DMatch]) -> int:
    sources = first.places[[match.queryIdx for match in matches]]
    targets = second.places[[match.trainIdx for match in matches]]
    matrix, fits = cv2.estimateAffinePartial2D(sources, targets, ransacReprojThreshold=_MAX_MISFIT)
    if matrix is None or not 1 / _MAX_ZOOM < np.hypot(*matrix[0, :2]) < _MAX_ZOOM:
        return 0
    # One place can have a keypoint for each of several directions.
    return len(np.unique(targets[fits.ravel() > 0].round(), axis=0))


def name_of(image: Path) -> Name:
    """Roboflow's copies, `a.rf.<hash>`, have one name. It spreads them over folders, so that name has no folder."""
    stem = _ROBOFLOW_MARK.sub("", stem_of(image))
    return (image.parts[:-1] if stem == stem_of(image) else None), stem


def families(images: Sequence[Path]) -> list[Family]:
    """One mark at a time: `a_rot_1_flip` is in the family of `a_rot_1`, and that is in the family of `a`."""
    found: dict[Name, Family] = defaultdict(dict)
    shortest_first = sorted(range(len(images)), key=lambda index: len(stem_of(images[index])))
    for index in shortest_first:
        folder, stem = name_of(images[index])
        found[folder, stem].setdefault("", index)
        while mark := _AUGMENTATION_MARK.search(stem):
            stem = stem[: mark.start()]
            found[folder, stem].setdefault(mark.group(), index)
    return [family for family in found.values() if len(family) > 1]


def confirmed_families(images: Sequence[Path], match: Callable[[int, int], bool]) -> Iterator[Family]:
    """Those whose images `match`. Copies that are changed past recognition are carried by the others.

    Once several families with the same marks are confirmed, a script made them, and the rest are not read.
    """
    confirmed: Counter[tuple[str, ...]] = Counter()
    refuted: Counter[tuple[str, ...]] = Counter()
    for family in families(images):
        marks = tuple(sorted(mark.rstrip(digits) for mark in family))
        is_habit = confirmed[marks] >= _FAMILIES_THAT_PROVE_A_HABIT * (1 + refuted[marks])
        if is_habit or _members_match(list(family.values()), match):
            confirmed[marks] += 1
            yield family
        else:
            refuted[marks] += 1


def _members_match(members: list[int], match: Callable[[int, int], bool]) -> bool:
    needed = _PAIRS_OF_A_LARGE_FAMILY if len(members) > _MAX_PAIRS_TRIED else 1
    for first, second in islice(combinations(members, 2), _MAX_PAIRS_TRIED):
        needed -= match(first, second)
        if not needed:
            return True
    return False


def find_copies(images: Sequence[Comparable]) -> list[int]:
    """For each image, the position of the first one that shows the same; its own if there is none."""
    groups = DisjointSet(range(len(images)))
    digests = [one.image_digest for one in images]
    names = [name_of(one.image) for one in images]
    for index, other in sharing_a_key(digests, names):
        groups.merge(index, other)
    for index, other in _candidates(images):
        if not groups.connected(index, other) and look_alike(images[index].thumbnail, images[other].thumbnail):
            groups.merge(index, other)
    for original, copy in named_copies(images, [one.image for one in images], groups.connected):
        groups.merge(original, copy)
    return joined([groups[index] for index in range(len(images))])


def named_copies(
    images: Sequence[Comparable], paths: Sequence[Path], are_copies: Callable[[int, int], bool]
) -> Iterator[tuple[int, int]]:
    """The positions of an original and a copy, if the images had these paths. `are_copies` says what is known."""
    grey_of = lru_cache(_IMAGES_KEPT)(small_grey)

    def match(index: int, other: int) -> bool:
        first, second = images[index], images[other]
        if are_copies(index, other) or look_alike(first.thumbnail, second.thumbnail):
            return True
        return keypoints_line_up(grey_of(first.image), grey_of(second.image))

    for family in confirmed_families(paths, match):
        original, *copies = family.values()
        yield from ((original, copy) for copy in copies)


def look_alike(thumbnail: np.ndarray, other: np.ndarray) -> bool:
    """Whether their fine structure matches in one of the eight flips and turns, as that of a mirrored copy does."""
    texture = texture_of(other)
    turns = np.stack([side[::y, ::x].ravel() for side in (texture, texture.T) for y in (1, -1) for x in (1, -1)])
    return float((turns @ texture_of(thumbnail).ravel()).max()) > MIN_COPY_LIKENESS


def _candidates(images: Sequence[Comparable]) -> Iterator[tuple[int, int]]:
    """Each image's position with those of the earlier images whose signatures are nearest."""
    signatures = _signatures(one.thumbnail for one in images)
    for start in range(0, len(images), _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        for index, likeness in enumerate(signatures[start:stop] @ signatures[:stop].T, start):
            (near,) = (likeness[:index] > _MIN_SIGNATURE_LIKENESS).nonzero()
            nearest_first = near[np.argsort(-likeness[near], kind="stable")]
            for other in nearest_first[:_MAX_CANDIDATES].tolist():
                yield index, other


def _signatures(thumbnails: Iterable[np.ndarray]) -> np.ndarray:
    """The same for all eight flips and turns: they only change the signs of a cosine transform, or transpose it."""
    band = _SIGNATURE_FREQUENCIES
    amplitudes = np.array([np.abs(cv2.dct(texture_of(thumbnail))[band, band]) for thumbnail in thumbnails])
    rows, columns = np.triu_indices(amplitudes.shape[1])
    vectors = amplitudes[:, rows, columns] + amplitudes[:, columns, rows]
    vectors -= vectors.mean(1, keepdims=True)
    return np.ascontiguousarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))
