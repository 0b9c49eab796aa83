"""The page's downloads: a painting's labels and a model's predictions, as masks with the same values."""

import shutil
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from PIL import Image

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.ink import AREA, OBJECT_SHIFT, Ink
from maskwright.apps.paint.store import Store
from maskwright.data.infer.class_names import painted_classes
from maskwright.errors import FileError, MaskwrightError
from maskwright.inference.outputs import OverlayOutput
from maskwright.io.images import open_image
from maskwright.io.ledger import Ledger
from maskwright.io.marks import CORRECTED, png_info
from maskwright.io.output_names import NUMBERED_MASKS, numbered_suffix
from maskwright.io.writing import mask_suffix, raster_writer, write_mask
from maskwright.schema.classes import IGNORE, IGNORE_NAME, MODEL_MADE, Class, Classes
from maskwright.schema.window import blocks
from maskwright.support.files import with_suffix, write_csv

LEFT_OUT = "warnings.txt"


def write_labels(store: Store, gallery: Gallery, ink: Ink, folder: Path, lock: AbstractContextManager[object]) -> None:
    """A mask with a palette for each painted image, a numbered mask if it has objects, and a class file.

    Strokes wait for the `lock`, which is held for one image at a time.
    """
    painting, keys = store.painting, list(store.painted())
    if not keys or not painting.active:
        raise MaskwrightError("Nothing is painted yet.")
    values = painted_classes(painting).codes
    active = sorted(painting.active, key=lambda one: values[one.name])
    items = tuple(Class(name=one.name, value=values[one.name], color=one.color) for one in active)
    classes = Classes(items=items, table={}, void=values[IGNORE_NAME], palette=True)
    indices = np.full(AREA, IGNORE, np.int16)
    indices[[one.number for one in active]] = range(len(active))
    _write_class_file(classes, folder)

    def write_image(key: str, name: Path) -> None:
        sources, ids = gallery.sources[key], np.array([0, *sorted(ink.objects(key))])
        origins = {stroke.origin for stroke in store.of_image(key).values()}
        mark = "" if "model" not in origins else MODEL_MADE if len(origins) == 1 else CORRECTED
        with open_image(sources.images, sources.band_names) as image:
            suffix, windows = mask_suffix(image, classes), blocks(image.height, image.width)
            parts = ((window, indices[ink.numbers(key, window)]) for window in windows)
            write_mask(folder / "masks" / f"{name}{suffix}", parts, image, classes, mark)
            if len(ids) > 1:
                blank = np.zeros((1, 1), np.uint16 if len(ids) <= 1 << 16 else np.int32)
                path = folder / NUMBERED_MASKS / f"{name}{numbered_suffix(suffix)}"
                with raster_writer(path, image, blank, tiled=False, mark=mark) as write:
                    for window in windows:
                        write(window, np.searchsorted(ids, ink.codes(key, window) >> OBJECT_SHIFT).astype(blank.dtype))

    stems = {key: with_suffix(Path(gallery.name(key)), "") for key in keys}
    uses, faults = Counter(str(stem).casefold() for stem in stems.values()), []
    for key, stem in stems.items():
        try:
            with lock:
                write_image(key, stem if uses[str(stem).casefold()] == 1 else Path(gallery.name(key)))
        except FileError as error:
            faults.append(str(error))
    _write_faults(faults, folder)


def copy_predictions(source: Path, classes: Classes, skipped: Mapping[str, str], folder: Path) -> None:
    """What `predict` wrote, with a palette and a class file. Files of images that are gone or `skipped` are left out."""
    masks = Ledger(source).masks()
    outdated = {
        with_suffix(Path(beside, name), "")
        for name, mask in masks.items()
        if not any(Path(one.path).exists() and one.path not in skipped for one in mask.origins)
        for beside in ("", OverlayOutput.name, NUMBERED_MASKS)
    }
    colors = {item.value: item.color for item in classes.items}
    palette = b"".join(bytes.fromhex(colors.get(value, "#000000")[1:]) for value in range(256))
    for path in filter(Path.is_file, source.rglob("[!.]*")):
        name = path.relative_to(source)
        if with_suffix(name.with_name(name.name.removesuffix(".aux.xml")), "") in outdated:
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
        if name.as_posix() in masks and name.suffix == ".png":
            with Image.open(path) as mask:
                if mask.mode == "L":  # As grey levels, small values look black.
                    mask.putpalette(palette)
                    mask.save(folder / name, pnginfo=png_info(MODEL_MADE))
    _write_class_file(classes, folder)
    _write_faults([f"{path}: {cause}" for path, cause in skipped.items()], folder)


def _write_class_file(classes: Classes, folder: Path) -> None:
    rows = [(one.value, one.name, one.color, "") for one in classes.items]
    write_csv(
        folder / "classes.csv", [("value", "name", "color", "to"), *rows, (classes.void, "no label", "", "ignore")]
    )


def _write_faults(faults: list[str], folder: Path) -> None:
    if faults:
        (folder / LEFT_OUT).write_text("\n".join([*faults, ""]), "utf-8", "backslashreplace")
