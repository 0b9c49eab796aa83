"""`review` on CamVid: does it find spoiled masks, and do its picks to label beat random ones?

python benchmarks/reviewing.py DATA [spoiled | picks]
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


def picks(camvid: Path, work: Path, seed: int) -> None:
    """Ten labelled images and ten more from a pool of 100, scored on every third validation image."""
    order = list(np.random.default_rng(seed).permutation(sorted((camvid / "train").iterdir())))
    first, pool = order[:10], order[10:110]

    def score(name: str, images: list[Path]) -> float:
        copy(camvid, work / name, "train", images)
        copy(camvid, work / name, "val", sorted((camvid / "val").iterdir())[::3])
        changes, logged = HEAD_ALONE | {"validation_tiles": 34, "validations": 1, "cached_views": 20}, {}
        options = {"steps": 500, "ignore": VOID, "set": changes, "score": False, "seed": seed}
        maskwright.train(work / name, out=work / f"{name}-run", sink=lambda _, values: logged.update(values), **options)
        return 100 * logged["val_miou"]

    before = score("first", first)
    copy(camvid, work / "pool", "train", pool)
    ranked = maskwright.review(work / "first-run", work / "pool" / "train", folds=2).label_next
    ours, random = score("ours", first + [camvid / "train" / p.image for p in ranked[:10]]), score("random", order[:20])
    print(f"| {seed} | {before:.1f} | {random:.1f} | {ours:.1f} |", flush=True)


if __name__ == "__main__":
    jobs = [(spoiled, 0), *((picks, seed) for seed in range(10))]
    for job, seed in jobs:
        if job.__name__ in (sys.argv[2:3] or [job.__name__]):
            with tempfile.TemporaryDirectory() as temporary:
                job(Path(sys.argv[1]) / "camvid", Path(temporary), seed)
