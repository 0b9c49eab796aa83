"""What `peers.py` hands to a peer's script, and the clock. It runs in the peer's environment, without Maskwright."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

WARM_UP, DECAY = 0.03, 0.3
"""Fractions of the time. In between, the learning rate is at its peak."""


class Job:
    def __init__(self) -> None:
        self.folder = Path(sys.argv[1])
        given = json.loads((self.folder / "job.json").read_text())
        self.seconds: float = given["seconds"]
        self.settings: dict = given["settings"]
        self.values: list = given["values"]
        """What a written mask holds for each class index."""
        self.bfloat16: bool = given["bfloat16"]
        self.test_images = Path(given["test_images"])
        self.pairs = list(
            zip(*(sorted((self.folder / "train" / kind).iterdir()) for kind in ("images", "labels")), strict=True)
        )
        self.ticks: list[float] = []

    def tick(self) -> float:
        """Call it before each step and after the last. It gives the fraction of the time that is spent."""
        self.ticks.append(time.monotonic())
        return (self.ticks[-1] - self.ticks[0]) / self.seconds

    def finish(self, predict: Callable[[Path, Path], None]) -> None:
        """`predict` reads an image, and writes its mask under the given path, or with another suffix."""
        images, started = sorted(self.test_images.rglob("*.*")), time.monotonic()
        for image in images:
            mask = self.folder / "masks" / image.relative_to(self.test_images)
            mask.parent.mkdir(parents=True, exist_ok=True)
            predict(image, mask)
        figures = {
            "seconds": self.ticks[-1] - self.ticks[0],
            "steps": len(self.ticks) - 1,
            "images_per_second": len(images) / (time.monotonic() - started),
        }
        (self.folder / "figures.json").write_text(json.dumps(figures))


def lr_factor(spent: float) -> float:
    return max(0, min(0.1 + spent / WARM_UP, 1, (1 - spent) / DECAY))
