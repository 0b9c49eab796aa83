"""The live model against a forest, a minute of `train` on strokes, suggested spots, and the page's speed.

python benchmarks/painting.py DATA [accuracy|training|spots|latency|opening]
"""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
import torch
from paint_page import chromium, paint_with_mouse, served, settle
from PIL import Image
from sets import timed, write_geotiff
from stroke_sets import NAMES, Pair, Pool, forest, miou, stroke_from, strokes_on

import maskwright
from maskwright.apps.paint.features import FeatureCache
from maskwright.apps.paint.gallery import Gallery, key_of
from maskwright.apps.paint.ink import Ink
from maskwright.apps.paint.live_model import LiveModel
from maskwright.apps.paint.store import Store, new_fill
from maskwright.data.formats.painting import PaintFolder
from maskwright.schema.painting import Mark, Patch
from maskwright.schema.window import Window

SEEDS = range(2)
STROKES_DOWN = (300, 3000)
SPOT_SEEDS, SPOT_IMAGES, SPOTS = range(10), 10, 25


class Session:
    """A painting of some images, without the page. Their class indices count from 0, and its numbers from 1."""

    def __init__(self, pairs: list[Pair], classes: int, work: Path, seeing: FeatureCache | None = None) -> None:
        self.pairs, self.keys = pairs, [key_of(f"{at:02}.png") for at in range(len(pairs))]
        (work / "images").mkdir(exist_ok=True)
        for at, pair in enumerate(pairs if seeing is None else ()):
            Image.fromarray(pair.pixels).save(work / "images" / f"{at:02}.png", compress_level=1)
        self.gallery = Gallery(work / "images")
        self.store = Store(PaintFolder(Path(tempfile.mkdtemp(dir=work))), self.gallery)
        for _ in range(classes):
            self.store.add_class()
        self.seeing = seeing or FeatureCache(self.gallery, torch.device("cpu"))
        self.model = LiveModel(self.store, Ink(self.store, self.gallery), self.seeing, None)

    def paint(self, at: int, strokes: np.ndarray) -> None:
        left, top, width, height = cv2.boundingRect((strokes >= 0).view(np.uint8))
        box = Window(top, left, height, width)
        self.store.add(self.keys[at], new_fill(), [Patch.of(strokes[box.slices] + 1, box)])

    def predicted(self, at: int) -> np.ndarray:
        found = np.zeros(self.pairs[at].labels.shape, int)
        for patch in self.model.prediction(self.keys[at], self.gallery.size(self.keys[at]).whole):
            found[patch.window.slices] = patch.unpacked().astype(int) - 1
        return found


def painted_session(pool: Pool, seed: int, work: Path) -> tuple[Session, list[Pair], list[Pair]]:
    (painted, scored), rng = pool.pairs(seed), np.random.default_rng(seed)
    painted = [Pair(pair.pixels, strokes_on(pair.labels, rng)) for pair in painted]
    session = Session(painted + scored, pool.classes, Path(tempfile.mkdtemp(dir=work)))
    for at, pair in enumerate(painted):
        session.paint(at, pair.labels)
    return session, painted, scored


def accuracy(data: Path, work: Path) -> None:
    for name in NAMES:
        pool, scores = Pool(name, data, work), []
        for seed in SEEDS:
            session, painted, scored = painted_session(pool, seed, work)
            live = [session.predicted(len(painted) + at) for at in range(len(scored))]
            scores.append([miou(scored, masks, pool.classes) for masks in (live, forest(painted, scored))])
        print(
            f"{name}: live and forest {np.mean(scores, 0).round(1)}; by seed {np.round(scores, 1).tolist()}", flush=True
        )


def training(data: Path, work: Path) -> None:
    pool = Pool("camvid", data, work)
    for seed in SEEDS:
        session, _, scored = painted_session(pool, seed, work)
        result, *_ = timed("train", session.store.folder.folder, "--out", work / f"run{seed}", "--time", "60s")
        model = maskwright.load(work / f"run{seed}")
        score = miou(scored, [model.predict(pair.pixels, indices=True) for pair in scored], pool.classes)
        print(f"Seed {seed}: mIoU {score:.1f}, saved after {result['seconds']:.0f} s", flush=True)


def random_spot(pairs: list[Pair], index: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
    at = rng.choice([at for at, pair in enumerate(pairs) if (pair.labels == index).any()])
    return at, rng.choice(np.argwhere(pairs[at].labels == index))


def suggested_spot(session: Session) -> tuple[int, np.ndarray]:
    """One on a pixel that has no true label is passed over."""
    while True:
        key, x, y, _ = session.model.next_spot()
        at = session.keys.index(key)
        if at < SPOT_IMAGES and session.pairs[at].labels[int(y), int(x)] >= 0:
            return at, np.array([y, x], int)


def spots(data: Path, work: Path, *, for_tuning: bool = False) -> None:
    """After a stroke of each class, more are painted at suggested spots, or at random ones of each class in turn."""
    pool = Pool("camvid", data, work)
    painted, scored = pool.pairs(0, SPOT_IMAGES, for_tuning=for_tuning)
    present = np.unique([index for pair in painted for index in np.unique(pair.labels) if index >= 0])
    first = Session(painted, pool.classes, work)
    for key in first.keys:
        for place in first.seeing.places(key):
            first.seeing.tokens(place)
    judge = Session(scored, pool.classes, Path(tempfile.mkdtemp(dir=work)))

    def score(seed: int, *, suggested: bool) -> float:
        session, rng = Session(painted, pool.classes, work, first.seeing), np.random.default_rng(seed)
        for turn in range(len(present) + SPOTS):
            is_random = turn < len(present) or not suggested
            at, spot = random_spot(painted, present[turn % len(present)], rng) if is_random else suggested_spot(session)
            labels = painted[at].labels
            session.paint(at, np.where(stroke_from(spot, labels, rng), labels, -1))
        classifier = session.model.classifier()
        tiles = [judge.seeing.tile(place) for key in judge.keys for place in judge.seeing.places(key)]
        return miou(scored, [classifier.indices(classifier.logits(tile)).numpy() - 1 for tile in tiles], pool.classes)

    scores = np.array([[score(seed, suggested=way) for way in (True, False)] for seed in SPOT_SEEDS])
    gains = scores[:, 0] - scores[:, 1]
    print(f"Suggested and random: {scores.mean(0).round(1)}; ahead in {(gains > 0).sum()} of {len(gains)}", end="")
    print(f", by {gains.mean():.1f} with a standard error of {gains.std(ddof=1) / len(gains) ** 0.5:.1f}", flush=True)


def latency(data: Path, work: Path) -> None:
    """In Chromium, from lifting the mouse's button until the page has the new overlay; and the model's share."""
    pool, rng = Pool("dubai", data, work), np.random.default_rng(0)
    corners = (Pair(*(values[:512, :512] for values in whole)) for whole in pool.pairs(0)[0])
    pair = max(corners, key=lambda corner: len(np.unique(corner.labels)))
    for strokes in STROKES_DOWN:
        session = Session([pair], pool.classes, work)
        (piece,), spent = session.seeing.pieces(session.keys[0]), []
        for left, start in enumerate(rng.choice(np.argwhere(pair.labels >= 0), strokes), -strokes):
            started = time.process_time()
            points = (start[::-1] + rng.normal(0, 1.5, (30, 2)).cumsum(0)).tolist()
            mark = Mark(tool="brush", number=pair.labels[tuple(start)] + 1, points=points, width=4)
            session.store.add(session.keys[0], mark)
            if left >= -9:
                session.model.overlay(piece)
                spent.append(time.process_time() - started)
        print(f"{strokes} strokes: {np.median(spent):.2f} s of processor time to store, fit and predict", flush=True)
        with chromium() as browser, served(work / "images", session.store.folder.folder) as server:
            page = browser.new_page()
            page.goto(server.address)
            settle(page)
            seconds = []
            for x, y in rng.uniform(100, 400, (21, 2)):
                paint_with_mouse(page, [(x, y), (x + 40, y + 20)])
                lifted = time.monotonic()
                settle(page)
                seconds.append(time.monotonic() - lifted)
        print(f"{strokes} strokes: median {np.median(seconds):.2f} s, and at most {max(seconds):.2f} s", flush=True)


def opening(data: Path, work: Path) -> None:
    """From the command to the picture on the page; and the server's memory once all in view is predicted."""
    pattern = Pool("dubai", data, work).pairs(0)[0][0].pixels[:512, :512]
    write_geotiff(work / "scene" / "scene.tif", pattern, 16384, 16384)
    (work / "many").mkdir()
    for number in range(1000):
        Image.fromarray(np.roll(pattern, number, 0)).save(work / "many" / f"{number}.jpg")
    with chromium() as browser:
        for name in ("many", "scene"):
            page, started = browser.new_page(), time.monotonic()
            with served(work / name, work / f"{name}-painted") as server:
                page.goto(server.address)
                while not page.evaluate("async () => (await import('/layers.js')).imagery.pieces.size"):
                    time.sleep(0.05)
                opened = time.monotonic() - started
                middle = 256 if name == "many" else 8192
                for key, down in (("1", -60), ("2", 60)):
                    page.keyboard.press(key)
                    paint_with_mouse(page, [(middle - 50, middle + down), (middle + 50, middle + down)])
                settle(page)
                page.keyboard.press("0")
                page.wait_for_timeout(45_000)
                status = Path(f"/proc/{server.process.pid}/status")
                peak = psutil.Process(server.process.pid).memory_info().rss
                if status.exists():
                    peak = 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
            page.close()
            print(f"{name}: opened in {opened:.1f} s, at most {peak / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    for job in (accuracy, training, spots, latency, opening):
        if job.__name__ in (sys.argv[2:] or [job.__name__]):
            with tempfile.TemporaryDirectory() as temporary:
                job(Path(sys.argv[1]), Path(temporary))
