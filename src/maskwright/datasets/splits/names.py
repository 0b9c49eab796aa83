"""Names that stand for a split only where something else bears it out: a twin, or a place in a list."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from maskwright.datasets.layout import path_words

SPLIT_WORDS = {
    **path_words.SPLITS,
    "eval": "val",
    "evaluation": "val",
    "dev": "val",
    "holdout": "test",
    "tr": "train",
    "te": "test",
}
_STARTS_WITH_A_SPLIT = re.compile(r"(?P<word>training|train|validation|valid|val|testing|test)(?P<tail>.*)")


class Hint(NamedTuple):
    split: str
    rest: str
    """The name without the word for the split."""


def split_hint(name: str) -> Hint | None:
    """The split that `traincrop` or `DUTS-TE` may stand for. `train_val` has two, and so gives no hint."""
    words = path_words.all_words(name)
    hints = []
    for place, word in enumerate(words):
        before, after = "".join(words[:place]), "".join(words[place + 1 :])
        match = _STARTS_WITH_A_SPLIT.fullmatch(word)
        if word in SPLIT_WORDS:
            hints.append(Hint(SPLIT_WORDS[word], before + after))
        elif match:
            hints.append(Hint(SPLIT_WORDS[match["word"]], before + match["tail"] + after))
    return hints[0] if len(hints) == 1 else None


def splits_of_twins(names: Iterable[str]) -> dict[str, str]:
    """The splits of names that differ only in their hint, if one is for training: `traincrop` and `testcrop`.

    `valley` has no twin `trainley`, so it is no split.
    """
    by_rest: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        hint = split_hint(name)
        if hint:
            by_rest[hint.rest][name] = hint.split
    splits: dict[str, str] = {}
    for twins in by_rest.values():
        hinted = set(twins.values())
        if "train" in hinted and len(hinted) > 1:
            splits |= twins
    return splits
