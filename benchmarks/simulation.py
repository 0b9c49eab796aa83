"""How often the 95% interval of mIoU holds the true score, in simulation.

python benchmarks/simulation.py
"""

import numpy as np

from maskwright.scoring.intervals import intervals, overall

WORLDS = {"Objects of like sizes": 0.5, "Objects of very unlike sizes": 1.0}


def images(number: int, skew: float, rng: np.random.Generator) -> np.ndarray:
    """[number, 3, classes] counts of four classes: two are rare and often absent, and some images are hard for all."""
    true = rng.lognormal([10, 9, 7, 6], skew, (number, 4)) * (rng.random((number, 4)) < [1, 1, 0.7, 0.5])
    right = true * rng.beta(8, 2, (number, 1)) * rng.beta(12, 1.5, (number, 4))
    wrong = (true - right).sum(1, keepdims=True) * true / true.sum(1, keepdims=True)
    return np.stack([right, true, right + wrong], 1).round()


def coverage(number: int, skew: float, trials: int) -> float:
    rng = np.random.default_rng(1)
    truth = overall(images(300_000, skew, rng).sum(0))[0]
    found = (intervals(images(number, skew, rng), lambda sums: overall(sums)[:, :1])[0] for _ in range(trials))
    return float(np.mean([low <= truth <= high for low, high in found]))


if __name__ == "__main__":
    for name, skew in WORLDS.items():
        print(f"| {name} | " + " | ".join(f"{coverage(number, skew, 400):.1%}" for number in (30, 200)) + " |")
