"""The names of what `predict` writes, as far as its readers need them too."""

import re
import unicodedata
from itertools import chain, count

from maskwright.schema.classes import Classes

NUMBERED_MASKS = "objects"
"""The subfolder for them."""
_OTHER_OUTPUTS = (
    *("confidence", "overlays", "polygons", NUMBERED_MASKS),
    *("coco", "labelme", "cvat", "label-studio", "imagej", "slicer"),
    *(f"{table}.csv" for table in ("areas", "objects", "counts", "images", "folders")),
)
_UNSAFE = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f]|^[. ]|[. ]\Z|\A\Z')
_DEVICE = re.compile(r"^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³])(?= *(\.|\Z))", re.IGNORECASE)
_MAX_NAME_BYTES = 100


def safe_name(text: str) -> str:
    """The text itself, if Windows, macOS and Linux all take it as the name of a file that is not hidden."""
    short = text.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    return _DEVICE.sub(r"\1_", _UNSAFE.sub("_", short))


def class_folders(classes: Classes) -> list[str]:
    """For the masks of each of the classes that overlap. They differ from each other and from all other outputs."""
    names, taken = classes.names, set(_OTHER_OUTPUTS)
    folders = list(map(safe_name, names))

    def folded(name: str) -> str:
        return unicodedata.normalize("NFC", name.upper().casefold())

    every_name = set(map(folded, names))
    for index, name in enumerate(folders):
        others = every_name - {folded(names[index])}  # No class gets a folder with another's name.
        tried = chain([name], (f"{name}_{number}" for number in count(2)))
        folders[index] = next(one for one in tried if folded(one) not in taken | others)
        taken.add(folded(folders[index]))
    return folders


def numbered_suffix(mask_suffix: str) -> str:
    """A PNG could not hold every count."""
    return ".tif" if mask_suffix == ".png" else mask_suffix
