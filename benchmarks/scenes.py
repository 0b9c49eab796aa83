"""Peak memory and time of `predict` with `--model tiny`, on three shapes of scene.

python benchmarks/scenes.py
"""

import tempfile
from pathlib import Path

import numpy as np
from sets import timed, write_geotiff

from maskwright.api.demo import scene, write_scenes

SIZES = ((64, 64), (4096, 4096), (16384, 16384), (512, 200_000))


def main(work: Path) -> None:
    write_scenes(work / "data")
    timed("train", work / "data", "--out", work / "run", "--model", "tiny", "--steps", 60, "--no-score")
    pattern = np.tile(scene(99)[0][:128, :128], (4, 4, 1))
    print("| Scene | Peak memory | Time | Beyond start-up, for a million pixels |\n|---|---|---|---|")
    start_up = None
    for height, width in SIZES:
        write_geotiff(work / "scene.tif", pattern, height, width)
        _, seconds, gigabytes = timed("predict", work / "run", work / "scene.tif", "--out", work / "masks")
        if start_up is None:
            start_up = seconds
            continue
        each = (seconds - start_up) / (height * width / 1e6)
        print(f"| {height} x {width} | {gigabytes:.2f} GB | {seconds:.0f} s | {each:.2f} s |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
