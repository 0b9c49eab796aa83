"""Can a prediction be trusted? How many spoiled and foreign images are named, what that costs, and the calibration error.

    python benchmarks/trust.py DATA

Each set gets a model of one minute, which is kept under --out. Every test image is spoiled in each way.
Targets: 95% of the spoiled and the foreign images are named, at most 2% of the test images as they are, in under 5% of
the time; and a calibration error under 3%.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scoreboard import processor, tasks
from sets import magnetic_tile, stage_images, timed

from maskwright.inference.familiarity import Familiarity
from maskwright.io.raster import ArrayRaster
from maskwright.schema.model_config import ModelConfig


def resized(factor: float) -> Callable[[np.ndarray], np.ndarray]:
    how = cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR
    return lambda image: cv2.resize(image, None, fx=factor, fy=factor, interpolation=how)


SPOILED = {
    "Blurred by 3 pixels": lambda image: cv2.GaussianBlur(image, (0, 0), 3),
    "Times 0.4": lambda image: (image * 0.4).astype(np.uint8),
    "Plus 60": lambda image: (image.astype(int) + 60).clip(max=255).astype(np.uint8),
    "4 times as large": resized(4),
    "A quarter as large": resized(1 / 4),
}


def named(images: Iterable[np.ndarray], config: ModelConfig) -> float:
    familiarity = Familiarity(config)
    rasters = (ArrayRaster(np.atleast_3d(image)) for image in images)
    return float(np.mean([bool(familiarity.inspect(raster).unfamiliar) for raster in rasters]))


def read(folder: Path, config: ModelConfig) -> list[np.ndarray]:
    mode = "L" if config.bands.count == 1 else "RGB"
    return [np.array(Image.open(path).convert(mode)) for path in sorted(folder.rglob("*.*"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the scoreboard's sets, with magnetic-tile")
    parser.add_argument("--out", type=Path, default=Path("runs/trust"))
    given = parser.parse_args()
    out, by_name = given.out.resolve(), tasks(given.data)
    sets = [*(by_name[name].data for name in ("camvid", "dubai", "nuclei")), magnetic_tile(given.data)]
    folders = {one: one.link(given.data, out) for one in sets}
    images = {one: stage_images(test, test.with_name("images")) for one, (_, test) in folders.items()}

    columns = [
        "Set",
        "As they are",
        *SPOILED,
        "Foreign",
        "Time",
        "Calibration error",
        "Least confident fifth, and rest",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for one, (train, test) in folders.items():
        run = out / one.folder
        if not run.exists():
            timed("train", train, "--out", run, "--time", "60s", "--no-score", *one.flags)
        found = timed("evaluate", run, test, *one.flags)[0]["calibration"]
        seconds = timed("predict", run, images[one], "--out", run / "masks", "--overwrite")[1]
        config = ModelConfig.in_folder(run / "model")
        own = read(images[one], config)
        started = time.monotonic()
        rates = [named(own, config)]
        cost = (time.monotonic() - started) / seconds
        rates += [named(map(spoil, own), config) for spoil in SPOILED.values()]
        rates.append(named((image for other in sets if other != one for image in read(images[other], config)), config))
        cells = [one.title, *(f"{rate:.1%}" for rate in (*rates, cost)), "not calibrated", "-"]
        if found:
            cells[-2:] = f"{found['error']:.1%}", f"{100 * found['least_sure']:.1f}, {100 * found['others']:.1f}"
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{processor()}")


if __name__ == "__main__":
    main()
