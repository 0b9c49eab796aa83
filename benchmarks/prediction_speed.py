"""A ResNet-18 FPN on Dubai's test images: `predict` in PyTorch, in ONNX Runtime and in int8, against MONAI.

python benchmarks/prediction_speed.py DATA

`predict` is timed with loading the model and with reading and writing the files. MONAI's sliding window and argmax
are timed alone, on the same tiles of decoded images.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from PIL import Image
from sets import SETS

import maskwright
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.window import spans
from maskwright.support.memory import keep_freed_memory

ROUNDS = 3


@torch.no_grad()
def with_monai(module: torch.nn.Module, config: ModelConfig, images: list[torch.Tensor]) -> None:
    for image in images:
        sides = [spans(side, config.model.tile, config.model.overlap) for side in image.shape[2:]]
        tile = [own[0][1] for own in sides]
        # MONAI takes the overlap as a share. Half a pixel less keeps its rounding from adding a tile.
        overlap = [max(0, 1 - (own[1][0] + 1.5) / own[0][1]) if len(own) > 1 else 0 for own in sides]
        sliding_window_inference(image, tile, 1, module, overlap, mode="gaussian").argmax(1)


def main(data: Path, work: Path) -> None:
    keep_freed_memory()
    dubai = SETS["dubai"]
    train, test = dubai.link(data, work)
    run = maskwright.train(train, out=work / "run", model="fpn", steps=100, ignore=dubai.ignore, score=False)
    models = {"PyTorch": run, "ONNX Runtime": work / "float.onnx", "ONNX Runtime, int8": work / "int8.onnx"}
    maskwright.export(run, out=models["ONNX Runtime"])
    maskwright.export(run, out=models["ONNX Runtime, int8"], int8=True)
    paths = sorted(test.rglob("*.jpg"))
    images = [torch.tensor(np.array(Image.open(path)))[None].permute(0, 3, 1, 2).float() for path in paths]
    module, config = maskwright.load(run).module, ModelConfig.load(work / "run" / "model" / "model.json")
    times = {name: [] for name in ("MONAI", *models)}
    for _ in range(ROUNDS):
        for name, seconds in times.items():
            started = time.perf_counter()
            if name == "MONAI":
                with_monai(module, config, images)
            else:
                maskwright.predict(models[name], paths, out=work / name, overwrite=True)
            seconds.append(time.perf_counter() - started)
    print("| Backend | Time | Against MONAI | mIoU |\n|---|---|---|---|")
    for name, seconds in times.items():
        miou = f"{100 * maskwright.score(work / name, test, ignore=dubai.ignore).miou:.2f}" if name in models else ""
        print(f"| {name} | {median(seconds):.1f} s | {median(times['MONAI']) / median(seconds):.2f} | {miou} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
