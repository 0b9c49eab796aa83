"""The time of `check`, start-up aside, against that of decoding the same files with Pillow on one core.

python benchmarks/checking.py DATA [--work FOLDER] [SET ...]

The generated sets are kept in `--work`, if that is named. Every time is taken in a process of its own.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import maskwright

COLD_TARGET = 1.2
WARM_TARGET = 0.25
SMALL_PAIRS = 20_000
SMALL_SIDE = 128
POLYGONS = 2_500
FLAGS = {"dsb2018": {}, "camvid": {"ignore": 11}, "small": {"ignore": 11}}


def cut_small_pairs(camvid: Path, folder: Path, number: int) -> None:
    """PNG crops of CamVid, numbered in no order."""
    rng = np.random.default_rng(0)
    frames = sorted(camvid.glob("*/*.jpg"))[:number]
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for frame, names in zip(frames, np.array_split(rng.permutation(number), len(frames)), strict=True):
        mask = cv2.imread(f"{frame.parent}annot/{frame.stem}.png", cv2.IMREAD_UNCHANGED)
        whole = {"images": cv2.imread(str(frame)), "masks": mask}
        for name in names:
            top, left = rng.integers(np.subtract(mask.shape, SMALL_SIDE))
            for kind, pixels in whole.items():
                crop = pixels[top : top + SMALL_SIDE, left : left + SMALL_SIDE]
                cv2.imwrite(str(folder / kind / f"{name:05}.png"), crop)


def draw_polygons(folder: Path, form: str) -> None:
    """The same octagons on one image of 2,000 x 2,000 pixels, as COCO or as GeoJSON."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True)
    cv2.imwrite(
        str(folder / "scene.jpg"), cv2.resize(rng.integers(256, size=(250, 250, 3), dtype=np.uint8), (2000, 2000))
    )
    angles = np.arange(9) * np.pi / 4
    rings = rng.uniform(20, 1980, (POLYGONS, 1, 2)) + 12 * np.stack([np.cos(angles), np.sin(angles)], 1)
    if form == "coco":
        outlines = [[ring[:-1].ravel().tolist()] for ring in rings]
        tree = {
            "images": [{"id": 1, "file_name": "scene.jpg", "height": 2000, "width": 2000}],
            "categories": [{"id": 1, "name": "cell"}],
            "annotations": [
                {"id": at, "image_id": 1, "category_id": 1, "segmentation": one} for at, one in enumerate(outlines)
            ],
        }
    else:
        shapes = [{"type": "Polygon", "coordinates": [ring.tolist()]} for ring in rings]
        features = [{"type": "Feature", "properties": {"class": "cell"}, "geometry": one} for one in shapes]
        tree = {"type": "FeatureCollection", "features": features}
    (folder / ("instances.json" if form == "coco" else "scene.geojson")).write_text(json.dumps(tree))


def decoding_seconds(folder: Path) -> float:
    files = [path for path in folder.rglob("*") if path.suffix in (".png", ".jpg")]
    for path in files:  # Neither side waits for the disk.
        path.read_bytes()
    started = time.perf_counter()
    for path in files:
        with Image.open(path) as image:
            image.load()
    return time.perf_counter() - started


def checking_seconds(folder: Path, flags: dict, tiny: Path, cache: Path) -> float:
    """The check of `tiny` pays for the imports."""
    os.environ["MASKWRIGHT_CACHE"] = str(cache)
    with redirect_stderr(StringIO()):
        maskwright.check(tiny)
        started = time.perf_counter()
        result = maskwright.check(folder, **flags)
    assert result.ok
    return time.perf_counter() - started


def in_new_process(measure: Callable[..., float], *arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main(data: Path, work: Path, names: list[str]) -> None:
    tiny, cache = work / "tiny", work / "cache"
    if not tiny.exists():
        cut_small_pairs(data / "camvid", tiny, 4)
    if "small" in names and not (work / "small").exists():
        cut_small_pairs(data / "camvid", work / "small", SMALL_PAIRS)
    for name in filter(FLAGS.__contains__, names):
        folder = work / name if name == "small" else data / name
        shutil.rmtree(cache, ignore_errors=True)
        floor = in_new_process(decoding_seconds, folder)
        print(f"{name}: decoding {floor:.2f} s")
        for state, target in (("cold", COLD_TARGET), ("warm", WARM_TARGET)):
            seconds = in_new_process(checking_seconds, folder, FLAGS[name], tiny, cache)
            verdict = "met" if seconds <= target * floor else "missed"
            print(f"  {state}: {seconds:.2f} s, {seconds / floor:.2f} times that; the target of {target} is {verdict}")
    for form in ("coco", "geojson") if "polygons" in names else ():
        if not (work / form).exists():
            draw_polygons(work / form, form)
        print(
            f"{POLYGONS:,} polygons as {form}: {in_new_process(checking_seconds, work / form, {}, tiny, cache):.2f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sets", nargs="*", default=[*FLAGS, "polygons"])
    parser.add_argument("--work", type=Path)
    asked = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(asked.data, asked.work or Path(temporary), asked.sets)
