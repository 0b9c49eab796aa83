"""What a user would write with segmentation-models-pytorch. Only the loop is timed."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F

from maskwright.data.reading import read_catalog
from maskwright.io.images import read_pixels
from maskwright.io.opening import open_raster
from maskwright.io.sample_reader import SampleReader
from maskwright.io.writing import write_mask
from maskwright.schema.catalog import DataOptions

CROP, BATCH, RATE = 256, 4, 1e-3
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def normalise(pixels: np.ndarray) -> torch.Tensor:
    return ((torch.tensor(pixels) / 255 - MEAN) / STD).permute(0, 3, 1, 2)


def run_baseline(
    train: Path,
    test: Path,
    ignore: tuple[str, ...],
    seconds: float,
    seed: int,
    out: Path,
    device: str,
    *,
    bfloat16: bool,
    after_step: Callable[[], None] = lambda: None,
) -> dict:
    """Train for `seconds`, and write the masks of the test images to `out`. It gives the steps and the speeds."""
    catalog = read_catalog(train, DataOptions(ignore=ignore))
    pairs = []
    for sample in catalog.split("train") if catalog.own_validation else catalog.samples:
        with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
            pairs.append(reader.read())

    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    decoder = smp.Unet if len(catalog.classes) == 2 else smp.FPN
    model = decoder("tu-resnet18", classes=len(catalog.classes)).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=-1)

    def crop() -> tuple[np.ndarray, np.ndarray]:
        pixels, labels = pairs[rng.integers(len(pairs))]
        top, left = (rng.integers(side - CROP + 1) for side in labels.shape)
        direction = rng.choice([-1, 1])
        return tuple(array[top : top + CROP, left : left + CROP][:, ::direction] for array in (pixels, labels))

    started, steps = time.monotonic(), 0
    while (done := (time.monotonic() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = RATE * min(done / 0.03 + 0.01, 1) * (1 + math.cos(math.pi * done)) / 2
        pixels, labels = map(np.stack, zip(*(crop() for _ in range(BATCH)), strict=True))
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            logits = model(normalise(pixels).to(device))
        logits, target = logits.float().contiguous(), torch.tensor(labels).long().to(device)
        optimizer.zero_grad()
        (F.cross_entropy(logits, target, ignore_index=-1) + dice(logits, target)).backward()
        optimizer.step()
        steps += 1
        after_step()

    model.eval()
    samples = read_catalog(test, DataOptions(ignore=ignore)).samples
    started = time.monotonic()
    for sample in samples:
        with open_raster(sample.image) as image, torch.no_grad(), torch.autocast(device, torch.bfloat16, bfloat16):
            pixels = normalise(read_pixels(image, catalog.bands)[None]).to(device)
            logits = model(F.pad(pixels, (0, -image.width % 32, 0, -image.height % 32), mode="replicate"))
            indices = logits[0, :, : image.height, : image.width].max(0).indices.cpu().numpy()
            write_mask((out / sample.name).with_suffix(".png"), [(image.whole, indices)], image, catalog.classes)
    return {"seconds": done * seconds, "steps": steps, "images_per_second": len(samples) / (time.monotonic() - started)}
