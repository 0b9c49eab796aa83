"""The Click tool with a simulated user: its outlines, its speed through HTTP, and clicks against strokes as labels.

python benchmarks/clicks.py DATA [outlines|latency|models]
"""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import cv2
import httpx
import numpy as np
import torch
from paint_page import served
from painting import Session
from PIL import Image
from pycocotools.coco import COCO
from sets import nuclei
from stroke_sets import STROKES_OF_A_CLASS, Pool, miou, stroke_from

import maskwright
from maskwright.apps.paint.clicks import EncodedView
from maskwright.apps.paint.gallery import key_of
from maskwright.models.sam import Sam
from maskwright.schema.painting import Patch
from maskwright.schema.window import Window

ACTIONS = 3
GOOD_ENOUGH = 0.9
"""The IoU at which the user goes on to the next object."""
OBJECTS_OF_AN_IMAGE = 4
SMALL, LARGE = 32**2, 96**2
"""COCO's bounds of areas."""
ZOOM_BELOW = 1 / 20
WAYS = "box first", "clicks alone", "box first, no zoom", "clicks alone, no zoom"
MIN_PURITY = 0.9
SEEDS, STEPS = range(2), 100
Outliner = Callable[[tuple, tuple | None], np.ndarray]
"""From clicks and a box to a mask of the whole image."""


class Scene(NamedTuple):
    pixels: np.ndarray
    objects: list[np.ndarray]


def some_of(objects: list, seed: int) -> list:
    return [objects[at] for at in np.random.default_rng(seed).permutation(len(objects))[:OBJECTS_OF_AN_IMAGE]]


def nuclei_scenes(data: Path, *, for_tuning: bool = False) -> Iterator[Scene]:
    for seed, folder in enumerate(sorted((data / "dsb2018" / "stage1_train").iterdir())):
        if nuclei(data).part(Path("stage1_train", folder.name, "images")) == ("train" if for_tuning else "test"):
            masks = some_of(sorted(folder.glob("masks/*.png")), seed)
            image = Image.open(next(folder.glob("images/*.png"))).convert("RGB")
            yield Scene(np.array(image), [np.array(Image.open(path).convert("L")) > 0 for path in masks])


def coco_scenes(data: Path, *, for_tuning: bool = False) -> Iterator[Scene]:
    """Every second image by id is for tuning. Crowds are left out."""
    folder = data / "formats" / "coco"
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(folder / "annotations" / "instances_val2017.json")
    for number in sorted(coco.imgs)[0 if for_tuning else 1 :: 2]:
        if objects := some_of(coco.loadAnns(coco.getAnnIds(number, iscrowd=False)), number):
            image = Image.open(folder / "val2017" / coco.imgs[number]["file_name"]).convert("RGB")
            yield Scene(np.array(image), [np.ascontiguousarray(coco.annToMask(one)) > 0 for one in objects])


def box_around(mask: np.ndarray) -> tuple[int, int, int, int]:
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return left, top, left + width, top + height


def next_click(truth: np.ndarray, found: np.ndarray) -> tuple[float, float, int]:
    """The usual rule: the point that lies deepest in an error."""
    errors = found & ~truth, truth & ~found
    depths = np.stack([cv2.distanceTransform(np.pad(one, 1).view(np.uint8), cv2.DIST_L2, 5) for one in errors])
    label, row, column = map(int, np.unravel_index(depths.argmax(), depths.shape))
    return column - 0.5, row - 0.5, label


def iou(truth: np.ndarray, found: np.ndarray) -> float:
    return np.count_nonzero(truth & found) / np.count_nonzero(truth | found)


def act(outline: Outliner, truth: np.ndarray, *, box_first: bool) -> list[float]:
    """The IoU after each action. Nothing is undone."""
    box, clicks, found, scores = box_around(truth) if box_first else None, (), np.zeros_like(truth), []
    for turn in range(ACTIONS):
        if iou(truth, found) < GOOD_ENOUGH:
            clicks += () if box and turn == 0 else (next_click(truth, found),)
            found = outline(clicks, box)
        scores.append(iou(truth, found))
    return scores


def outliner(sam: Sam, pixels: np.ndarray, window: Window | None = None) -> Outliner:
    window = window or Window(0, 0, *pixels.shape[:2])
    view = EncodedView(sam, pixels[window.slices], window)

    def outline(clicks: tuple, box: tuple | None) -> np.ndarray:
        mask = np.zeros(pixels.shape[:2], bool)
        if found := view.outline(clicks, box):
            mask[found[0].slices] = found[1]
        return mask

    return outline


def zoomed_to(truth: np.ndarray) -> Window | None:
    """A square around the object, if that is small on the screen."""
    left, top, right, bottom = box_around(truth)
    across = max(right - left, bottom - top)
    if across >= ZOOM_BELOW * max(truth.shape):
        return None
    size = np.minimum(truth.shape, max(4 * across, 64))
    corner = np.clip((np.array([top + bottom, left + right]) - size) // 2, 0, truth.shape - size)
    return Window(*corner.tolist(), *size.tolist())


def outlines(data: Path, work: Path) -> None:
    sam = Sam.pretrained(torch.device("cpu"))
    for name, scenes in {"dsb2018": islice(nuclei_scenes(data), 0, None, 2), "COCO": coco_scenes(data)}.items():
        areas, scores, zooms = [], [], 0
        for pixels, objects in scenes:
            whole = outliner(sam, pixels)
            for truth in objects:
                close = outliner(sam, pixels, window) if (window := zoomed_to(truth)) else whole
                scores.append([act(one, truth, box_first=way) for one in (close, whole) for way in (True, False)])
                areas.append(np.count_nonzero(truth))
                zooms += window is not None
        sizes = np.digitize(areas, [SMALL, LARGE])
        for size, chosen in {"all": sizes >= 0, "small": sizes == 0, "medium": sizes == 1, "large": sizes == 2}.items():
            for way, found in zip(WAYS, np.array(scores)[chosen].swapaxes(0, 1), strict=True):
                if len(found) > 1:
                    error = found[:, -1].std(ddof=1) / len(found) ** 0.5
                    print(f"{name}, {size} ({len(found)}), {way}: {found.mean(0).round(3)} +- {error:.3f}")
        print(f"{name}: zoomed to {zooms}", flush=True)


def latency(data: Path, work: Path) -> None:
    """Three clicks on each of a photo's objects, from the request until its answer is parsed."""
    scenes = [scene for scene in coco_scenes(data) if len(scene.objects) == OBJECTS_OF_AN_IMAGE][:3]
    (work / "images").mkdir()
    for at, scene in enumerate(scenes):
        Image.fromarray(scene.pixels).save(work / "images" / f"{at}.png")
    waits, seconds = [], []
    with served(work / "images", work / "painted") as server:
        origin = f"http://127.0.0.1:{server.port}"
        client = httpx.Client(base_url=origin, headers={"Origin": origin}, timeout=60, trust_env=False)
        client.get(server.address)
        for at, (pixels, objects) in enumerate(scenes):
            view, started = {"image": key_of(f"{at}.png"), "window": [0, 0, *pixels.shape[:2]]}, time.monotonic()
            while not client.post("/click/view", json=view).raise_for_status().json()["ready"]:
                time.sleep(0.1)
            waits.append(time.monotonic() - started)
            for truth in objects:
                points, found = [], np.zeros_like(truth)
                for _ in range(ACTIONS):
                    points.append(next_click(truth, found))
                    started = time.monotonic()
                    answer = client.post("/click/outline", json=view | {"points": points}).raise_for_status().json()
                    seconds.append(time.monotonic() - started)
                    found = np.zeros_like(truth)
                    if patch := answer["patch"] and Patch(**answer["patch"]):
                        found[patch.window.slices] = patch.unpacked()
    print(f"Views were ready after {np.round(waits, 1)} s; the first includes loading the model")
    print(
        f"{len(seconds)} clicks: a median of {np.median(seconds):.3f} s, and at most {max(seconds):.3f} s", flush=True
    )


def labelled_both_ways(
    labels: np.ndarray, outline: Outliner, background: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """With strokes; and with a click in place of each stroke at whose start the preview lies in the right class.

    The outline's errors stay in the labels. The background is no object, and gets strokes either way.
    """
    strokes, clicks = np.full((2, *labels.shape), -1, np.int16)
    for index in np.unique(labels[labels >= 0]):
        for start in rng.choice(np.argwhere(labels == index), STROKES_OF_A_CLASS):
            stroke, preview = stroke_from(start, labels, rng), outline(((*(start[::-1] + 0.5).tolist(), 1),), None)
            is_good = index != background and preview.any() and np.mean(labels[preview] == index) >= MIN_PURITY
            strokes[stroke] = index
            clicks[preview & (clicks < 0) if is_good else stroke] = index
    return strokes, clicks


def models(data: Path, work: Path) -> None:
    """The live model for each seed, and a short `train` for the first on the nuclei."""
    sam = Sam.pretrained(torch.device("cpu"))
    for name, background in {"dsb2018": 0, "camvid": None}.items():
        pool, folder = Pool(name, data, work), Path(tempfile.mkdtemp(dir=work))
        (painted, scored), seeing = pool.pairs(0), None
        outliners = [outliner(sam, pair.pixels) for pair in painted]
        for seed in SEEDS:
            rng = np.random.default_rng(seed)
            both = [
                labelled_both_ways(pair.labels, one, background, rng)
                for pair, one in zip(painted, outliners, strict=True)
            ]
            for way, masks in zip(("strokes", "clicks"), zip(*both, strict=True), strict=True):
                session = Session(painted + scored, pool.classes, folder, seeing)
                seeing = session.seeing
                for at, mask in enumerate(masks):
                    session.paint(at, mask)
                found = [session.predicted(len(painted) + at) for at in range(len(scored))]
                print(f"{name}, seed {seed}, {way}: live mIoU {miou(scored, found, pool.classes):.1f}", flush=True)
                if seed == 0 and name == "dsb2018":
                    maskwright.train(session.store.folder.folder, out=folder / way, steps=STEPS)
                    model = maskwright.load(folder / way)
                    found = [model.predict(pair.pixels, indices=True) for pair in scored]
                    print(f"{name}, {way}: trained mIoU {miou(scored, found, pool.classes):.1f}", flush=True)


if __name__ == "__main__":
    jobs = [job for job in (outlines, latency, models) if job.__name__ in sys.argv[2:]]
    for job in jobs or (outlines, latency, models):
        with tempfile.TemporaryDirectory() as temporary:
            job(Path(sys.argv[1]), Path(temporary))
