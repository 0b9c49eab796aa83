"""Case Dice on two sets of MRI volumes, and the memory that predicting a large CT takes."""

import argparse
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from sets import MSCMRSEG, hippocampus, timed

RUNS = [("hippocampus", "5m", "auto")]
RUNS += [("mscmrseg", "5m", model) for model in ("auto", "dinov2-small", "tiny-3d")]
ORGANS = 19
LARGE_CT = (512, 512, 600)
VOXEL = (0.8, 0.8, 1.0)
ORGAN_SIDE = 8


def accuracy(data: Path, work: Path, only: str) -> None:
    print("| Set | Budget | Model | Case Dice | Saved after | Peak memory |\n|---|---|---|---|---|---|")
    sets = {"hippocampus": hippocampus(data), "mscmrseg": MSCMRSEG}
    for name, budget, model in RUNS:
        if only not in f"{name} {budget} {model}":
            continue
        training, test = sets[name].link(data, work)
        run = work / f"{name}-{budget}-{model}"
        trained, _, memory = timed("train", training, "--out", run, "--time", budget, "--model", model, "--overwrite")
        scores, *_ = timed("evaluate", run, test)
        row = (sets[name].title, budget, model, f"{100 * scores['case_dice']:.1f}", f"{trained['seconds']:.0f} s")
        print(f"| {' | '.join(row)} | {memory:.1f} GB |", flush=True)


def write_ct(folder: Path, name: str, shape: tuple[int, int, int], *, labelled: bool) -> Path:
    """Cubes in air, each with the density of its class. They are so small that training keeps every voxel."""
    rng = np.random.default_rng(0)
    labels = rng.integers(1 + ORGANS, size=[side // ORGAN_SIDE for side in shape], dtype=np.uint8)
    for axis in range(3):
        labels = labels.repeat(ORGAN_SIDE, axis)
    hounsfield = np.array([-1000, *range(0, 40 * ORGANS, 40)], np.int16)[labels]
    hounsfield += rng.integers(-10, 10, shape, dtype=np.int16)
    for kind, values in {"images": hounsfield, "labels": labels}.items():
        if kind == "images" or labelled:
            (folder / kind).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(values, np.diag([*VOXEL, 1])).to_filename(folder / kind / name)
    return folder / "images" / name


def large_ct(work: Path) -> None:
    for index in range(3):
        write_ct(work / "ct", f"case{index}.nii.gz", (96, 96, 64 + ORGAN_SIDE * index), labelled=True)
    large = write_ct(work / "large", "ct.nii.gz", LARGE_CT, labelled=False)
    trained, *_ = timed("train", work / "ct", "--out", work / "ct-run", "--time", "1m", "--overwrite", "--no-objects")
    _, seconds, memory = timed("predict", work / "ct-run", large, "--out", work / "ct-masks", "--areas", "--overwrite")
    spacing = trained["plan"]["model"]["volume"]["spacing"]
    print(f"A CT of {LARGE_CT} with {1 + ORGANS} classes, at {spacing} mm: {seconds:.0f} s, {memory:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    parser.add_argument("--only", default="", help="do just the runs whose set, budget and model hold this text")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = given.out or Path(temporary)
        accuracy(given.data, work, given.only)
        if given.only in "large ct":
            large_ct(work)


if __name__ == "__main__":
    main()
