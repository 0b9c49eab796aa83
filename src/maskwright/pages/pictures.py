"""Photos and masks as pictures inside a page."""

import base64
import io
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from PIL import Image

from maskwright.pages.colors import class_colors
from maskwright.schema.classes import IGNORE, is_background

ERROR_COLOR = (255, 214, 0)
_MOST_BYTES = 110_000


def address(picture: np.ndarray | Image.Image) -> str:
    """A `data:` address: JPEG for RGB, and PNG with transparency. Noise is shrunk until it fits a fixed size."""
    image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    kind = "jpeg" if image.mode == "RGB" else "png"
    while True:
        image.save(stream := io.BytesIO(), kind, quality=82)
        if stream.tell() <= _MOST_BYTES:
            return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
        image = image.resize([max(1, side * 3 // 4) for side in image.size], Image.Resampling.NEAREST)


def palette(names: Sequence[str]) -> np.ndarray:
    """uint8 RGBA by class."""
    shown = np.array([not is_background(name) for name in names], bool)
    table = np.zeros((len(names), 4), np.uint8)
    table[shown, :3], table[shown, 3] = class_colors(int(shown.sum())), 255
    return table


def colored(indices: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """RGBA, and clear where there is no class, and for a background."""
    table = np.zeros((len(names) + 1, 4), np.uint8)
    table[:-1] = palette(names)
    return table[indices]


def errors(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """RGBA: bright where the prediction is wrong, dark where it is right, and clear where there is no label."""
    table = np.array([(0, 0, 0, 255), (*ERROR_COLOR, 255), (0, 0, 0, 0)], np.uint8)
    return table[np.where(truth == IGNORE, 2, truth != predicted)]


def side_by_side(layers: Mapping[str, np.ndarray], box: Sequence[int], names: Sequence[str]) -> np.ndarray:
    """RGB: the photo, the label and the prediction side by side, each with a frame around the region in doubt."""
    top, left, height, width = box
    panels = [layers["photo"].copy()]
    for name in ("truth", "predicted"):
        over = colored(layers[name], names)
        panels.append(
            np.where(over[..., 3:] > 0, layers["photo"] * 0.35 + over[..., :3] * 0.65, layers["photo"]).astype(np.uint8)
        )
    for panel in panels:
        for color, thickness in (((0, 0, 0), 5), ((255, 255, 255), 2)):
            cv2.rectangle(panel, (left, top), (left + width, top + height), color, thickness)
    gap = np.full((len(panels[0]), max(2, panels[0].shape[1] // 60), 3), 255, np.uint8)
    return np.concatenate([panels[0], gap, panels[1], gap, panels[2]], 1)
