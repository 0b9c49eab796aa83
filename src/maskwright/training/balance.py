"""How often each source and each class is drawn, for crops of pixels and for windows of tokens alike."""

from dataclasses import dataclass

import numpy as np

_TINY = 1e-30


@dataclass(frozen=True)
class Balance:
    aimed: float
    """The fraction of the draws that are aimed at a class, which is drawn evenly."""
    classes: np.ndarray
    """Whether any is aimed at each."""
    by_size: bool = True
    """Whether a source with more labels is drawn more often."""

    def weights(self, counts: np.ndarray) -> np.ndarray:
        """From counts [..., classes] to [..., 1 + classes]: for a draw that is not aimed, and for one at each class.

        Those go by the root, so that small things are not drowned by large ones.
        """
        weights = np.concatenate([counts.sum(-1, keepdims=True), np.sqrt(counts) * self.classes], -1)
        return weights if self.by_size else np.sign(weights)

    def chances(self, weights: np.ndarray) -> np.ndarray:
        """Of each entry of weights [sources, 1 + classes]. A class that no source has gets no draws."""
        totals = weights.sum(0)
        has_class = totals[1:] > 0
        aimed = self.aimed if has_class.any() else 0
        return weights * (np.append(1 - aimed, aimed * has_class / max(has_class.sum(), 1)) / totals.clip(min=_TINY))


class Lottery:
    def __init__(self, balance: Balance, weights: np.ndarray) -> None:
        self._sources, self._cumulative = len(weights), balance.chances(weights).T.cumsum()

    def draw(self, number: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """For each draw, a source, and the class that it is aimed at or else -1."""
        drawn = self._cumulative.searchsorted(rng.random(number) * self._cumulative[-1], side="right")
        return drawn % self._sources, drawn // self._sources - 1


def by_class(classes: np.ndarray, places: np.ndarray) -> dict[int, np.ndarray]:
    """The places of each class, from some that are in the order of their classes."""
    present, firsts = np.unique(classes, return_index=True)
    return dict(zip(present.tolist(), np.split(places, firsts)[1:], strict=True))
