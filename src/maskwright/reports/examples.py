"""The example images of a report: stored small with the run, and shown inside the page."""

import base64
import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from maskwright.errors import FileError
from maskwright.io.colors import OPAQUE, class_colors, colored, over_photo, seams
from maskwright.io.previews import class_map, preview_of
from maskwright.io.sides import apart_from, inside
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.counts import Fate
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.splits import SpatialSplit
from maskwright.support.files import atomic, check_version

Examples = Mapping[str, Mapping[str, np.ndarray]]
_FORMAT = 1
_LAYERS = ("photo", "truth", "predicted", "true_objects", "predicted_objects", "fates", "sides")
_TRAINED, _HELD_OUT, _GAP = range(3)
_MAX_SHOWN = 4
ERROR_COLOR = (255, 214, 0)
FATE_COLORS = {
    Fate.MATCHED: (150, 150, 150),
    Fate.SPLIT: (255, 214, 0),
    Fate.MERGED: (255, 60, 200),
    Fate.MISSED: (0, 190, 255),
    Fate.SPURIOUS: (255, 70, 0),
}
SIDE_COLORS = {"trained on": (0, 114, 178), "held out": (255, 170, 0), "gap": (255, 255, 255)}
_OBJECT_COLORS = 11
_MAX_BYTES = 110_000
"""Of one picture. With the bounds on their number, this bounds a page."""
_JPEG_QUALITY = 82
_FRAMES = (((0, 0, 0), 5), ((255, 255, 255), 2))
"""Colour and thickness. White on black shows over any photo."""
_GAPS_PER_PANEL = 60


def save_examples(path: Path, examples: Examples) -> None:
    arrays: dict[str, np.ndarray] = {}
    for number, layers in enumerate(examples.values()):
        arrays |= {f"{layer}{number}": layers[layer] for layer in _LAYERS if layer in layers}
    with atomic(path) as temporary, temporary.open("wb") as stream:
        np.savez_compressed(stream, allow_pickle=False, format=_FORMAT, names=np.array(list(examples), str), **arrays)


def load_examples(path: Path) -> Examples:
    if not path.is_file():
        return {}
    try:
        with np.load(path, allow_pickle=False) as stored:
            check_version(path, int(stored["format"]), _FORMAT)
            layers = [layer for layer in _LAYERS if f"{layer}0" in stored]
            return {
                str(name): {layer: stored[f"{layer}{number}"] for layer in layers}
                for number, name in enumerate(stored["names"])
            }
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise FileError(path, "is damaged. Remove it, and the report will come without these pictures.") from None


def scene_layers(catalog: Catalog, config: ModelConfig) -> Examples:
    """`photo`, `truth` and `sides`, for the scenes of which parts are held out."""
    found: dict[str, dict[str, np.ndarray]] = {}
    for sample in catalog.samples:
        if sample.cut and sample.cut.held_out and len(found) < _MAX_SHOWN:
            layers = preview_of(sample, config)
            found[sample.name] = layers | {"sides": _sides(sample.cut, layers["truth"].shape[:2])}
    return found


def _sides(cut: SpatialSplit, shape: tuple[int, ...]) -> np.ndarray:
    sides = np.full(cut.part_of_cells.shape, _GAP, np.int16)
    sides[apart_from(cut, cut.held_out).cells] = _TRAINED
    sides[inside(cut, cut.held_out).cells] = _HELD_OUT
    sides[cut.class_of_cells == IGNORE] = IGNORE
    reach = np.ones((-(-len(sides) // shape[0]),) * 2, np.uint8)  # So that thin strokes survive the shrinking.
    return cv2.resize(cv2.dilate(sides, reach), shape[::-1], interpolation=cv2.INTER_NEAREST)


def data_url(picture: np.ndarray | Image.Image) -> str:
    """JPEG for RGB, and PNG with transparency. Noise is shrunk until it fits a fixed size."""
    image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    kind = "jpeg" if image.mode == "RGB" else "png"
    while True:
        stream = io.BytesIO()
        image.save(stream, kind, quality=_JPEG_QUALITY)
        if stream.tell() <= _MAX_BYTES:
            return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
        smaller = [max(1, side * 3 // 4) for side in image.size]
        image = image.resize(smaller, Image.Resampling.NEAREST)


def error_map(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """RGBA: bright where the prediction is wrong, dark where it is right, and clear where there is no label."""
    picture = np.full((*truth.shape, 4), (0, 0, 0, OPAQUE), np.uint8)
    picture[truth != predicted] = (*ERROR_COLOR, OPAQUE)
    picture[truth == IGNORE] = 0
    return picture


def numbered(numbers: np.ndarray) -> np.ndarray:
    """RGBA: objects in a few colours, with a dark line where two touch."""
    picture = np.full((*numbers.shape, 4), OPAQUE, np.uint8)
    picture[..., :3] = class_colors(_OBJECT_COLORS)[np.searchsorted(np.unique(numbers), numbers) % _OBJECT_COLORS]
    picture[numbers <= 0] = 0
    return _with_seams(picture, numbers)


def fate_map(fates: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """RGBA: what became of each object."""
    picture = np.full((*fates.shape, 4), (0, 0, 0, OPAQUE), np.uint8)
    for fate, color in FATE_COLORS.items():
        picture[fates == fate, :3] = color
    return _with_seams(picture, predicted)


def _with_seams(picture: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    picture[seams(numbers)] = (0, 0, 0, OPAQUE)
    return picture


def side_by_side(layers: Mapping[str, np.ndarray], box: Sequence[int], colors: np.ndarray) -> np.ndarray:
    """RGB: the photo, the label and the prediction, each with a frame around the box."""
    top, left, height, width = box
    photo = layers["photo"].copy()
    truth = over_photo(photo, class_map(layers["truth"], colors))
    predicted = over_photo(photo, class_map(layers["predicted"], colors))
    for panel in (photo, truth, predicted):
        for color, thickness in _FRAMES:
            cv2.rectangle(panel, (left, top), (left + width, top + height), color, thickness)
    panel_height, panel_width, _ = photo.shape
    gap = np.full((panel_height, max(2, panel_width // _GAPS_PER_PANEL), 3), 255, np.uint8)
    return np.concatenate([photo, gap, truth, gap, predicted], axis=1)


def split_map(sides: np.ndarray) -> np.ndarray:
    """RGBA. `sides` holds places in SIDE_COLORS, and IGNORE where there is no label."""
    return colored(sides, np.array([(*color, OPAQUE) for color in SIDE_COLORS.values()], np.uint8))
