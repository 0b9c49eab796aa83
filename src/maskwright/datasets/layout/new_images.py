"""The images that a model is to predict, with those of a file for each band put together."""

import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from maskwright.datasets.layout.band_files import grouped_by_image, last_part, path_without, usual_band_names
from maskwright.datasets.layout.kinds import list_images
from maskwright.datasets.text import fold
from maskwright.schema.sample import Sources


def list_new_images(
    inputs: Sequence[Path], names: Sequence[str], *, volumes: bool = False
) -> list[tuple[Sources, Path]]:
    """Each image among the files and under the folders, with its path relative to them, for a model with these bands."""
    found = []
    # Files that are named one after the other may be the bands of one image.
    for parent, group in groupby(inputs, lambda path: path.parent if path.is_file() else None):
        paths = list(group)
        listed = [(parent, paths)] if parent else [(folder, list_images(folder, volumes=volumes)) for folder in paths]
        for root, images in listed:
            found += [(image, _relative(image.path, root)) for image in _stack_for_model(images, names, root)]
    return found


def _relative(image: Path, root: Path) -> Path:
    """A DICOM series can be the very folder that was named."""
    return Path(Path(os.path.abspath(root)).name) if image == root else image.relative_to(root)


def _stack_for_model(images: Sequence[Path], names: Sequence[str], root: Path) -> list[Sources]:
    """New images, where those that are a file for each of a model's bands are put together."""
    bands = {fold(name): name for name in names} if len(names) > 1 else {}

    def name_of_band(path: Path, root: Path) -> str | None:
        found = (*usual_band_names(path, root), last_part(path, root))
        return next((name for name in found if name and fold(name) in bands), None)

    stacks = {}
    for path, files in grouped_by_image(images if bands else (), name_of_band, root).items():
        by_name = {bands[fold(name)]: file for name, file in files.items()}
        if len(by_name) == len(names):
            stacks[path] = Sources(tuple(by_name[name] for name in names), band_names=tuple(names), stands_for=path)
    found: dict[Path, Sources] = {}
    for path in images:
        stack = next((stacks[name] for name in _stands_for(path, root) if name in stacks), None) if stacks else None
        found[stack.path if stack else path] = stack or Sources((path,))
    return list(found.values())


def _stands_for(path: Path, root: Path) -> set[Path]:
    """Also for a band that the model does not use, or a coarser copy of one."""
    return {path_without(path, band, root) for band in (*usual_band_names(path, root), last_part(path, root)) if band}
