"""LightlyTrain's semantic segmentation on DINOv2-small, through its public functions and with its own augmentation.

Its defaults are for 40,000 steps or more of 16 images, so here the batch is smaller and the learning rate higher. Its
schedules count steps, and a trial that is off the clock finds how many fit.
"""

from contextlib import suppress
from pathlib import Path

import lightly_train
import numpy as np
import torch
from job import Job
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

BATCH = 2
FREE_STEPS = 3
"""In which it draws pictures for its log. They are off the clock."""
NEVER = 1_000_000
job = Job()
TRIAL_SECONDS = min(30, job.seconds / 4)


class TrialOver(Exception):
    pass


def train(steps: int) -> None:
    """With NEVER steps it is the trial."""
    taken = 0
    job.ticks.clear()

    def after_step(*_: object) -> None:
        nonlocal taken
        taken += 1
        if taken >= FREE_STEPS and job.tick() * job.seconds > TRIAL_SECONDS and steps == NEVER:
            raise TrialOver

    model_args = {"lr": job.settings["lr"]}
    if job.settings["model"] == "eomt":
        model_args["lr_warmup_steps"] = (1 + steps // 20, 1 + steps // 10)
    folders = {
        part: {"images": job.folder / part / "images", "masks": job.folder / part / "labels"}
        for part in ("train", "val")
    }
    with register_optimizer_step_post_hook(after_step), suppress(TrialOver):
        lightly_train.train_semantic_segmentation(
            out=job.folder / "run",
            overwrite=True,
            model=f"dinov2/vits14-{job.settings['model']}",
            model_args=model_args,
            data=folders | {"classes": {index: str(index) for index in range(len(job.values))}},  # Others are ignored.
            transform_args={"image_size": (job.settings["size"],) * 2},
            steps=steps,
            batch_size=BATCH,
            gradient_accumulation_steps=1,
            num_workers=0,
            accelerator="cpu",
            precision="bf16-mixed" if job.bfloat16 else "32-true",
            logger_args={"val_every_num_steps": NEVER},
            save_checkpoint_args={"save_every_num_steps": NEVER, "save_best": False},
        )


def predict(image: Path, mask: Path) -> None:
    with torch.autocast("cpu", torch.bfloat16, enabled=job.bfloat16):
        indices = model.predict(image).numpy()
    Image.fromarray(np.array(job.values, np.uint8)[indices]).save(mask.with_suffix(".png"), compress_level=1)


for path in job.pairs[0]:  # It must validate once, at the end, and nothing depends on that.
    link = job.folder / "val" / path.parent.name / path.name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(path)
train(NEVER)
train(FREE_STEPS + round(job.seconds / np.diff(job.ticks).mean()))
model = lightly_train.load_model(job.folder / "run/exported_models/exported_last.pt", device="cpu")
job.finish(predict)
