"""Score, prediction speed and budgets, side by side with release 1. Run it with nothing else on the machine.

    mkdir release1 && git archive 4463bc7 src | tar -x -C release1
    python benchmarks/against_release.py DATA release1/src --out runs/against-release

It writes results.json, table.md and speed.png. Run again, it does only what results.json lacks.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from sets import SETS, stage_images, timed

import maskwright

BUSY_SECONDS = 10


@dataclass(frozen=True)
class Case:
    set: str
    minutes: int
    is_old: bool = False
    fps: int | None = None
    is_busy: bool = False
    """Whether other programs take every core as it starts."""

    @property
    def title(self) -> str:
        words = ["release 1" if self.is_old else "now", f"{self.minutes} min"]
        words += [f"--fps {self.fps}"] if self.fps else []
        words += ["busy start"] if self.is_busy else []
        return ", ".join(words)

    @property
    def key(self) -> str:
        return f"{self.set}, {self.title}"


CASES = [
    *(Case(name, 5, is_old=True) for name in ("camvid", "dubai", "chase")),
    *(Case(name, 3) for name in ("camvid", "dubai", "chase")),
    Case("camvid", 5, fps=10),
    Case("camvid", 1),
    Case("dubai", 1, is_busy=True),
    Case("chase", 1, is_busy=True),
]
PREDICTION = "release 1's CamVid model"


def folder_of(case: Case, out: Path) -> Path:
    return out / "".join(character if character.isalnum() else "-" for character in case.key)


def keep_busy() -> list[subprocess.Popen]:
    spin = f"import time\nend = time.monotonic() + {BUSY_SECONDS}\nwhile time.monotonic() < end: pass"
    return [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(os.cpu_count() or 1)]


def measure(case: Case, given: argparse.Namespace) -> dict:
    """Every model is predicted by today's code, which gives release 1's masks for release 1's models."""
    chosen, run = SETS[case.set], folder_of(case, given.out)
    train, test = chosen.link(given.data, given.out)
    shutil.rmtree(run, ignore_errors=True)
    flags = ["--out", run, "--time", f"{case.minutes}m", "--no-score", *chosen.flags]
    flags += ["--fps", case.fps] if case.fps else []
    rivals = keep_busy() if case.is_busy else []
    result, _, gigabytes = timed("train", train, *flags, source=given.release if case.is_old else None)
    for rival in rivals:
        rival.wait()
    images = stage_images(test, given.out / "images" / case.set)
    predicted, seconds, _ = timed("predict", run, images, "--out", run / "masks")
    scores = maskwright.score(run / "masks", test, ignore=chosen.ignore)
    return {
        "saved_after": result["seconds"],
        "gigabytes": gigabytes,
        "score": 100 * (scores.classes[1].dice if chosen.by_dice else scores.miou),
        "fps": len(predicted["masks"]) / seconds,
    }


def compare_prediction(given: argparse.Namespace) -> dict:
    """The whole command, with starting up, reading and writing."""
    run, images = folder_of(CASES[0], given.out), given.out / "images" / "camvid"
    rates, masks = {}, {}
    for name, source in (("old_fps", given.release), ("new_fps", None)):
        shutil.rmtree(run / name, ignore_errors=True)
        result, seconds, _ = timed("predict", run, images, "--out", run / name, source=source)
        rates[name], masks[name] = len(result["masks"]) / seconds, result["masks"]
    pairs = zip(*masks.values(), strict=True)
    agreement = np.mean([np.mean(np.array(Image.open(old)) == np.array(Image.open(new))) for old, new in pairs])
    return rates | {"agreement": float(agreement)}


def table(results: dict) -> str:
    lines = ["| Set | Run | Score | Saved after | Peak memory | Images a second |", "|---|---|---|---|---|---|"]
    for case in sorted((case for case in CASES if case.key in results), key=lambda case: list(SETS).index(case.set)):
        row = results[case.key]
        saved = f"{row['saved_after']:.0f} s ({row['saved_after'] / 60 / case.minutes:.2f})"
        cells = [SETS[case.set].title, case.title, f"{row['score']:.1f}", saved, f"{row['gigabytes']:.1f} GB"]
        lines.append("| " + " | ".join([*cells, "" if case.is_old else f"{row['fps']:.1f}"]) + " |")
    if PREDICTION in results:
        row = results[PREDICTION]
        lines.append(
            f"\n{PREDICTION}: {row['old_fps']:.2f} images a second then and {row['new_fps']:.2f} now, "
            f"{row['new_fps'] / row['old_fps']:.2f} times as fast, agreeing on {row['agreement']:.4%} of the pixels."
        )
    return "\n".join(lines) + "\n"


def plot(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    old = results[CASES[0].key]
    points = [(results[PREDICTION]["old_fps"], old["score"], "release 1, 5 min", "#d55e00")]
    points.append((results[PREDICTION]["new_fps"], old["score"], "the same model now", "#d55e00"))
    for case in CASES:
        if case.set == "camvid" and not case.is_old:
            row = results[case.key]
            points.append((row["fps"], row["score"], case.title.removeprefix("now, "), "#0072b2"))
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for number, (fps, score, label, color) in enumerate(points):
        offset = (0, -14 if number % 2 else 7)  # Neighbours take turns above and below.
        axes.plot(fps, score, "o", color=color)
        axes.annotate(label, (fps, score), offset, textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="images predicted in a second", ylabel="test mIoU", title="CamVid on 2 cores")
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.margins(0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds camvid, dubai-aerial and chase-db1")
    parser.add_argument("release", type=Path, help="the src folder of release 1")
    parser.add_argument("--out", type=Path, default=Path("runs/against-release"))
    parser.add_argument("--only", default="", help="do just the runs whose name holds this text")
    given = parser.parse_args()

    file = given.out / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    jobs = {case.key: lambda case=case: measure(case, given) for case in CASES}
    jobs[PREDICTION] = lambda: compare_prediction(given)
    for key, job in jobs.items():
        if key not in results and given.only in key:
            results[key] = job()
            file.write_text(json.dumps(results, indent=1))
    (given.out / "table.md").write_text(table(results))
    print(table(results))
    if jobs.keys() <= results.keys():
        plot(results, given.out / "speed.png")


if __name__ == "__main__":
    main()
