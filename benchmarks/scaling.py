"""Time and memory of `check` and `train` on CamVid and on ten times its files.

python benchmarks/scaling.py DATA
"""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from sets import timed


def enlarge(source: Path, target: Path) -> None:
    """Each copy is rolled sideways by another amount, so that no cache can serve one for another."""
    for path in source.glob("*/*"):
        folder = target / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        picture = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        for copy in range(10):
            cv2.imwrite(str(folder / f"{copy}_{path.name}"), np.roll(picture, 47 * copy, 1))


def main(data: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        enlarge(data / "camvid", work / "large")
        small, large = (timed("check", folder, "--ignore", 11) for folder in (data / "camvid", work / "large"))
        for result, seconds, gigabytes in (small, large):
            print(f"check, {result['pairs']} pairs: {seconds:.1f} s, {1000 * gigabytes:.0f} MB")
        print(
            f"ten times the files: {large[1] / small[1]:.1f} times the time, {large[2] / small[2]:.2f} times the memory"
        )
        options = ["--ignore", 11, "--out", work / "run", "--time", "1m", "--no-score"]
        _, seconds, gigabytes = timed("train", work / "large", *options)
        print(f"train --time 1m on ten times the files: {seconds:.0f} s, {gigabytes:.1f} GB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
