"""What each part of the recipe is worth: mIoU on validation tiles with that part taken out, at equal steps.

python benchmarks/ablation.py DATA
"""

import sys
import tempfile
from pathlib import Path

from sets import SETS

import maskwright

STEPS = 300
DETAIL = {
    "AdamW in place of Muon": {"stages.detail.optimizer": "adamw", "stages.detail.rate": 3e-3},
    "No crops aimed at rare classes": {"augment.rare": 0},
    "No Dice loss": {"stages.detail.dice": 0},
}
HEAD_ALONE = {
    "No detail network": {},
    "No detail network, and no dropout": {"stages.head.dropout": 0},
    "No detail network, and AdamW in place of Muon": {"stages.head.optimizer": "adamw"},
    "No detail network, and an MLP as the head": {"model.head": "tokens", "stages.head.window": 1},
    "No detail network, and a grid of tiles as views": {"view": None},
    "No detail network, and only 32 cached views": {"cached_views": 32},
}


def main(data: Path, work: Path) -> None:
    print("| Set | Recipe | mIoU |\n|---|---|---|")
    for name in ("camvid", "chase"):
        chosen = SETS[name]
        folder = chosen.link(data, work)[0]
        fixed = {"stages.detail.steps": STEPS, "stages.detail.end_rate": 0, "validations": 1, "validation_tiles": 40}
        plan = maskwright.train(folder, ignore=chosen.ignore, steps=600, dry_run=True, set=fixed).plan
        plan = plan.replace(stages=tuple(stage for stage in plan.stages if not stage.refit))
        variants = {"All parts": plan} | {label: plan.override(changes) for label, changes in DETAIL.items()}
        if plan.model.encoder:
            head = plan.replace(stages=plan.stages[:1], model=plan.model.replace(detail=()))
            variants |= {label: head.override(changes) for label, changes in HEAD_ALONE.items()}
        for label, variant in variants.items():
            variant.save(work / "plan.json")
            logged = {}
            options = {"plan": work / "plan.json", "ignore": chosen.ignore, "score": False, "overwrite": True}
            maskwright.train(
                folder, out=work / "run", sink=lambda _, values, logged=logged: logged.update(values), **options
            )
            print(f"| {chosen.title} | {label} | {100 * logged['val_miou']:.1f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
