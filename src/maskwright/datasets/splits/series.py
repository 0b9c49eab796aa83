"""Slices and frames, known by their content: each looks like the next, and less like those further on."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from maskwright.datasets.splits.name_families import Numbered

_LEAST_LENGTH = 8
"""To be judged alone. Shorter runs of names are judged together, against each other."""
_LEAST_LIKENESS = 0.2
_LEAST_LEAD = 0.1
"""Both are correlations of thumbnails."""
_LEAST_SHARE_NEARER = 0.85
_BREAK = 0.25
"""Of the way from the likeness of strangers to that of neighbours. Below it, a new series starts."""


def find_series(names: Sequence[Numbered], thumbnails: Sequence[np.ndarray]) -> list[list[int]]:
    """The positions of each series' members, in its order."""
    by_parent = defaultdict(list)
    for index in sorted(range(len(names)), key=names.__getitem__):
        if names[index].counters:
            by_parent[names[index].parent].append(index)
    long = [[run] for run in by_parent.values() if len(run) >= _LEAST_LENGTH]
    short = [run for run in by_parent.values() if 1 < len(run) < _LEAST_LENGTH]

    found = []
    for runs in [*long, short]:
        if sum(len(run) - 1 for run in runs) < _LEAST_LENGTH - 1:
            continue
        near, far = _likeness(runs, thumbnails)
        lead = np.median(near) - np.median(far)
        if np.median(near) < _LEAST_LIKENESS or lead < _LEAST_LEAD or (near > far).mean() < _LEAST_SHARE_NEARER:
            continue
        if len(by_parent) > 1:
            found += runs
        else:  # Several stacks may have been numbered through.
            breaks = np.flatnonzero(near < np.median(far) + _BREAK * lead) + 1
            found += [part.tolist() for part in np.split(runs[0], breaks)]
    return found


def _likeness(runs: list[list[int]], thumbnails: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each but the last of a run: to the next, and to the one that is half of all files away."""
    order = [index for run in runs for index in run]
    has_next = np.array([index != run[-1] for run in runs for index in run])
    pictures = np.stack([thumbnails[index].ravel() for index in order]).astype(np.float32)
    near, far = ((pictures * np.roll(pictures, -lag, 0)).mean(1) for lag in (1, len(order) // 2))
    return near[has_next], far[has_next]
