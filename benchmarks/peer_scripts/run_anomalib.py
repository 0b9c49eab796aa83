"""anomalib's PatchCore with its default network and image size, on as many good images as the time allows.

Its coreset takes time by the square of the images, so a trial off the clock says how many fit.
"""

import json
import time
from pathlib import Path

import numpy as np
import torch
from anomalib.models import Patchcore
from job import Job
from PIL import Image

TRIAL = 16
job, scores = Job(), {}
torch.manual_seed(0)
torch.set_grad_enabled(False)
patchcore = Patchcore(visualizer=False, evaluator=False)
model = patchcore.model


def read(path: Path) -> torch.Tensor:
    pixels = torch.tensor(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1) / 255
    return patchcore.pre_processor.transform(pixels[None])


def fit(number: int) -> tuple[float, float]:
    """The seconds for the features, and for the coreset."""
    model.train()
    model.feature_extractor.eval()
    started = time.monotonic()
    for index in np.linspace(0, len(job.pairs) - 1, number).astype(int):
        model(read(job.pairs[index][0]))
    encoded = time.monotonic()
    model.subsample_embedding(job.settings["coreset"])
    return encoded - started, time.monotonic() - encoded


def predict(image: Path, _: Path) -> None:
    scores[str(image)] = float(model(read(image)).pred_score)


number = TRIAL
for _ in range(2):
    linear, square = fit(number)
    fitting = (
        n for n in range(len(job.pairs), 0, -1) if linear * n / number + square * (n / number) ** 2 <= job.seconds
    )
    number = next(fitting)
job.tick()
fit(number)
job.tick()
model.eval()
job.finish(predict)
(job.folder / "scores.json").write_text(json.dumps({"images": number, "scores": scores}))
