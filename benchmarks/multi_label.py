"""One model of overlapping classes, beside a model for each class alone with the same budget.

    python benchmarks/multi_label.py DATA

CHASE has both observers as classes, and MS-CMRSeg three nested regions. The target: each class's Dice is within a point
of its own model's. torchmetrics scores the written masks, and `evaluate` must agree.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

import nibabel
import numpy as np
import torch
from PIL import Image
from sets import MSCMRSEG, SETS, timed
from torchmetrics.classification import BinaryF1Score

OBSERVERS = {"first": "1stHO", "second": "2ndHO"}
REGIONS = {"ventricles": [1, 2, 3], "left": [2, 3], "blood": [3]}
MAX_LOSS = 1.0


def link(source: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    place.symlink_to(source)


def chase(data: Path, out: Path, names: Sequence[str]) -> list[str]:
    """Lays out `train` and `test`, and gives the flags to read them."""
    for image in (data / "chase-db1").glob("*.jpg"):
        side = out / str(SETS["chase"].part(Path(image.name)))
        link(image, side / "images" / image.name)
        for name in names:
            masks = side / "masks" / (name if len(names) > 1 else "")
            link(image.with_name(f"{image.stem}_{OBSERVERS[name]}.png"), masks / f"{image.stem}.png")
    return ["--overlapping"] if len(names) > 1 else []


def heart(data: Path, out: Path, names: Sequence[str]) -> list[str]:
    """As nnU-Net lays out regions."""
    for image in (data / "mscmrseg").glob("*/images/*"):
        side, case = out / str(MSCMRSEG.part(image.relative_to(data / "mscmrseg"))), image.name.partition("_")[0]
        link(image, side / "imagesTr" / f"{case}_0000.nii.gz")
        labels = np.asarray(nibabel.load(image.parents[1] / "labels" / f"{case}_DE_manual.nii.gz").dataobj)
        labels = labels if len(names) > 1 else np.isin(labels, REGIONS[names[0]])
        (side / "labelsTr").mkdir(exist_ok=True)
        # One label's header is not its image's, though its voxels fit.
        nibabel.Nifti1Image(labels.astype(np.uint8), nibabel.load(image).affine).to_filename(
            side / "labelsTr" / f"{case}.nii.gz"
        )
        classes = {"labels": {"background": 0, names[0]: 1}}
        if len(names) > 1:
            classes = {"labels": {"background": 0, **REGIONS}, "regions_class_order": [1, 2, 3]}
        (side / "dataset.json").write_text(
            json.dumps({"channel_names": {"0": "LGE"}, "file_ending": ".nii.gz", **classes})
        )
    return []


def pairs(test: Path, masks: Path, name: str, *, alone: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The predicted and the true pixels of one class."""
    own = "" if alone else name
    for truth in (test / "masks" / own).glob("*.png"):
        yield tuple(np.asarray(Image.open(path)) > 0 for path in (masks / own / truth.name, truth))
    for truth in test.glob("labelsTr/*"):
        mask = masks / own / truth.name.replace(".nii", "_0000.nii")
        found, labels = (np.asarray(nibabel.load(path).dataobj) for path in (mask, truth))
        yield found > 0, np.isin(labels, [1] if alone else REGIONS[name])


def dice_by_class(folder: Path, flags: list[str], names: Sequence[str], seconds: int, seed: int) -> dict[str, float]:
    run, test, alone = folder / f"run-{seed}", folder / "test", len(names) == 1
    with (folder / "log.txt").open("a") as log:
        timed(
            "train",
            folder / "train",
            *flags,
            "--out",
            run,
            "--time",
            f"{seconds}s",
            "--seed",
            seed,
            "--no-score",
            log=log,
        )
        timed("predict", run, next(test.glob("images*")), "--out", run / "masks", log=log)
        ours = [] if alone else timed("evaluate", run, test, log=log)[0]["classes"]
    found = {}
    for name in names:
        dice = BinaryF1Score()
        for pair in pairs(test, run / "masks", name, alone=alone):
            dice.update(*(torch.tensor(one.ravel()) for one in pair))
        found[name] = 100 * dice.compute().item()
    for item in ours:
        if abs(100 * item["dice"] - found[item["name"]]) > 1e-3:
            raise SystemExit(f"`evaluate` gives {item}, and torchmetrics {found[item['name']]}")
    print(folder.name, seed, found, file=sys.stderr)
    return found


def main() -> int:
    sets = {"chase": (chase, list(OBSERVERS)), "mscmrseg": (heart, list(REGIONS))}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds chase-db1 and mscmrseg")
    parser.add_argument("--only", nargs="+", choices=sets, default=list(sets))
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=1, help="scores are means over so many")
    given, work = parser.parse_args(), Path(tempfile.mkdtemp(prefix="multi-label-"))

    def scored(title: str, names: list[str]) -> dict[str, float]:
        folder = work / f"{title}-{'-'.join(names)}"
        flags = sets[title][0](given.data.resolve(), folder, names)
        by_seed = [dice_by_class(folder, flags, names, given.seconds, seed) for seed in range(given.seeds)]
        return {name: mean(one[name] for one in by_seed) for name in names}

    lines, worst = ["| Set | Class | Dice, together | Alone | Difference |", "|---|---|---|---|---|"], 0.0
    for title in given.only:
        for name, together in scored(title, sets[title][1]).items():
            alone = scored(title, [name])[name]
            lines.append(f"| {title} | {name} | {together:.1f} | {alone:.1f} | {together - alone:+.1f} |")
            worst = max(worst, alone - together)
    print(*lines, f"\nThe runs are in {work}.", sep="\n")
    return int(worst > MAX_LOSS)


if __name__ == "__main__":
    sys.exit(main())
