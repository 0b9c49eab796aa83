"""Object F1 on nuclei, verdicts on generated parts, and the memory and time of counting in large scenes."""

import argparse
import csv
import tempfile
from pathlib import Path

import cv2
import numpy as np
from object_sets import part, write_pairs
from sets import nuclei, timed, write_geotiff

PATTERN = 512
DISCS = 7
"""Pairs along each side of the pattern, which gives 100,352 discs in the largest scene."""
SCENES = (4096, 8192, 16384)


def count_nuclei(data: Path, work: Path) -> None:
    training, test = nuclei(data).link(data, work)
    trained, _, memory = timed("train", training, "--out", work / "nuclei", "--time", "5m", "--overwrite")
    scores, *_ = timed("evaluate", work / "nuclei", test, "--per-image", work / "nuclei.csv")
    print(f"Nuclei, saved after {trained['seconds']:.0f} s in {memory:.1f} GB: {scores['objects']}", flush=True)
    rows = list(csv.DictReader((work / "nuclei.csv").read_text(encoding="utf-8-sig").splitlines()))
    for title, wanted in (("Fluorescence", True), ("Others", False)):
        chosen = [row for row in rows if is_fluorescence(test / row["image"]) == wanted]
        true, found, matched = (
            sum(int(row[f"objects {key}"]) for row in chosen) for key in ("true", "predicted", "matched")
        )
        print(
            f"{title}: F1 {200 * matched / (true + found):.1f} on {len(chosen)} images with {true:,} nuclei", flush=True
        )


def is_fluorescence(path: Path) -> bool:
    """Grey, and mostly dark. The others are stained tissue and bright-field images."""
    pixels = cv2.imread(str(path))
    return bool((pixels == pixels[..., :1]).all() and np.median(pixels) < 128)


def judge_parts(_: Path, work: Path) -> None:
    write_pairs(work / "parts" / "train", part, range(400))
    write_pairs(work / "parts" / "test", part, range(400, 600))
    trained, *_ = timed("train", work / "parts", "--out", work / "parts-run", "--time", "1m", "--overwrite")
    print(f"Parts: {trained['scores']['verdicts']}", flush=True)


def discs(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Pairs that touch."""
    rng = np.random.default_rng(seed)
    numbers, pitch = np.zeros((PATTERN, PATTERN), np.uint8), PATTERN // DISCS
    for index, place in enumerate(np.ndindex(DISCS, DISCS)):
        middle, angle = (np.array(place) + 0.5) * pitch + rng.uniform(-8, 8, 2), rng.uniform(0, np.pi)
        for number, side in enumerate((-9, 9), 2 * index + 1):
            centre = middle + side * np.array([np.cos(angle), np.sin(angle)])
            cv2.circle(numbers, centre.astype(int).tolist(), 10, number, -1)
    return (40 + 120 * (numbers[..., None] > 0) + rng.integers(40, size=(PATTERN, PATTERN, 3))).astype(
        np.uint8
    ), numbers


def count_scenes(_: Path, work: Path) -> None:
    run, scene, out = work / "discs-run", work / "scene.tif", work / "counted"
    timed("train", write_pairs(work / "discs", discs, range(6)), "--out", run, "--model", "tiny", "--steps", 150)
    print("| Scene | Discs | Counted | Peak memory | Time | For a million pixels |\n|---|---|---|---|---|---|")
    for side in SCENES:
        write_geotiff(scene, discs(99)[0], side, side)
        _, seconds, memory = timed("predict", run, scene, "--out", out, "--objects")
        (row,) = csv.DictReader((out / "counts.csv").read_text(encoding="utf-8-sig").splitlines())
        counts = f"{2 * (DISCS * side // PATTERN) ** 2:,} | {int(row['count']):,}"
        cost = f"{memory:.2f} GB | {seconds:.0f} s | {seconds / side**2 * 1e6:.2f} s"
        print(f"| {side:,} x {side:,} | {counts} | {cost} |", flush=True)


PARTS = {"nuclei": count_nuclei, "parts": judge_parts, "scenes": count_scenes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    parser.add_argument("--only", choices=PARTS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in [given.only] if given.only else PARTS:
            PARTS[name](given.data, given.out or Path(temporary))


if __name__ == "__main__":
    main()
