"""The kit's confusion matrix against torchmetrics, and its step against a bare loop.

python benchmarks/kit_speed.py DATA
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchmetrics.classification import MulticlassConfusionMatrix
from torchvision.models import resnet18

from maskwright import kit


def in_turns(first: Callable[[], object], second: Callable[[], object], rounds: int) -> tuple[float, float, float]:
    """The median seconds of each, and the median of their ratio. They take turns, so drift hits both alike."""
    times = {first: [], second: []}
    for turn in range(rounds + 2):
        for work in (first, second)[:: 1 if turn % 2 else -1]:
            started = time.perf_counter()
            work()
            times[work].append(time.perf_counter() - started)
    a, b = times[first][2:], times[second][2:]
    return median(a), median(b), median(x / y for x, y in zip(a, b, strict=True))


def counting(data: Path, dtype: torch.dtype) -> None:
    """Eight masks at 2048x1024. The prediction is the next frame's mask, so it is wrong in patches as a model's is."""
    paths = sorted((data / "camvid" / "testannot").glob("*.png"))[:9]
    masks = torch.tensor(
        np.stack([Image.open(path).resize((2048, 1024), Image.Resampling.NEAREST) for path in paths])
    ).to(dtype)
    target, prediction = masks[:8], masks[1:].clamp(max=10)
    ours, theirs = kit.ConfusionMatrix(11, 11), MulticlassConfusionMatrix(11, ignore_index=11, validate_args=False)
    slow, fast, ratio = in_turns(lambda: theirs.update(prediction, target), lambda: ours.update(prediction, target), 9)
    assert torch.equal(ours.counts, theirs.compute())
    pixels = target.numel() / 1e6
    print(
        f"{dtype}: kit {pixels / fast:.0f}, torchmetrics {pixels / slow:.0f} million pixels a second: {ratio:.1f} times"
    )


def stepping() -> None:
    model = resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    images, labels = torch.randn(8, 3, 96, 96), torch.randint(10, (8,))
    steps, meter = kit.Steps(model, F.cross_entropy, optimizer), kit.Meter()

    def bare() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def through_the_kit() -> None:
        result = steps.train((images, labels))
        meter.update(result.loss, result.weight)

    ours, theirs, ratio = in_turns(through_the_kit, bare, 80)
    print(f"ResNet-18 step: kit {1000 * ours:.1f} ms, bare {1000 * theirs:.1f} ms: {ratio - 1:+.1%}")


if __name__ == "__main__":
    for dtype in (torch.int64, torch.uint8):
        counting(Path(sys.argv[1]), dtype)
    stepping()
