"""Export every model family, untrained, and compare it with PyTorch at other sizes.

python benchmarks/exports.py [MODEL ...]
"""

import sys

import sets  # noqa: F401 (switches telemetry off)
import torch

from maskwright import MaskwrightError
from maskwright.inference.onnx_export import check_export, to_onnx
from maskwright.models.families import PRESETS, find_preset
from maskwright.models.segmenter import Segmenter
from maskwright.schema.classes import Class, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.spec import Bands


def untrained(name: str, **changes: object) -> Segmenter:
    """With weights whose answer depends on every part."""
    torch.manual_seed(0)
    classes = Classes(items=[Class(name=str(n), value=n, color="#000000") for n in range(3)], table={})
    bands, spec = Bands(count=3, dtype="uint8", chosen=(0, 1, 2)), find_preset(name).replace(**changes)
    model = Segmenter(ModelConfig(model=spec, classes=classes, bands=bands, mean=[100] * 3, std=[50] * 3))
    if model.detail:
        torch.nn.init.normal_(model.detail.out.weight, std=0.1)
    return model.eval()


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in PRESETS if name not in ("dinov2-base", "dinov2-large")]:
        model = untrained(name)
        try:
            agreement, difference = check_export(model, to_onnx(model).SerializeToString())
            print(f"| {name} | {agreement:.3%} | {difference:.1g} |", flush=True)
        except MaskwrightError as error:
            print(f"| {name} | {error} | |", flush=True)
