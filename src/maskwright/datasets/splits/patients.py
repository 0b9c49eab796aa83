"""Which files are of one patient, by their headers or their names."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.support.names import stem_of

_PATIENT_WORDS = re.compile(r"patient|pat|pt|p|subject|subj|sub|participant|case|donor|animal|mouse")
_MOST_SCANS = 12
"""Of one patient, as a rule. A number that more files share is that of a site or a year."""
_LEAST_PATIENTS = 3


def patients_of(images: Sequence[Path], stated: Sequence[str], root: Path) -> list[Hashable]:
    """A key for each image. `stated` has the IDs from headers, which anonymisers may have made all alike."""
    if all(stated) and len(set(stated)) > 1:
        return list(stated)

    named = named_patients(images, root)
    if named:
        return named

    names = [_words(image, root) for image in images]
    for numbers in range(1, 1 + min(sum(map(str.isdecimal, words)) for words in names)):
        starts = [_up_to_number(words, numbers) for words in names]
        sizes = Counter(starts)
        if len(sizes) >= _LEAST_PATIENTS and len(images) / len(sizes) <= _MOST_SCANS:
            return list(starts)
    return list(images)


def named_patients(images: Sequence[Path], root: Path) -> list[Hashable]:
    """A key for each image, or none at all unless each name has a patient, and they are not all one."""
    named = [_up_to_patient(_words(image, root)) for image in images]
    return list(named) if all(named) and len(set(named)) > 1 else []


def _words(image: Path, root: Path) -> tuple[str, ...]:
    names = (*path_words.folders(image, root), stem_of(image))
    return tuple(word for name in names for word in path_words.all_words(name))


def _up_to_patient(words: tuple[str, ...]) -> tuple[str, ...]:
    """`patient`, `7` for `train/patient7/frame1`. A site's folder before it stays, since each may count from 1."""
    for place in range(1, len(words)):
        if words[place].isdecimal() and _PATIENT_WORDS.fullmatch(words[place - 1]):
            return tuple(word for word in words[: place + 1] if word not in path_words.KNOWN | {"tr", "ts"})
    return ()


def _up_to_number(words: tuple[str, ...], numbers: int) -> tuple[str, ...]:
    places = [place for place, word in enumerate(words) if word.isdecimal()]
    return words[: places[numbers - 1] + 1]
