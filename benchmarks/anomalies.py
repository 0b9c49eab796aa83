"""Verdicts on magnetic tiles: `--anomaly` beside anomalib's PatchCore at equal time, and a model that has the labels.

    python benchmarks/anomalies.py DATA

Targets: after a minute, an image AUROC of 0.90, and more than PatchCore's.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import numpy as np
from peers import run_peer_script
from scipy.stats import mannwhitneyu
from scoreboard import processor
from sets import magnetic_tile, stage_images, timed

GOOD = "MT_Free"
UNFRAGMENTED = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
"""Else PatchCore's coreset can fragment glibc's heap until the memory runs out."""


def ours(title: str, train: Path, test: Path, run: Path, seconds: float, *flags: str) -> str:
    trained, *_ = timed("train", train, "--out", run, "--time", f"{seconds:g}s", "--no-score", "--overwrite", *flags)
    scores, took, _ = timed("evaluate", run, test)
    verdicts = scores["verdicts"]
    wrong = verdicts["as_scored"]
    return (
        f"| {title} | {trained['seconds']:.0f} s | {verdicts['auroc']:.3f} | {wrong['missed']} of "
        f"{verdicts['other_images']} | {wrong['false_alarms']} of {verdicts['empty_images']} | {scores['images'] / took:.1f} |"
    )


def patchcore(good: Path, test: Path, folder: Path, seconds: float, coreset: float) -> str:
    shutil.rmtree(folder, ignore_errors=True)
    for kind in ("images", "labels"):
        stage_images(good, folder / "train" / kind, flat=True)
    images = stage_images(test, test.with_name("images"))
    job = {"seconds": seconds, "values": [], "test_images": str(images), "settings": {"coreset": coreset}}
    figures = run_peer_script("anomalib", job, folder, sys.stderr, UNFRAGMENTED)
    found = json.loads((folder / "scores.json").read_text())
    scores = np.array(list(found["scores"].values()))
    is_good = np.array([GOOD in name for name in found["scores"]])
    auroc = mannwhitneyu(scores[~is_good], scores[is_good]).statistic / is_good.sum() / (~is_good).sum()
    title = f"PatchCore, a coreset of {coreset:.0%} of {found['images']} images"
    return f"| {title} | {figures['seconds']:.0f} s | {auroc:.3f} | | | {figures['images_per_second']:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with magnetic-tile")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--out", type=Path, default=Path("runs/anomalies"))
    given = parser.parse_args()
    out, seconds = given.out.resolve(), given.seconds
    train, test = magnetic_tile(given.data).link(given.data, out)
    good = stage_images(train / GOOD, out / "good")
    rows = [
        ours("`--anomaly`, on the good images", good, test, out / "anomaly", seconds, "--anomaly"),
        ours("With the labels of the defects too", train, test, out / "supervised", seconds),
        *(patchcore(good, test, out / "peers" / f"{part}", seconds, part) for part in (0.1, 0.01)),
    ]
    head = "| Model | Trained for | Image AUROC | Missed | False alarms | Images/s |\n" + "|---" * 6 + "|"
    print("\n".join([head, *rows, "", processor()]))


if __name__ == "__main__":
    main()
