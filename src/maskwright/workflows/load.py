"""`load`: choose the device, and open the model on it."""

from pathlib import Path

from maskwright import kit
from maskwright.prediction.loading import ModelOptions, open_model
from maskwright.prediction.model import Model


def load_model(run: Path, options: ModelOptions, device: str) -> Model:
    with kit.process_group(device) as local_device:
        opened = open_model(run, local_device, options)
        return Model(opened.predictor, opened.module)
