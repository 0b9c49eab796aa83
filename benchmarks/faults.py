"""Kill training at random moments, in every stage, and check that each run ends with the unbroken run's weights.

python benchmarks/faults.py --runs 5 --kills 10 --processes 1 --workers 2
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from maskwright import cli
from maskwright.api.demo import write_scenes
from maskwright.schema.plan import ModelSpec, Plan, Stage

STAGE_STEPS = 8
_STAGE = Stage(name="", kind="head", steps=STAGE_STEPS, batch=3, crop=32, rate=1e-3)
PLAN = Plan(
    model=ModelSpec(encoder="vit-256", head="tokens", scale=0.4, detail=(8, 16)),
    stages=(
        _STAGE.replace(name="head", batch=64),
        _STAGE.replace(name="detail", kind="detail", optimizer="muon"),
        _STAGE.replace(name="whole", kind="whole"),
        _STAGE.replace(name="head-refit", batch=64, refit=True),
        _STAGE.replace(name="detail-refit", kind="detail", optimizer="muon", refit=True),
    ),
    cached_views=4,
    validation_tiles=2,
    validations=2,
    checkpoint_every=3,
)


def logged(run: Path) -> list[tuple]:
    file = run / "metrics.jsonl"
    rows = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else [])
    return [(row["step"], row["loss"], row["rate"], row.get("val_miou")) for row in rows]


def outcome(run: Path) -> tuple:
    return (run / "model" / "model.safetensors").read_bytes(), logged(run)


def start(*arguments: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "maskwright", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def wait_for_step(job: subprocess.Popen, run: Path, step: int) -> None:
    while len(logged(run)) < step and job.poll() is None:
        time.sleep(0.003)


def finish(job: subprocess.Popen) -> None:
    said = job.communicate(timeout=600)[1]
    if job.returncode:
        raise SystemExit(said)


def run_here(*arguments: object) -> None:
    """In this process, which has imported torch already."""
    if cli.main(list(map(str, arguments))):
        raise SystemExit(f"{arguments} failed")


def check(data: Path, work: Path, runs: int, kills: int, *flags: object, plan: Plan = PLAN, seed: int = 0) -> Counter:
    """How many kills fell in each stage. Raises if a run ends differently."""
    rng, fell = random.Random(seed), Counter()
    plan.save(work / "plan.json")
    train = ["train", data, "--plan", work / "plan.json", "--no-score", *flags, "--out"]
    run_here(*train, work / "unbroken")
    for number in range(runs):
        run = work / f"broken-{number}"
        for step in sorted(rng.sample(range(plan.steps - 2), kills)):
            job = start(*train, run)
            time.sleep(0 if step else rng.uniform(0, 5))
            # The log still holds the steps from before the last kill, until the new process has cut it back.
            going_on = (run / "log.txt").read_text().count("Command:") if (run / "log.txt").exists() else 0
            while (
                step and going_on and job.poll() is None and (run / "log.txt").read_text().count("Command:") == going_on
            ):
                time.sleep(0.01)
            wait_for_step(job, run, step)
            time.sleep(rng.uniform(0, 0.05))
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
                fell[plan.stages[min(len(logged(run)), plan.steps - 1) // STAGE_STEPS].name] += 1
            said = job.communicate()[1]
            if job.returncode not in (0, -signal.SIGKILL) and not (run / "model").exists():
                raise SystemExit(said)
        run_here("resume", run, "--no-score", *flags)
        if outcome(run) != outcome(work / "unbroken"):
            raise SystemExit(f"{run} differs from the unbroken run")
    return fell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"runs": 5, "kills": 10, "processes": 1, "workers": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        write_scenes(work / "data")
        flags = ["--processes", given.processes, "--workers", given.workers]
        fell = check(work / "data" / "val", work, given.runs, given.kills, *flags, seed=given.seed)
    print(f"{fell.total()} kills {dict(fell)}: all {given.runs} runs have the unbroken run's weights and log.")


if __name__ == "__main__":
    main()
