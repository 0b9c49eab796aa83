"""Ten labelled images, without and with the rest of the training images as `--unlabelled`, at the same budget.

    python benchmarks/unlabelled.py DATA

The target is a gain of a point on each set. Run it with nothing else on the machine.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
from scoreboard import tasks
from sets import stage_images, timed

LABELLED = 10


def link_ten(train: Path, folder: Path, seed: int) -> None:
    """Evenly spread by name from a random start, with their masks."""
    images, masks = sorted(train.rglob("*.jpg")), sorted(train.rglob("*.png"))
    for index in (np.arange(LABELLED) + np.random.default_rng(seed).random()) * len(images) / LABELLED:
        for path in images[int(index)], masks[int(index)]:
            link = folder / path.relative_to(train)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())


def main(data: Path, work: Path, only: list[str], seconds: int, seeds: int) -> None:
    print("| Set | Seed | Labels alone | With unlabelled images | Validation |\n|---|---|---|---|---|")
    for name in only:
        chosen, gains = tasks(data)[name].data, []
        train, test = chosen.link(data, work)
        images = stage_images(train, work / f"{name}-images")
        for seed in range(seeds):
            ten, run, scores = work / f"{name}-{seed}", work / "run", []
            link_ten(train, ten, seed)
            for flags in ([], ["--unlabelled", images]):
                budget = "--time", f"{seconds}s", "--seed", seed, "--no-score", "--overwrite"
                timed("train", ten, "--out", run, *budget, *chosen.flags, *flags)
                scores.append(100 * timed("evaluate", run, test, "--split", "all", *chosen.flags)[0]["miou"])
            verdict = "keeps them" if "they stay in use" in (run / "log.txt").read_text() else "does not"
            print(f"| {chosen.title} | {seed} | {scores[0]:.1f} | {scores[1]:.1f} | {verdict} |", flush=True)
            gains.append(scores[1] - scores[0])
        print(f"| {chosen.title} | Mean gain | | {mean(gains):+.1f} | |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=["camvid", "dubai"], default=["camvid", "dubai"])
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(asked.data.resolve(), Path(temporary), asked.only, asked.seconds, asked.seeds)
