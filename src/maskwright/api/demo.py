"""`demo`: the whole job on generated scenes with exact labels."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from maskwright.api.predict import predict
from maskwright.api.train import train
from maskwright.models.families import PRESETS
from maskwright.schema.results import TrainResult
from maskwright.support.console import as_command, say
from maskwright.support.files import PathLike

_CLASSES = {"ground": (0, 158, 115), "pond": (0, 114, 178), "house": (213, 94, 0), "path": (240, 228, 66)}
_PAINTS = np.array([[96, 128, 72], [64, 104, 144], [160, 96, 80], [176, 164, 132]], np.float32)
_SIDE = 192


def scene(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """An RGB image and its class numbers."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((_SIDE, _SIDE), np.uint8)
    for _ in range(rng.integers(1, 4)):
        cv2.ellipse(
            labels, (rng.uniform(0, _SIDE, 2).tolist(), rng.uniform(25, 80, 2).tolist(), rng.uniform(0, 180)), 1, -1
        )
    across = np.linspace(-10, _SIDE + 10, 40)
    course = np.stack([across, rng.uniform(40, 150) + rng.uniform(10, 40) * np.sin(across / 45 + rng.uniform(0, 6))], 1)
    cv2.polylines(labels, [course[:, :: rng.choice([-1, 1])].astype(np.int32)], False, 3, int(rng.integers(6, 12)))
    for _ in range(rng.integers(2, 6)):
        corners = cv2.boxPoints(
            (rng.uniform(0, _SIDE, 2).tolist(), rng.uniform(16, 40, 2).tolist(), rng.uniform(0, 90))
        )
        cv2.fillPoly(labels, [corners.astype(np.int32)], 2)
    pixels = cv2.GaussianBlur((_PAINTS + rng.normal(0, 12, _PAINTS.shape).astype(np.float32))[labels], (3, 3), 0)
    shade = cv2.resize(rng.normal(1, 0.15, (6, 6)), (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC)
    grain = rng.normal(0, 1, pixels.shape) * np.array([16, 5, 9, 9])[labels, None]
    return (pixels * shade[..., None] + grain).clip(0, 255).astype(np.uint8), labels


def write_scenes(folder: Path) -> None:
    for seed in range(84):
        split = "train" if seed < 60 else "val" if seed < 72 else "test"
        pixels, labels = scene(seed)
        mask = Image.fromarray(labels)
        mask.putpalette([part for color in _CLASSES.values() for part in color])
        for kind, image in (("images", Image.fromarray(pixels)), ("masks", mask)):
            (folder / split / kind).mkdir(parents=True, exist_ok=True)
            image.save(folder / split / kind / f"scene_{seed:02d}.png")
    (folder / "classes.txt").write_text("\n".join(_CLASSES) + "\n", "utf-8")


@as_command
def demo(
    *,
    out: PathLike = "runs/demo",
    time: str | float = "60s",
    device: str = "auto",
    overwrite: bool = False,
    verbose: bool = False,
) -> TrainResult:
    """Generate a small labelled set in `out`, train on it, score the model, and write masks for the test images."""
    data = Path(out) / "synthetic-data"
    model = _available_model()
    say(f"The demo's data is synthetic: drawn shapes, in {data}. Its scores say nothing about real data.")
    write_scenes(data)
    result = train(data, out=out, time=time, model=model, device=device, overwrite=overwrite)
    predict(out, data / "test" / "images", out=Path(out) / "predicted", device=device)
    return result


def _available_model() -> str:
    from maskwright.models.families import download
    from maskwright.models.hub import WeightsUnavailable

    try:
        download(PRESETS["dinov2-small"])
    except WeightsUnavailable as error:
        say(f"{error}\nThe demo falls back to --model tiny, which needs no network.")
        return "tiny"
    return "dinov2-small"
