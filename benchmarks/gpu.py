"""The GPU tests and a five-minute benchmark on generated data, written to one file that you can attach to a report.

    pip install . pytest hypothesis
    python benchmarks/gpu.py

A part that fails is recorded with its error, and the others go on. The file has versions and hardware, and none of your data.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import sets  # noqa: F401 (switches telemetry off)
import torch
from baseline import BATCH, run_baseline
from PIL import Image

import maskwright
from maskwright import kit
from maskwright.api.demo import scene
from maskwright.models.backends import describe_device
from maskwright.models.kernels import has_bfloat16
from maskwright.support.threads import usable_cores

ROOT = Path(__file__).parents[1]
TESTS = "tests/kit/test_accelerator.py", "tests/training/test_gpu.py"
TRAINING_FRACTION = 0.25
"""Of the benchmark's time, for each of its three models. Reading and predicting take the rest."""
SCENES = 400
"""Mosaics share them, since drawing one takes longer than decoding it."""
drawn = cache(scene)


def write_mosaics(folder: Path, seeds: range, tiles: int, first_scene: int = 0) -> Path:
    """Images of `tiles` x `tiles` of the demo's scenes."""
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        rows = [[drawn(first_scene + one) for one in row] for row in rng.integers(SCENES, size=(tiles, tiles)).tolist()]
        pixels, labels = (np.vstack([np.hstack([pair[side] for pair in row]) for row in rows]) for side in (0, 1))
        name = rng.bytes(6).hex()  # Numbers would be taken for the frames of a film.
        Image.fromarray(pixels).save(folder / "images" / f"{name}.jpg", quality=90)
        Image.fromarray(labels).save(folder / "masks" / f"{name}.png", compress_level=1)
    return folder


def run_tests() -> tuple[int, str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *TESTS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done.returncode, f"```text\n{done.stdout}{done.stderr}```"


def row(title: str, steps: str, predicted: float, use: list[float], miou: float) -> str:
    busy = f"{statistics.median(use):.0f}%" if use else "not known"
    return f"| {title} | {steps} | {busy} | {predicted:.1f} | {100 * miou:.1f} |"


def ours(model: str, work: Path, seconds: float, device: str) -> str:
    """A stage's rate is that between its first and last line in the log."""
    stamps, out = {}, work / model

    def note(step: int, values: dict[str, float]) -> None:
        stamps[step] = time.perf_counter(), values.get("gpu_percent")

    plan = maskwright.train(
        work / "train", out=out, time=seconds, model=model, device=device, score=False, sink=note
    ).plan
    rates, start = [], 0
    for stage in plan.stages:
        steps = [step for step in stamps if start < step <= start + stage.steps]
        start += stage.steps
        if len(steps) > 2 and not stage.refit:
            rate = (steps[-2] - steps[0]) / (stamps[steps[-2]][0] - stamps[steps[0]][0])
            items = "tokens" if stage.is_on_tokens else f"crops of {stage.crop} pixels"
            rates.append(f"{stage.name}: {rate:,.0f} steps and {rate * stage.batch:,.0f} {items}")
    started = time.perf_counter()
    masks = maskwright.predict(out, work / "test/images", out=out / "masks", device=device).masks
    predicted = len(masks) / (time.perf_counter() - started)
    use = [percent for _, percent in stamps.values() if percent is not None]
    said = [line for line in (out / "log.txt").read_text("utf-8").splitlines() if "warning" in line or "graph" in line]
    miou = maskwright.score(out / "masks", work / "test").miou
    return row(" ".join([f"`{model}`", *said]), "; ".join(rates), predicted, use, miou)


def smp_loop(work: Path, seconds: float, device: str) -> str:
    use: list[float] = []
    with kit.SystemMonitor(device) as monitor:
        figures = run_baseline(
            *(work / "train", work / "test", (), seconds, 0, work / "smp", device),
            bfloat16=has_bfloat16(torch.device(device)),
            after_step=lambda: use.extend(value for key, value in monitor.latest.items() if key == "gpu_percent"),
        )
    rate = figures["steps"] / figures["seconds"]
    steps = f"{rate:,.0f} steps and {rate * BATCH:,.0f} crops of 256 pixels"
    return row(
        "The smp loop", steps, figures["images_per_second"], use, maskwright.score(work / "smp", work / "test").miou
    )


def main(out: Path, device: str, minutes: float, work: Path) -> int:
    failures = []

    def tried(part: Callable[[], str]) -> str:
        try:
            return part()
        except Exception as error:
            failures.append(f"```text\n{traceback.format_exc()}```")
            return f"| Failed: {type(error).__name__} | | | | |"

    def add(*lines: str) -> None:
        """At once, so that a crash leaves what came before."""
        text = "\n".join(lines).replace(str(ROOT), ".").replace(str(Path.home()), "~") + "\n"
        with out.open("a", encoding="utf-8") as file:
            file.write(text)

    with kit.process_group(device) as found:
        device, hardware = found.type, describe_device(found)
    versions = {"maskwright": maskwright.__version__, "torch": torch.__version__, "cuda": torch.version.cuda}
    facts = {"device": hardware, "cores": usable_cores(), "system": platform.platform(), "python": sys.version}
    out.write_text("", "utf-8")
    add("# Maskwright on this machine\n", f"```json\n{json.dumps(facts | versions, indent=2)}\n```\n")
    status, tests = run_tests()
    add("## Tests\n", tests, "")

    seconds = 60 * minutes * TRAINING_FRACTION
    write_mosaics(work / "train", range(200), 2)
    write_mosaics(work / "test", range(200, 200 + round(40 * minutes)), 2, first_scene=SCENES)
    add(f"## Benchmark\n\nEach model trains for {seconds:.0f} s on 200 generated images of 384 x 384 pixels.\n")
    add("| Model | Each second of training | GPU use | Test images a second | Test mIoU |", "|---|---|---|---|---|")
    for part in (partial(ours, "tiny"), partial(ours, "dinov2-small"), smp_loop):
        add(tried(partial(part, work, seconds, device)))
    add("", *failures)
    print(f"{out.read_text('utf-8')}\nAttach {out} to your report.")
    return int(bool(status or failures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--minutes", type=float, default=5, help="of the benchmark")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["MASKWRIGHT_CACHE"] = str(Path(temporary) / "cache")
        sys.exit(main(asked.out, asked.device, asked.minutes, Path(temporary)))
