"""The working tree beside a commit: accuracy in a budget, prediction speed, memory, `check`, and starting up.

    python benchmarks/scoreboard.py DATA COMMIT

Run it with nothing else on the machine. It takes about 20 minutes, prints one table, and exits with 1 if that has a loss.
Both sides run in this environment, in turns, and the working tree's `score` judges the masks of both.
"""

import argparse
import io
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import IO, NamedTuple

from sets import MSCMRSEG, SETS, Set, hippocampus, nuclei, stage_images, timed

ROOT = Path(__file__).parents[1]
REPEATS = 3
"""Of the short timings, which are medians."""


class Measure(NamedTuple):
    unit: str
    higher_is_better: bool
    noise: float
    """How far two runs of one commit differ as a rule: in points for a score, and else as a fraction."""


SCORE, THROUGHPUT, DURATION = Measure("", True, 1.0), Measure("/s", True, 0.1), Measure(" s", False, 0.1)
MEMORY = Measure(" GB", False, 0.1)
Figure = tuple[str, Measure, float]


@dataclass
class Side:
    title: str
    folder: Path
    log: IO
    figures: dict[tuple[str, Measure], list[float]] = field(default_factory=dict)
    budget: float = 60

    def run(self, *arguments: object, cache: Path | None = None) -> tuple[dict, float, float]:
        return timed(*arguments, cache=cache, source=self.folder / "src", log=self.log)

    def record(self, figures: Iterator[Figure]) -> None:
        """A command that fails leaves its figures out, and the table says so."""
        with suppress(SystemExit):
            for name, measure, value in figures:
                self.figures.setdefault((name, measure), []).append(value)
                print(f"{self.title}: {name}: {value:.2f}{measure.unit}", file=sys.stderr)


class Task(NamedTuple):
    data: Set
    metric: str
    pick: Callable[[dict], float]
    flags: tuple[str, ...] = ()
    """Of `predict` and `score`."""


def tasks(data: Path) -> dict[str, Task]:
    every_third = {path.stem for path in sorted((data / "camvid" / "test").iterdir())[::3]}

    def part_of_camvid(path: Path) -> str | None:
        return "train" if path.parts[0].startswith("train") else "test" if path.stem in every_third else None

    camvid = replace(SETS["camvid"], part=part_of_camvid, own_splits=False)
    return {
        "camvid": Task(camvid, "mIoU", lambda scores: scores["miou"]),
        "dubai": Task(SETS["dubai"], "mIoU", lambda scores: scores["miou"]),
        "chase": Task(SETS["chase"], "Dice", lambda scores: scores["classes"][1]["dice"]),
        "nuclei": Task(nuclei(data), "object F1", lambda scores: scores["objects"]["f1"], ("--objects",)),
        "hippocampus": Task(hippocampus(data), "case Dice", lambda scores: scores["case_dice"]),
        "mscmrseg": Task(MSCMRSEG, "case Dice", lambda scores: scores["case_dice"]),
    }


def accuracy(side: Side, judge: Side, task: Task, train: Path, test: Path, seed: int) -> Iterator[Figure]:
    title, run = task.data.title, side.folder / f"{task.data.folder}-{seed}"
    budget = "--time", f"{side.budget:g}s", "--seed", seed, "--no-score"
    trained, _, memory = side.run("train", train, "--out", run, *budget, *task.data.flags)
    images = stage_images(test, test.with_name("images"))
    predicted, seconds, _ = side.run("predict", run, images, "--out", run / "masks", *task.flags)
    scores, *_ = judge.run("score", run / "masks", test, *task.data.flags, *task.flags)
    yield f"{title}: {task.metric}", SCORE, 100 * task.pick(scores)
    yield f"{title}: model saved after", DURATION, trained["seconds"]
    yield f"{title}: peak memory of training", MEMORY, memory
    yield f"{title}: test images predicted", THROUGHPUT, len(predicted["masks"]) / seconds


def same_model(side: Side, run: Path, images: Path) -> Iterator[Figure]:
    """Each side's own model follows its plan, so only one model for both shows the speed of the code."""
    predicted, seconds, _ = side.run("predict", run, images, "--out", side.folder / "same-model", "--overwrite")
    yield "Predicting with the commit's CamVid model", THROUGHPUT, len(predicted["masks"]) / seconds


def checking(side: Side, title: str, *arguments: object) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            yield f"`check` of {title}, {state}", DURATION, side.run("check", *arguments, cache=Path(cache))[1]


def starting(side: Side) -> Iterator[Figure]:
    """On the few tiny images that every release can read."""
    data, run = ROOT / "tests/promises/format1/data", side.folder / "start"
    masks = "--out", side.folder / "start-masks", "--overwrite"
    commands = {
        "`--help`": ["--help"],
        "`train` for one step": ["train", data, "--out", run, "--model", "tiny", "--steps", 1, "--overwrite"],
        "`predict`": ["predict", run, data / "test/images", *masks],
        "`score`": ["score", data / "test/masks", data / "test/masks"],
        "`predict` with an ONNX file": ["predict", data.parent / "model.onnx", data / "test/images/s1n0.png", *masks],
    }
    for name, arguments in commands.items():
        yield f"Starting up: {name}", DURATION, side.run(*arguments)[1]


def judged(measure: Measure, old: float | None, new: float | None) -> tuple[str, str]:
    """The change, and its verdict."""
    if old is None or new is None:
        return "", "**LOSS**: a command failed" if new is None else "the commit cannot"
    change = new - old if measure is SCORE else new / old - 1
    shown = f"{change:+.1f}" if measure is SCORE else f"{change:+.0%}"
    gain = change if measure.higher_is_better else -change
    if abs(gain) > measure.noise:
        return shown, "gain" if gain > 0 else "**LOSS**"
    return shown, "worse, within noise" if gain < 0 and shown.strip("+-0.%") else ""


def table(commit: Side, tree: Side) -> str:
    titles = " | ".join(f"{side.title}, {side.budget:g} s" for side in (commit, tree))
    lines = [f"| Figure | {titles} | Change | Verdict |", "|---|---|---|---|---|"]
    keys = sorted(commit.figures | tree.figures, key=lambda key: [SCORE, THROUGHPUT, DURATION, MEMORY].index(key[1]))
    for key in keys:
        (name, measure), found = key, [side.figures.get(key) for side in (commit, tree)]
        values = [(mean if measure is SCORE else median)(one) if one else None for one in found]
        cells = ["fails" if value is None else f"{value:.{1 if value >= 10 else 2}f}{measure.unit}" for value in values]
        lines.append("| " + " | ".join([name, *cells, *judged(measure, *values)]) + " |")
    return "\n".join(lines)


def processor() -> str:
    described = Path("/proc/cpuinfo")
    found = described.exists() and re.search(r"model name\s*: (.*)", described.read_text())
    return found[1] if found else platform.processor()


def unpack(commit: str, folder: Path) -> None:
    """Its `src`."""
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def set_up(commit: str, work: Path, log: IO) -> tuple[Side, Side]:
    """The tree is copied too, so that it can be edited meanwhile. Each side then compiles its code and fetches its weights."""
    sides = Side(commit, work / "commit", log), Side("Working tree", work / "tree", log)
    unpack(commit, sides[0].folder)
    shutil.copytree(ROOT / "src", sides[1].folder / "src")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ |= {"HF_HUB_CACHE": str(work / "hub"), "HF_HUB_DISABLE_XET": "1"}  # Before 0.3, Xet's cache was refused.
    for side in sides:
        first = "--out", side.folder / "first", "--model", "dinov2-small", "--steps", 2
        side.run("train", ROOT / "tests/promises/format1/data", *first)
    return sides


def measure_all(sides: tuple[Side, Side], data: Path, work: Path, only: list[str], seeds: int) -> set[str]:
    """Gives the titles of the sets that were tried."""
    commit, tree = sides
    chosen = {name: task for name, task in tasks(data).items() if name in only}
    for turn, ((name, task), seed) in enumerate(product(chosen.items(), range(seeds))):
        train, test = task.data.link(data, work)
        for side in sides[:: -1 if turn % 2 else 1]:
            side.record(accuracy(side, tree, task, train, test, seed))
        for side in sides if (name, seed) == ("camvid", 0) else ():
            side.record(same_model(side, commit.folder / "camvid-0", test.with_name("images")))
    for turn, side in product(range(REPEATS), sides):
        if "check" in only:
            side.record(checking(side, "CamVid", data / "camvid", *SETS["camvid"].flags))
        if "check" in only and turn == 0:
            side.record(checking(side, "the nuclei", data / "dsb2018"))
        if "start" in only:
            side.record(starting(side))
    return {task.data.title for task in chosen.values()}


def main() -> int:
    parts = ["camvid", "dubai", "chase", "nuclei", "hippocampus", "check", "start"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "data", type=Path, help="the folder that holds camvid, dubai-aerial, chase-db1, dsb2018 and hippocampus"
    )
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", choices=[*parts, "mscmrseg"], default=parts)
    parser.add_argument("--seconds", type=float, default=60, help="the commit's budget for training")
    parser.add_argument("--half", action="store_true", help="give the working tree half of that")
    parser.add_argument("--seeds", type=int, default=1, help="scores are means over so many")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/scoreboard"), help="each call adds a folder of runs and logs"
    )
    given, started = parser.parse_args(), time.monotonic()

    work = given.out.resolve() / time.strftime("%Y%m%d-%H%M%S")
    work.mkdir(parents=True)
    with (work / "log.txt").open("w") as log:
        sides = set_up(given.commit, work, log)
        sides[0].budget, sides[1].budget = given.seconds, given.seconds / (2 if given.half else 1)
        tried = measure_all(sides, given.data.resolve(), work, given.only, given.seeds)
    for title in tried - {name.partition(":")[0] for side in sides for name, _ in side.figures}:
        sides[0].figures[title, SCORE] = []  # Both have failed.
    printed = table(*sides)
    minutes = (time.monotonic() - started) / 60
    printed += (
        f"\n\n{processor()}, {os.cpu_count()} cores, {minutes:.0f} minutes. The runs and their log are in {work}.\n"
    )
    (work / "table.md").write_text(printed)
    print(printed)
    return int("LOSS" in printed)


if __name__ == "__main__":
    sys.exit(main())
