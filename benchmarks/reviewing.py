"""`review` on CamVid: does it find spoiled masks?

python benchmarks/reviewing.py DATA
"""

import shutil
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

import maskwright

HEAD_ALONE = {"model.detail": [], "model.scale": 0.71, "augment.mirror": False}
SPOILS = ("shifted", "mirrored", "class swapped", "object erased")
VOID, OBJECTS = 11, (2, 6, 7, 8, 9, 10)


def spoil(mask: np.ndarray, how: str, rng: np.random.Generator) -> np.ndarray:
    if how == "shifted":
        return np.roll(mask, rng.choice([-1, 1], 2) * rng.integers(12, 31, 2), (0, 1))
    if how == "mirrored":
        return mask[:, ::-1]
    if how == "class swapped":
        shares = np.bincount(mask.ravel(), minlength=VOID)[:VOID] / mask.size
        old = rng.choice(np.flatnonzero(shares > 0.01))
        return np.where(mask == old, np.uint8((old + rng.integers(1, VOID)) % VOID), mask)
    parts = (cv2.connectedComponents((mask == value).view(np.uint8))[1] for value in OBJECTS)
    largest = max((own == 1 + np.bincount(own.ravel(), minlength=2)[1:].argmax() for own in parts), key=np.sum)
    around = mask[(cv2.dilate(largest.view(np.uint8), np.ones((7, 7))) > 0) & ~largest & (mask != VOID)]
    return np.where(largest, np.uint8(np.bincount(around, minlength=1).argmax()), mask)


def copy(camvid: Path, target: Path, split: str, images: list[Path]) -> None:
    for folder in (split, f"{split}annot"):
        (target / folder).mkdir(parents=True, exist_ok=True)
    for image in images:
        shutil.copy(image, target / split)
        shutil.copy(camvid / f"{split}annot" / f"{image.stem}.png", target / f"{split}annot")


def spoiled(camvid: Path, work: Path, seed: int) -> None:
    rng, images = np.random.default_rng(seed), sorted((camvid / "train").iterdir())
    copy(camvid, work / "data", "train", images)
    copy(camvid, work / "data", "val", sorted((camvid / "val").iterdir())[:2])
    chosen = {
        images[at].stem: SPOILS[n % 4] for n, at in enumerate(rng.choice(len(images), round(len(images) / 10), False))
    }
    for stem, how in chosen.items():
        path = work / "data" / "trainannot" / f"{stem}.png"
        cv2.imwrite(str(path), spoil(cv2.imread(str(path), cv2.IMREAD_UNCHANGED), how, rng))
    run = maskwright.train(work / "data", out=work / "run", ignore=VOID, steps=600, score=False)
    top = {Path(suspect.image).stem for suspect in maskwright.review(run).suspects[: len(chosen)]}
    kinds = {
        how: f"{sum(chosen[s] == how for s in top & chosen.keys())} of {list(chosen.values()).count(how)}"
        for how in SPOILS
    }
    print(f"{len(top & chosen.keys())} of the top {len(chosen)} are spoiled: {kinds}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        spoiled(Path(sys.argv[1]) / "camvid", Path(temporary), 0)
