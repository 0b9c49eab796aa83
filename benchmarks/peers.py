"""Maskwright beside smp, LightlyTrain, StarDist and MONAI: does it reach each one's score in half of the time?

    python benchmarks/peers.py DATA

Run it with nothing else on the machine. uv installs each peer into an environment of its own, under --out. Each finished
run is kept there and not repeated, so the table can be made in parts. The splits are the scoreboard's.

The clocks favour the peers. Theirs cover only the training steps, and prediction from file to file with a loaded model.
Maskwright's cover its whole commands.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from scoreboard import Task, processor, tasks
from sets import stage_images, timed

from maskwright.data.reading import read_catalog
from maskwright.io.codes import to_values
from maskwright.io.sample_reader import SampleReader
from maskwright.models.encoders.dinov2 import _timm_keys
from maskwright.models.hub import weights_file
from maskwright.schema.catalog import DataOptions

TORCH = "torch==2.14.1"
PACKAGES = {
    "lightly": ["lightly-train==0.18.0", TORCH, "torchvision==0.29.2"],
    "stardist": ["stardist==0.9.2", "csbdeep==0.8.2", "tensorflow-cpu==2.21.0", "keras==3.15.1"],
    "monai": ["monai[nibabel,skimage]==1.6.2", TORCH],
    "anomalib": ["anomalib==2.9.0", TORCH],
}
NO_TELEMETRY = {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1"}
BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


class Run(NamedTuple):
    tool: str
    set: str
    settings: dict = {}


SEMANTIC = {"smp": {}, "lightly-linear": {"size": 518, "lr": 0.015}, "lightly-eomt": {"size": 280, "lr": 6e-4}}
PEERS = [
    *(Run(tool, name, settings) for name in ("camvid", "dubai") for tool, settings in SEMANTIC.items()),
    Run("stardist", "nuclei", {"patch": (128, 128), "lr": 1e-3}),
    Run("monai", "hippocampus", {"spacing": (1, 1, 1), "patch": (32, 48, 32), "strides": [2] * 4}),
    Run("monai", "mscmrseg", {"spacing": (1.25, 1.25, 5), "patch": (96, 96, 8), "strides": [(2, 2, 1)] * 2 + [2] * 2}),
]
OURS = {run.set: Run("maskwright", run.set) for run in PEERS}


def install(peer: str, out: Path, log: IO) -> Path:
    """The Python of the peer's environment."""
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    folder = out / "environments" / peer
    for command in (
        ["venv", "--allow-existing", "-p", sys.executable, folder],
        ["pip", "install", "-p", folder, *PACKAGES[peer]],
    ):
        subprocess.run([uv, *command], stdout=log, stderr=log, check=True)
    return folder / "bin/python"


def stage_training(task: Task, train: Path, folder: Path) -> list:
    """Numbered pairs. A label holds class indices with 255 for none, or the numbers of objects.

    It gives each class's value in the set's own masks.
    """
    catalog = read_catalog(train, DataOptions(ignore=task.data.ignore))
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for index, sample in enumerate(catalog.samples):
        name = f"{index:05}{''.join(sample.image.suffixes)}"
        (folder / "images" / name).symlink_to(sample.image)
        if catalog.has_volumes:  # Their values are 0, 1, 2 and so on.
            (folder / "labels" / name).symlink_to(sample.sources.label.path)
            continue
        with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
            labels = reader.labels()
            labels = (
                reader.numbers(reader.image.whole, labels).astype(np.uint16)
                if catalog.objects
                else labels.astype(np.uint8)
            )
        Image.fromarray(labels).save((folder / "labels" / name).with_suffix(".png"), compress_level=1)
    return to_values(catalog.classes, np.arange(len(catalog.classes))[None])[0].tolist()


def lightly_cache(folder: Path) -> dict[str, str]:
    """Its DINOv2-small is the one with registers, and it finds that here under the keys of Meta's own checkpoint."""
    stored = load_file(weights_file("facebook/dinov2-with-registers-small"))
    tokens = {name: stored[f"embeddings.{name}"] for name in ("mask_token", "register_tokens")}
    torch.save(_timm_keys(stored, 12) | tokens, folder / "dinov2_vits14_reg4_pretrain.pth")
    return {"LIGHTLY_TRAIN_CACHE_DIR": str(folder), "LIGHTLY_TRAIN_MODEL_CACHE_DIR": str(folder)}


def run_peer(run: Run, task: Task, train: Path, images: Path, seconds: float, folder: Path, log: IO) -> dict:
    peer, _, model = run.tool.partition("-")
    values = stage_training(task, train, folder / "train")
    job = {
        "seconds": seconds,
        "values": values,
        "test_images": str(images),
        "settings": run.settings | {"model": model},
    }
    variables = {"HF_HUB_OFFLINE": "1"} | (lightly_cache(folder) if peer == "lightly" else {})
    return run_peer_script(peer, job, folder, log, variables)


def run_peer_script(peer: str, job: dict, folder: Path, log: IO, variables: dict[str, str]) -> dict:
    python = install(peer, folder.parents[1], log)
    (folder / "job.json").write_text(json.dumps(job | {"bfloat16": BFLOAT16}))
    script = Path(__file__).with_name("peer_scripts") / f"run_{peer}.py"
    subprocess.run(
        [python, script, folder], stdout=log, stderr=log, env=os.environ | NO_TELEMETRY | variables, check=True
    )
    return json.loads((folder / "figures.json").read_text())


def measure(run: Run, task: Task, train: Path, test: Path, seconds: float, folder: Path, log: IO) -> dict:
    images, masks = stage_images(test, test.with_name("images")), folder / "masks"
    if run.tool == "maskwright":
        weights_file("facebook/dinov2-small")
        budget = "--time", f"{seconds / 2:g}s", "--no-score"
        trained, *_ = timed("train", train, "--out", folder / "run", *budget, *task.data.flags, log=log)
        predicted, took, _ = timed("predict", folder / "run", images, "--out", masks, *task.flags, log=log)
        figures = {"seconds": trained["seconds"], "images_per_second": len(predicted["masks"]) / took}
    elif run.tool == "smp":
        from baseline import run_baseline

        figures = run_baseline(train, test, task.data.ignore, seconds, 0, masks, "cpu", bfloat16=BFLOAT16)
    else:
        figures = run_peer(run, task, train, images, seconds, folder, log)
    scores, *_ = timed("score", masks, test, *task.data.flags, *task.flags, log=log)
    return figures | {"score": 100 * task.pick(scores)}


def folder_of(run: Run, out: Path) -> Path:
    return out / f"{run.set}-{run.tool}"


def saved(run: Run, out: Path) -> dict:
    file = folder_of(run, out) / "row.json"
    return json.loads(file.read_text()) if file.exists() else {"error": "not run"}


def table(by_name: dict[str, Task], out: Path) -> str:
    def cells(row: dict) -> list[str]:
        if "error" in row:
            return [row["error"].replace("|", "/"), "", ""]
        steps = f", {row['steps']:,} steps" if "steps" in row else ""
        return [f"{row['score']:.1f}", f"{row['seconds']:.0f} s{steps}", f"{row['images_per_second']:.1f}"]

    lines = [
        "| Set | Peer | Its score | Trained for | Images/s | Maskwright | Saved after | Images/s | Target |",
        "|---" * 9 + "|",
    ]
    for run in PEERS:
        task, theirs, ours = by_name[run.set], saved(run, out), saved(OURS[run.set], out)
        verdict = ""
        if "score" in theirs and "score" in ours:
            lead = ours["score"] - theirs["score"]
            verdict = f"{'met' if lead >= 0 else '**MISSED**'}, {lead:+.1f}"
        row = [f"{task.data.title}, {task.metric}", run.tool, *cells(theirs), *cells(ours), verdict]
        lines.append(f"| {' | '.join(row)} |")
    return "\n".join(lines)


def main() -> None:
    runs = [*PEERS, *OURS.values()]
    tools, sets = {run.tool for run in runs}, set(OURS)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the scoreboard's sets, with mscmrseg")
    parser.add_argument("--only", nargs="+", choices=[*sorted(tools), *OURS], default=[], help="tools, sets or both")
    parser.add_argument("--minutes", type=float, default=5, help="for each peer")
    parser.add_argument("--again", action="store_true", help="repeat these runs, even if they are finished")
    parser.add_argument("--out", type=Path, default=Path("runs/peers"))
    given = parser.parse_args()
    tools, sets = tools.intersection(given.only) or tools, sets.intersection(given.only) or sets
    by_name, out = tasks(given.data.resolve()), given.out.resolve() / f"{given.minutes:g}-minutes"
    out.mkdir(parents=True, exist_ok=True)

    for run in runs:
        if run.tool not in tools or run.set not in sets or ("score" in saved(run, out) and not given.again):
            continue
        task, folder = by_name[run.set], folder_of(run, out)
        print(f"{run.tool} on {run.set}, in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with (folder / "log.txt").open("w") as log:
            try:
                row = measure(run, task, *task.data.link(given.data, out), 60 * given.minutes, folder, log)
            except (Exception, SystemExit) as error:
                said = re.findall(
                    r"(?im)^\W*([\w. ]*(?:error:|no solution).*)", Path(log.name).read_text(errors="replace")
                )
                row = {"error": f"cannot run: {said[-1] if said else repr(error)}"}
        (folder / "row.json").write_text(json.dumps(row))
    target = f"Target: we reach each peer's {given.minutes:g}-minute score in half of its time."
    printed = f"{target}\n\n{table(by_name, out)}\n\n{processor()}, {os.cpu_count()} cores.\n"
    (out / "table.md").write_text(printed)
    print(printed)


if __name__ == "__main__":
    main()
