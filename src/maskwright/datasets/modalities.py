"""Which bands of a set of volumes are CT, whose values mean the same in every scan."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from maskwright.datasets.text import fold, parse_tree, read_text, whole_number
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import Notes
from maskwright.schema.volume import AIR, Scan

_NAMES_OF_CT = ("ct", "hu", "computed tomography")


def find_ct_bands(scans: Sequence[Scan], bands: Bands, files: Sequence[Path], notes: Notes) -> frozenset[int]:
    """Positions among the files' bands. nnU-Net's `dataset.json` decides, or else the headers, or else the values.

    A name such as `CTA`, `contrast CT` or `nonCT` does not decide.
    """
    declared = _declared(files, notes)

    def is_ct(band: int) -> bool:
        words = re.findall(r"[^\W\d_]+", fold(declared.get(band, "")))
        name = " ".join(words)
        if name in _NAMES_OF_CT or (name and "ct" not in name):
            return name in _NAMES_OF_CT
        votes = [scan.modality == "CT" if scan.modality and band == 0 else scan.lows[band] <= AIR for scan in scans]
        return bool(np.mean(votes) > 0.5)

    return frozenset(filter(is_ct, bands.chosen))


def _declared(files: Sequence[Path], notes: Notes) -> dict[int | None, str]:
    """The name of each band's modality."""
    for path in files:
        if path.name == "dataset.json":
            tree = parse_tree(path, read_text(path))
            names = isinstance(tree, Mapping) and (tree.get("channel_names") or tree.get("modality"))
            if isinstance(names, Mapping | list):
                notes.consulted.add(path)
                pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
                return {whole_number(band): str(name) for band, name in pairs}
    return {}
